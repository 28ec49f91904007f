"""The models of a worker, by content: each is compiled once, for everybody who brings it."""

import hashlib
import logging
import re
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TypeVar

from cachetools import TTLCache

from nndriver import limits
from nndriver.backend.context import Terms
from nndriver.engine.device import LocalDevice
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, ErrorStatus, UnknownName
from nndriver.formats.model import Model
from nndriver.graph.validation import validate
from nndriver.interface import OperationSupport
from nndriver.server.batching.batcher import Batcher
from nndriver.server.batching.variants import Variants, batch_sizes, uses_cpu
from nndriver.server.models.store import Store
from nndriver.server.monitoring import metrics
from nndriver.server.monitoring.dumps import Dumps
from nndriver.server.monitoring.watch import Watch
from nndriver.server.settings import Settings
from nndriver.server.shared_model import KEY_PREFIX, SharedModel
from nndriver.transport import wire
from nndriver.v1 import driver_pb2 as pb

STRAY_SECONDS = 60.0
_MOST_STRAYS = 64
_PREPARES_OF_A_CLIENT = 4  # At once. More would take the interpreter from everybody's runs.
_KEY = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{64}}")

_Result = TypeVar("_Result")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A valid model."""

    digest: bytes
    content: bytes
    """For the store. Empty if it was named by its key."""
    half: bool
    model: Model | SharedModel


class Library:
    def __init__(self, device: LocalDevice, watch: Watch, settings: Settings) -> None:
        self._device, self._watch, self._max_batch = device, watch, settings.max_batch
        self._store = Store(settings.store_folder) if settings.store_folder else None
        folder = settings.dump_folder
        self._dumps = Dumps(folder, settings.profile) if folder else None
        self._lock = threading.Lock()
        self._models = weakref.WeakValueDictionary[bytes, SharedModel]()
        self._compiling = weakref.WeakValueDictionary[bytes, Scheduler]()
        self._desks = weakref.WeakValueDictionary[Hashable, Scheduler]()
        self._strays: TTLCache[bytes, SharedModel] = TTLCache(_MOST_STRAYS, STRAY_SECONDS)
        """Used by key, so that no session keeps them."""

    def __len__(self) -> int:
        return len(self._models)

    def count_waiting(self) -> int:
        with self._lock:
            batchers = [each.batcher for each in self._models.values()]
        return self._device.scheduler.waiting + sum(x.queue.length for x in batchers if x)

    def open(self, upload: pb.Upload) -> SharedModel:
        """For the service's own models, which the store does not keep."""
        return self.prepare(self.check(upload, Terms()), Terms(), store=False)

    def explain_support(
        self, message: pb.Model, terms: Terms, interrupted: bool
    ) -> list[OperationSupport]:
        digest, _ = self._admit(pb.Upload(model=message), interrupted)
        return self._work(
            digest, terms, lambda: self._device.explain_support(wire.decode_model(message))
        )

    def check(self, upload: pb.Upload, terms: Terms, interrupted: bool = False) -> Candidate:
        """Quick beside `prepare`."""

        def read() -> Model:
            validate(model := wire.decode_model(upload.model))
            return model

        digest, content = self._admit(upload, interrupted)
        model = self._models.get(digest) or self._work(digest, terms, read)
        return Candidate(digest, content, upload.half, model)

    def recall(self, key: str, terms: Terms, interrupted: bool) -> Candidate:
        digest = bytes.fromhex(key.removeprefix(KEY_PREFIX)) if _KEY.fullmatch(key) else b""
        self._watch.admit(digest, interrupted)
        if shared := self._models.get(digest):
            return Candidate(digest, b"", False, shared)
        if content := digest and self._store and self._store.get(digest):
            return replace(self.check(pb.Upload.FromString(content), terms), content=b"")
        raise UnknownName(
            ErrorStatus.INVALID_ARGUMENT, f"unknown key {key[:20]!r}: send the model itself"
        )

    def prepare(self, candidate: Candidate, terms: Terms, *, store: bool = True) -> SharedModel:
        digest, shared = candidate.digest, candidate.model
        if isinstance(shared, Model):
            model = shared
            with self._lock:
                one_at_a_time = self._compiling.setdefault(digest, Scheduler(1))
            shared = one_at_a_time.run(
                terms,
                lambda: (
                    self._models.get(digest) or self._compile(digest, model, candidate.half, terms)
                ),
            )
        if store and self._store and candidate.content:
            self._store.put(digest, candidate.content)
        return shared

    def keep_a_while(self, shared: SharedModel) -> None:
        with self._lock:
            self._strays[shared.digest] = shared

    def drop_idle(self) -> None:
        with self._lock:
            _freed_outside_the_lock = self._strays.expire()

    def _admit(self, upload: pb.Upload, interrupted: bool) -> tuple[bytes, bytes]:
        model = upload.model
        size = len(model.tflite) or model.operation_list.ByteSize()
        limits.check("model_bytes", size, "the model")
        content = upload.SerializeToString(deterministic=True)
        digest = hashlib.sha256(content).digest()
        self._watch.admit(digest, interrupted)
        return digest, content

    def _compile(self, digest: bytes, model: Model, half: bool, terms: Terms) -> SharedModel:
        try:
            prepared = self._work(digest, terms, lambda: self._device.prepare(model, half=half))
        except DriverError as error:
            if error.status is not ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT or not self._strays:
                raise
            with self._lock:
                self._strays.clear()
            prepared = self._work(digest, terms, lambda: self._device.prepare(model, half=half))
        guard, batcher = self._watch.guard(digest, is_run=True), None
        sizes = batch_sizes(prepared, self._max_batch)
        if not self._dumps and (sizes or (prepared.usual_inputs and not uses_cpu(prepared))):
            variants = Variants(prepared, sizes, self._watch.guard(digest, is_run=False))
            batcher = Batcher(variants, prepared.scheduler, guard, self._device.host_array)
        shared = SharedModel(digest, prepared, guard, batcher, self._dumps)
        with self._lock:
            self._models[digest] = shared
        if {*prepared.placement} - {prepared.first_choice} and not prepared.warnings:
            metrics.FALLBACKS.labels("refused").inc()
        return shared

    def _work(self, digest: bytes, terms: Terms, work: Callable[[], _Result]) -> _Result:
        with self._lock:
            desk = self._desks.setdefault(terms.client, Scheduler(_PREPARES_OF_A_CLIENT))
        return desk.run(replace(terms, guard=self._watch.guard(digest, is_run=False)), work)
