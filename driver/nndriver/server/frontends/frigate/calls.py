"""Answers each of Frigate's messages. Frigate takes a failure for an empty scene, so log it."""

import logging
from collections import Counter
from collections.abc import Sequence

from cachetools import LRUCache, TTLCache

from nndriver import limits
from nndriver.engine.request import Request
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import as_driver_error, printable
from nndriver.server.calls.awaiting import completed
from nndriver.server.frontends.frigate import messages
from nndriver.server.frontends.frigate.detections import detections, layout_of
from nndriver.server.frontends.frigate.messages import NO_DETECTIONS, Frame, ModelQuery, ModelUpload
from nndriver.server.frontends.frigate.models import MOST_CONNECTIONS, DetectorModels, UnknownModel
from nndriver.server.frontends.frigate.pixels import height_and_width, model_input
from nndriver.server.monitoring import metrics

FRAMES_WITHOUT_MODEL = 10
"""The last of these goes unanswered: only a timeout makes Frigate announce its model again."""

_WARNINGS_PER_MINUTE = 16

_log = logging.getLogger(__name__)


class DetectorCalls:
    """Used on the event loop."""

    def __init__(self, models: DetectorModels, scheduler: Scheduler) -> None:
        self._models, self._scheduler = models, scheduler
        self._frames_without_model: LRUCache[str, int] = LRUCache(MOST_CONNECTIONS)
        self._in_flight: Counter[str] = Counter()
        self._warned: TTLCache[str, None] = TTLCache(_WARNINGS_PER_MINUTE, 60)

    async def answer(self, client: str, parts: Sequence[memoryview]) -> bytes | None:
        """It raises nothing. None is for a frame that must go unanswered."""
        failed = NO_DETECTIONS
        self._in_flight[client] += 1
        try:
            with metrics.counting_refusals():
                message = messages.parse(parts)
            failed = message.failure()
            # The queue has this limit too, but a message may first wait for its model to load.
            waiting = self._in_flight[client]
            limits.check("queue_length", waiting, "this detector's messages", transient=True)
            if isinstance(message, ModelQuery):
                is_known = await self._models.choose_named(client, message.name)
                return message.answer(is_available=is_known, is_loaded=is_known)
            if isinstance(message, ModelUpload):
                await self._models.choose_upload(client, message.name, message.content)
                return message.answer(is_loaded=True)
            return await self._detect(client, message)
        except UnknownModel as cause:
            self._report(cause)
            count = self._frames_without_model.get(client, 0) + 1
            self._frames_without_model[client] = count
            return None if count == FRAMES_WITHOUT_MODEL else failed
        except Exception as cause:
            self._report(cause)
            return failed
        finally:
            self._in_flight[client] -= 1
            if not self._in_flight[client]:
                del self._in_flight[client]

    async def _detect(self, client: str, frame: Frame) -> bytes:
        with metrics.counting_refusals():
            layout = layout_of(frame.model_type)
            model, name = await self._models.for_frame(client, frame.pixels)
        with metrics.counting_refusals(name):
            inputs = [model_input(model.executable.inputs, frame.pixels)]
        request = Request(model, inputs, client=client, model_name=name)
        request.message_bytes = frame.pixels.nbytes
        infos, size = model.executable.outputs, height_and_width(frame.pixels)
        return await completed(
            self._scheduler,
            request,
            lambda done: detections(layout, done.result(), infos, *size).tobytes(),
        )

    def _report(self, cause: Exception) -> None:
        """A wrong setting fails every frame, so each cause is logged once a minute."""
        metrics.FRIGATE_FAILURES.inc()
        message = printable(as_driver_error(cause).message[:1000])
        if message not in self._warned and len(self._warned) < _WARNINGS_PER_MINUTE:
            self._warned[message] = None
            _log.warning("a message from Frigate failed: %s", message)
