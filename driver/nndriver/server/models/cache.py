"""The compiled models of a worker, by content: each is compiled once, for all who bring it."""

import asyncio
import hashlib
import re
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from cachetools import TTLCache

from nndriver import budget
from nndriver.compiler.executable import Executable
from nndriver.engine.batch_sizes import BatchSizes, sizes_worth_trying
from nndriver.engine.device import LocalDevice
from nndriver.engine.dumps import DumpFolder, Dumps
from nndriver.engine.model import LoadedModel
from nndriver.engine.step_batches import StepBatches
from nndriver.errors import DriverError, ErrorStatus, UnknownName, detached
from nndriver.formats.model import Model
from nndriver.graph.validation import validate
from nndriver.interface import OperationSupport
from nndriver.model.content import SealedBytes
from nndriver.server.models.store import Store
from nndriver.server.monitoring import metrics
from nndriver.server.monitoring.watch import Watch
from nndriver.server.settings import Settings
from nndriver.transport.uploads import KEY_PREFIX, Upload

UNOWNED_SECONDS = 60.0
"""How long a model that was used by its key stays, since no session keeps it."""
_MOST_UNOWNED = 64
_JOBS_OF_A_CLIENT = 4  # At once. More would take the interpreter from everybody's runs.
_JOBS = 16
_KEY = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{64}}")

_Result = TypeVar("_Result")


class CachedModel(LoadedModel):
    """It is freed when no session, name or request refers to it."""

    digest: bytes
    number: int
    """For logs and dumps."""

    @property
    def key(self) -> str:
        return KEY_PREFIX + self.digest.hex()


@dataclass(frozen=True)
class Candidate:
    """A valid model, which may be compiled already."""

    digest: bytes
    model: Model
    cached: CachedModel | None
    half: bool = False
    to_store: Upload | None = None


class ModelCache:
    """Used on the event loop. Reading and compiling happen on threads apart from all runs."""

    def __init__(self, device: LocalDevice, watch: Watch, settings: Settings) -> None:
        self._device, self._watch, self._max_batch = device, watch, settings.max_batch
        self._store = Store(settings.store_folder) if settings.store_folder else None
        folder = settings.dump_folder
        self._dumps = DumpFolder(folder, settings.profile) if folder else None
        self._threads = ThreadPoolExecutor(_JOBS, "nndriver-prepare")
        self._numbers = count(1)
        self._models = weakref.WeakValueDictionary[bytes, CachedModel]()
        self._contents = weakref.WeakValueDictionary[bytes, SealedBytes]()
        self._compiling = weakref.WeakValueDictionary[bytes, asyncio.Lock]()
        self._turns = weakref.WeakValueDictionary[Hashable, asyncio.Semaphore]()
        self._unowned: TTLCache[bytes, CachedModel] = TTLCache(_MOST_UNOWNED, UNOWNED_SECONDS)

    def __len__(self) -> int:
        return len(self._models)

    async def explain_support(
        self, upload: Upload, client: Hashable, interrupted: bool
    ) -> list[OperationSupport]:
        digest = await self._admit(upload, interrupted)
        return await self._job(
            digest, client, lambda: self._device.explain_support(self._read(upload), client)
        )

    async def validate(
        self, upload: Upload, client: Hashable, interrupted: bool = False
    ) -> Candidate:
        digest = await self._admit(upload, interrupted)
        if cached := self._models.get(digest):
            return Candidate(digest, cached.executable.model, cached, to_store=upload)
        model = await self._job(digest, client, lambda: self._read(upload))
        return Candidate(digest, model, None, upload.half, upload)

    async def recall(self, key: str, client: Hashable, interrupted: bool) -> Candidate:
        """The model with this key, from memory or from the store."""
        digest = bytes.fromhex(key.removeprefix(KEY_PREFIX)) if _KEY.fullmatch(key) else b""
        self._watch.admit(digest, interrupted)
        if cached := self._models.get(digest):
            return Candidate(digest, cached.executable.model, cached)
        if digest and (store := self._store):
            upload = await self._job(digest, client, lambda: store.get(digest))
            if upload:
                return replace(await self.validate(upload, client), to_store=None)
        raise UnknownName(
            ErrorStatus.INVALID_ARGUMENT, f"unknown key {key[:20]!r}: send the model itself"
        )

    async def compile(self, candidate: Candidate, client: Hashable) -> CachedModel:
        model = candidate.cached or await self._compile_once(candidate, client)
        if (store := self._store) and (upload := candidate.to_store):
            await self._in_turn(client, lambda: store.put(upload))
        return model

    async def open(self, upload: Upload) -> CachedModel:
        """For the service's own models, which the store does not keep."""
        return await self.compile(replace(await self.validate(upload, None), to_store=None), None)

    def keep_a_while(self, model: CachedModel) -> None:
        self._unowned[model.digest] = model

    def take_expired(self) -> list[object]:
        return [*self._unowned.expire()]

    def close(self) -> None:
        self._unowned.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _admit(self, upload: Upload, interrupted: bool) -> bytes:
        digest = await asyncio.to_thread(lambda: upload.digest)
        self._watch.admit(digest, interrupted)
        return digest

    def _read(self, upload: Upload) -> Model:
        if isinstance(content := upload.content, SealedBytes):
            # The signatures of one file come as separate uploads, and should share its bytes.
            content = self._contents.setdefault(hashlib.sha256(content).digest(), content)
        validate(model := replace(upload, content=content).load())
        return model

    async def _compile_once(self, candidate: Candidate, client: Hashable) -> CachedModel:
        digest = candidate.digest

        def build() -> CachedModel:
            executable = self._device.compile(candidate.model, candidate.half, client)
            self._models[digest] = model = self._loaded(digest, executable)
            return model

        async with self._compiling.setdefault(digest, asyncio.Lock()):
            if model := self._models.get(digest):
                return model
            try:
                return await self._job(digest, client, build)
            except DriverError as error:
                if (
                    error.status is not ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT
                    or not self._unowned
                ):
                    raise
            self._unowned.clear()
            return await self._job(digest, client, build)

    def _loaded(self, digest: bytes, executable: Executable) -> CachedModel:
        monitor, number = self._watch.monitor(digest), next(self._numbers)
        model = CachedModel(executable, monitor)
        model.digest, model.number = digest, number
        if self._dumps:
            model.dumps = Dumps(self._dumps, number)
        elif sizes := sizes_worth_trying(executable, self._max_batch):
            model.batches = BatchSizes(executable, sizes, monitor)
            model.steps = StepBatches.if_worthwhile(executable, self._max_batch, monitor)
        if {*executable.placement} - {executable.first_choice} and not executable.warnings:
            metrics.FALLBACKS.labels("refused").inc()
        return model

    async def _job(self, digest: bytes, client: Hashable, work: Callable[[], _Result]) -> _Result:
        """Work on a model that could crash or hang the worker, which the supervisor is told of."""

        def supervised() -> _Result:
            with (
                self._watch.monitor(digest).compiling(),
                budget.charging(budget.Account(0, client)),
            ):
                return work()

        return await self._in_turn(client, supervised)

    async def _in_turn(self, client: Hashable, work: Callable[[], _Result]) -> _Result:
        """A job keeps its client's turn until it ends, even if its caller has given up."""
        turns = self._turns.setdefault(client, asyncio.Semaphore(_JOBS_OF_A_CLIENT))
        outcome: list[_Result | DriverError] = []

        def run() -> None:
            try:
                outcome.append(work())
            except Exception as cause:
                outcome.append(detached(cause))

        await turns.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._threads, run)
        job.add_done_callback(lambda _: turns.release())
        await asyncio.shield(job)
        if isinstance(outcome[0], DriverError):
            raise outcome.pop()  # type: ignore[misc]
        return outcome.pop()  # type: ignore[return-value]
