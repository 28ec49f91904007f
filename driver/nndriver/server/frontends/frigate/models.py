"""Finds the model of each detector. A frame names none, so its connection decides."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache

from nndriver import budget, limits
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, ErrorStatus, UnknownName, require
from nndriver.model.content import content_of
from nndriver.model.types import Array
from nndriver.server.calls.inference.refusals import NotFound
from nndriver.server.frontends.frigate.history import MOST_MODELS, Choice, History
from nndriver.server.frontends.frigate.pixels import takes_shape
from nndriver.server.models.cache import CachedModel, ModelCache
from nndriver.server.models.named import NamedModel
from nndriver.server.models.warming import warm
from nndriver.transport.uploads import Upload
from nndriver.v1 import driver_pb2 as pb

MOST_CONNECTIONS = 4096
"""To keep track of. ZeroMQ does not say when one closes."""

_log = logging.getLogger(__name__)


class UnknownModel(DriverError):
    """The connection has announced no model, and no single earlier one fits its frame."""

    def __init__(self, why: str) -> None:
        message = f"a detector has announced no model, and {why}; older ones need --frigate-model"
        super().__init__(ErrorStatus.INVALID_ARGUMENT, message)


class DetectorModel(NamedTuple):
    cached: CachedModel
    name: str
    """For metrics. An uploaded model has none."""


class DetectorModels:
    """Used on the event loop. A `client` stands for one connection."""

    def __init__(
        self,
        cache: ModelCache,
        find_named: Callable[[str, str], Awaitable[NamedModel]],
        scheduler: Scheduler,
        history: History,
        only: str | None,
    ) -> None:
        """With `only`, every detector gets the named model of that name."""
        self._cache, self._find_named, self._scheduler = cache, find_named, scheduler
        self._history, self._only = history, only
        self._choices: LRUCache[str, Choice] = LRUCache(MOST_CONNECTIONS)
        self._uploads: LRUCache[str, CachedModel] = LRUCache(MOST_MODELS)
        self._writing = asyncio.Lock()

    async def choose_named(self, client: str, file_name: str) -> bool:
        """False if the service has no model of that name, with or without its extension.

        An earlier upload does not count, since the file may have changed under the same name.
        """
        if self._only is not None:
            await self._find_named(self._only, "")
            return True
        for name in (file_name, file_name.rpartition(".")[0]):
            with suppress(NotFound):
                await self._find_named(name, "")
                await self._choose(client, Choice(name, is_upload=False))
                return True
        return False

    async def choose_upload(self, client: str, file_name: str, content: memoryview) -> None:
        require(self._only is None, "--frigate-model is given, so no model is taken from Frigate")
        require(bytes(content[4:8]) == b"TFL3", f"{file_name[:200]!r} is not a .tflite file")
        limits.check("model_bytes", len(content), "the model")
        with budget.Charge(len(content), "the upload", budget.Account(0, client)):
            sealed = await asyncio.to_thread(content_of, content)
            upload = Upload(pb.ATTACHMENT_TFLITE, sealed, pb.Model(), half=False)
            model = await self._cache.compile(await self._cache.validate(upload, client), client)
        inputs = len(model.executable.inputs)
        require(inputs == 1, f"a detector has one input, and {file_name[:200]!r} has {inputs}")
        if model.key not in self._uploads:
            # Frigate waits 30 s for this answer, but only 200 ms for that to its first frame.
            await asyncio.to_thread(warm, file_name, model, self._scheduler)
            _log.info("loaded Frigate's model %r", file_name[:200], extra={"key": model.key})
        self._uploads[model.key] = model
        await self._choose(client, Choice(model.key, is_upload=True))

    async def for_frame(self, client: str, pixels: Array) -> DetectorModel:
        if self._only is not None:
            return await self._open(client, Choice(self._only, is_upload=False))
        if choice := self._choices.get(client):
            with suppress(NotFound, UnknownName):
                return await self._open(client, choice)
            self._choices.pop(client, None)
            raise UnknownModel("the one that it had is gone")
        # After a restart, ZeroMQ reconnects without Frigate noticing.
        fitting = {}
        for choice in self._history.choices:
            try:
                model = await self._open(client, choice)
            except DriverError:
                raise UnknownModel("an earlier one cannot be loaded") from None
            if takes_shape(model.cached.executable.inputs, pixels):
                fitting[model.cached.key] = choice, model
        if len(fitting) != 1:
            raise UnknownModel(f"{len(fitting)} earlier ones take its frames")
        ((self._choices[client], model),) = fitting.values()
        return model

    async def _choose(self, client: str, choice: Choice) -> None:
        self._choices[client] = choice
        async with self._writing:
            await asyncio.to_thread(self._history.add, choice)

    async def _open(self, client: str, choice: Choice) -> DetectorModel:
        if not choice.is_upload:
            named = await self._find_named(choice.text, "")
            return DetectorModel(named.cached, named.name)
        if (model := self._uploads.get(choice.text)) is None:
            candidate = await self._cache.recall(choice.text, client, interrupted=False)
            self._uploads[choice.text] = model = await self._cache.compile(candidate, client)
        return DetectorModel(model, "")
