"""The models that the service itself loads from files, and keeps up with."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, ErrorStatus, as_driver_error, missed_deadline, require
from nndriver.formats.model import Model
from nndriver.interface import TensorInfo
from nndriver.server.models.cache import CachedModel
from nndriver.server.models.files import ModelFile, look_at, look_in
from nndriver.server.models.warming import likely_outputs, warm
from nndriver.server.monitoring.watch import Refused
from nndriver.transport import wire
from nndriver.transport.uploads import Upload
from nndriver.v1 import driver_pb2 as pb

POLL_SECONDS = 1.0
RETRY_SECONDS = 10.0
_WAIT_SECONDS = 0.02

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class NamedModel:
    """A request keeps the one that it found, so a replacement does not disturb it."""

    name: str
    version: str
    platform: str
    cached: CachedModel
    outputs: list[TensorInfo]


@dataclass(frozen=True)
class Entry:
    model: NamedModel | None = None
    tried: ModelFile | None = None
    fault: str = ""
    """Of the file that was tried last. `model` is then from an earlier one."""
    retry_time: float = math.inf

    @property
    def is_loading(self) -> bool:
        return self.tried is None

    def is_due(self, file: ModelFile) -> bool:
        return file != self.tried or time.monotonic() >= self.retry_time


class NamedModels:
    def __init__(
        self,
        compile: Callable[[Upload], CachedModel],
        scheduler: Scheduler,
        files: Mapping[str, Path],
        folder: Path | None,
    ) -> None:
        self._compile, self._scheduler, self._files, self._folder = (
            compile,
            scheduler,
            files,
            folder,
        )
        self.entries: Mapping[str, Entry] = {}
        """Replaced whole, so it is read without a lock."""
        self.is_loaded = not files and folder is None
        self._stopped = threading.Event()
        self._in_folder: dict[str, ModelFile] = {}
        self._warnings: set[str] = set()
        self._poller: threading.Thread | None = None

    def load(self, strict: bool) -> None:
        """The first load. `strict` raises for a missing folder, and for a file given by name.

        It also waits for the batch sizes. A restart does not, since its clients are waiting.
        """
        if self.is_loaded:
            return
        files = self._look(strict)
        self.entries = dict.fromkeys(files, Entry())
        for name, file in files.items():
            self._update(name, file, strict and name in self._files)
        if strict:  # After all the models, which have the first claim on memory.
            self._warm_batch_sizes(self._serving())
        self.is_loaded = True
        self._poller = threading.Thread(None, self._poll, "nndriver-models", (files,), daemon=True)
        self._poller.start()

    def stop(self) -> None:
        """Calls that wait for a model fail."""
        self._stopped.set()

    def join(self, timeout: float) -> None:
        if self._poller and self._poller.is_alive():
            self._poller.join(timeout)

    async def settled(self, name: str, deadline: float = math.inf) -> Entry | None:
        """It waits while the name is on its way to having its first model."""
        while True:
            was_loaded, entry = self.is_loaded, self.entries.get(name)
            if (not entry.is_loading) if entry else was_loaded:
                return entry
            if time.monotonic() >= deadline:
                raise missed_deadline()
            if self._stopped.is_set():
                raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping")
            await asyncio.sleep(_WAIT_SECONDS)

    def _poll(self, before: dict[str, ModelFile]) -> None:
        """It acts on what two looks agree on: a file may be half copied, or about to be back."""
        self._warm_batch_sizes(self._serving())
        while not self._stopped.wait(POLL_SECONDS):
            files = self._look(strict=False)
            for name in self.entries.keys() - files.keys() - before.keys():
                self.entries = {key: each for key, each in self.entries.items() if key != name}
                _log.info("unloaded a model", extra={"model": name})
            for name, file in files.items():
                if file == before.get(name) and self.entries.get(name, Entry()).is_due(file):
                    self._update(name, file, strict=False)
            before = files

    def _serving(self) -> list[CachedModel]:
        return [each.model.cached for each in self.entries.values() if each.model]

    def _warm_batch_sizes(self, models: list[CachedModel]) -> None:
        for sizes in filter(None, (each.batches for each in models)):
            while not self._stopped.is_set() and sizes.compile_next(warms=True):
                pass

    def _look(self, strict: bool) -> dict[str, ModelFile]:
        """A folder that cannot be read has lost no model."""
        warnings = set()
        try:
            self._in_folder = look_in(self._folder) if self._folder else {}
        except DriverError as error:
            if strict:
                raise
            warnings.add(error.message)
        files = {name: look_at(path) for name, path in self._files.items()}
        for name, file in self._in_folder.items():
            if files.setdefault(name, file).path != file.path:
                warnings.add(f"{file.path} is ignored, since --model gives {name!r} another file")
        for warning in warnings - self._warnings:
            _log.warning("%s", warning)
        self._warnings = warnings
        return files

    def _update(self, name: str, file: ModelFile, strict: bool) -> None:
        if self._stopped.is_set():
            return
        entry = self.entries.get(name)
        if entry is None or entry.model is None:
            self.entries = {**self.entries, name: Entry()}
        try:
            entry = Entry(model := self._open(name, file), file)
            details = {"model": name, "file": str(file.path), "key": model.cached.key}
            _log.info("loaded a model", extra=details)
        except Exception as cause:
            error = as_driver_error(cause)
            fault = wire.encode_failure(error).message.removeprefix(f"{file.path}: ")
            problem = f"cannot load the model {name!r} from {file.path}: {fault}"
            if strict:
                raise DriverError(error.status, problem) from None
            may_pass = error.status is ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT
            retry_time = time.monotonic() + RETRY_SECONDS if may_pass else math.inf
            retry_time = error.until if isinstance(error, Refused) else retry_time
            entry = replace(entry or Entry(), tried=file, fault=fault, retry_time=retry_time)
            outcome = "; the earlier one still serves" if entry.model else ""
            _log.warning("%s%s", problem, outcome, extra={"model": name})
        self.entries = {**self.entries, name: entry}

    def _open(self, name: str, file: ModelFile) -> NamedModel:
        require(not file.fault, file.fault)
        upload = Upload.of(model := Model.load(file.path))
        require(look_at(file.path, file.version) == file, "it changed while it was read")
        cached = self._compile(upload)
        seen = warm(name, cached, self._scheduler)
        if self.is_loaded:
            self._warm_batch_sizes([cached])
        outputs = likely_outputs(model, cached.executable.outputs, seen)
        platform = "tflite" if upload.kind == pb.ATTACHMENT_TFLITE else "nnapi"
        return NamedModel(name, file.version, platform, cached, outputs)
