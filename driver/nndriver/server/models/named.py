"""The models that the service itself loads from files, and keeps up with."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, ErrorStatus, as_driver_error, missed_deadline, require
from nndriver.formats.labels import Labels, class_count, embedded_labels, read_labels
from nndriver.formats.model import Model
from nndriver.interface import TensorInfo
from nndriver.server.models.cache import CachedModel
from nndriver.server.models.files import (
    FIRST_VERSION,
    Key,
    ModelFile,
    in_loading_order,
    look_at,
    look_in,
)
from nndriver.server.models.warming import has_batch_axis, likely_outputs, warm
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
    has_batch_axis: bool
    """The first axis of every input and output counts rows, which are proven independent."""
    labels: Mapping[int, Labels]
    """By their number of classes, which is how an output finds its own."""


@dataclass(frozen=True)
class Entry:
    """What is known of one version of a name."""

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
    """Loads each version of each name, and follows changes to their files."""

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
        self.entries: Mapping[Key, Entry] = {}
        """In order of name and version. It is replaced whole, so it is read without a lock."""
        self._defaults: Mapping[str, Entry] = {}
        """For requests that give no version."""
        self.is_loaded = not files and folder is None
        self._stopped = threading.Event()
        self._in_folder: dict[Key, ModelFile] = {}
        self._warnings: set[str] = set()
        self._poller: threading.Thread | None = None

    def load(self, strict: bool) -> None:
        """The first load. `strict` raises for a missing folder, and for a file given by name.

        It also waits for the batch sizes. A restart does not, since its clients are waiting.
        """
        if self.is_loaded:
            return
        files = self._look(strict)
        self._publish(dict.fromkeys(files, Entry()))
        for key in in_loading_order(files):
            self._update(key, files[key], strict and key[0] in self._files)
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

    def entry(self, name: str, version: str = "") -> Entry | None:
        """Without a version, the highest that has a model."""
        return self.entries.get((name, version)) if version else self._defaults.get(name)

    def versions(self, name: str) -> list[str]:
        """Those that have a model, in rising order."""
        ready = (key[1] for key, each in self.entries.items() if key[0] == name and each.model)
        return sorted(ready, key=int)

    async def settled(self, name: str, version: str, deadline: float = math.inf) -> Entry | None:
        """As `entry`, but it waits while that is on its way to having its first model."""
        while True:
            was_loaded, entry = self.is_loaded, self.entry(name, version)
            if (not entry.is_loading) if entry else was_loaded:
                return entry
            if time.monotonic() >= deadline:
                raise missed_deadline()
            if self._stopped.is_set():
                raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping")
            await asyncio.sleep(_WAIT_SECONDS)

    def _poll(self, before: dict[Key, ModelFile]) -> None:
        """It acts on what two looks agree on: a file may be half copied, or about to be back."""
        self._warm_batch_sizes(self._serving())
        while not self._stopped.wait(POLL_SECONDS):
            files = self._look(strict=False)
            for key in in_loading_order(files):
                file = files[key]
                if file == before.get(key) and self.entries.get(key, Entry()).is_due(file):
                    self._update(key, file, strict=False)
            for key in self.entries.keys() - files.keys() - before.keys():
                if not self._awaits_successor(key, files):
                    self._publish({at: each for at, each in self.entries.items() if at != key})
                    _log.info("unloaded a model", extra={"model": key[0], "version": key[1]})
            before = files

    def _awaits_successor(self, key: Key, files: Mapping[Key, ModelFile]) -> bool:
        """A name's last model goes on serving until one of its other files has loaded."""
        name, version = key
        return self.versions(name) == [version] and any(each == name for each, _ in files)

    def _publish(self, entries: Mapping[Key, Entry]) -> None:
        def rank(key: Key) -> tuple[bool, bool, int]:
            return entries[key].model is not None, entries[key].is_loading, int(key[1])

        self._defaults = {key[0]: entries[key] for key in sorted(entries, key=rank)}
        self.entries = {
            key: entries[key] for key in sorted(entries, key=lambda x: (x[0], int(x[1])))
        }

    def _serving(self) -> list[CachedModel]:
        return [each.model.cached for each in self.entries.values() if each.model]

    def _warm_batch_sizes(self, models: list[CachedModel]) -> None:
        for sizes in filter(None, (each.batches for each in models)):
            while not self._stopped.is_set() and sizes.compile_next(warms=True):
                pass

    def _look(self, strict: bool) -> dict[Key, ModelFile]:
        """A folder that cannot be read has lost no model."""
        warnings = set()
        try:
            self._in_folder = look_in(self._folder) if self._folder else {}
        except DriverError as error:
            if strict:
                raise
            warnings.add(error.message)
        files = {(name, FIRST_VERSION): look_at(path) for name, path in self._files.items()}
        for (name, version), file in self._in_folder.items():
            if name not in self._files:
                files[name, version] = file
            elif self._files[name] != file.path:
                warnings.add(f"{file.path} is ignored, since --model gives {name!r} another file")
        for warning in warnings - self._warnings:
            _log.warning("%s", warning)
        self._warnings = warnings
        return files

    def _update(self, key: Key, file: ModelFile, strict: bool) -> None:
        if self._stopped.is_set():
            return
        name, entry = key[0], self.entries.get(key)
        if entry is None or entry.model is None:
            self._publish({**self.entries, key: Entry()})
        try:
            entry = Entry(model := self._open(*key, file), file)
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
            outcome = "; the earlier one still serves" if self.versions(name) else ""
            _log.warning("%s%s", problem, outcome, extra={"model": name})
        self._publish({**self.entries, key: entry})

    def _open(self, name: str, version: str, file: ModelFile) -> NamedModel:
        require(not file.fault, file.fault)
        upload = Upload.of(model := Model.load(file.path))
        labels = _labels_of(name, file)
        require(look_at(file.path) == file, "it changed while it was read")
        cached = self._compile(upload)
        seen = warm(name, cached, self._scheduler)
        if self.is_loaded:
            self._warm_batch_sizes([cached])
        outputs = likely_outputs(model, cached.executable.outputs, seen)
        platform = "tflite" if upload.kind == pb.ATTACHMENT_TFLITE else "nnapi"
        is_batched = has_batch_axis(cached.executable, outputs, seen)
        return NamedModel(name, version, platform, cached, outputs, is_batched, labels)


def _labels_of(name: str, file: ModelFile) -> dict[int, Labels]:
    """A file of labels wins over those in the model. A bad one does not stop the model."""
    warn = partial(_log.warning, "%s", extra={"model": name})
    found = embedded_labels(file.path, warn)[::-1]
    try:
        found += [read_labels(file.labels, warn)] if file.labels else []
    except DriverError as error:
        warn(f"labels are ignored: {error.message}")
    return {class_count(each): each for each in found}
