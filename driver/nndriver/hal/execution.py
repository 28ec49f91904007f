"""The HAL's interfaces that run a model, as proxies of a service."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from nndriver.client import hal_requests as requests
from nndriver.client.hal_calls import RemoteExecution
from nndriver.client.prepared import RemoteBurst, RemotePreparedModel
from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.hal.conversion import check_hints, driver_request, hal_result, hal_timing
from nndriver.hal.proxy import Liveness, Proxy
from nndriver.hal.types import (
    DataLocation,
    ExecutionConfig,
    ExecutionResult,
    Memory,
    Request,
    RequestMemoryPool,
    Timing,
)

SyncFence = Future[Any]
"""A result signals it, and an exception or a cancellation fails it."""

_ANONYMOUS = -1


class IFencedExecutionCallback:
    def __init__(self, run: Future[requests.Result]) -> None:
        self._run = run

    def getExecutionInfo(self) -> tuple[ErrorStatus, Timing, Timing]:
        """The status, the timing from launch, and the timing from when the fences fired."""
        if not self._run.done() or self._run.cancelled():
            return ErrorStatus.GENERAL_FAILURE, Timing(), Timing()
        try:
            result = self._run.result()
        except DriverError as error:
            return error.status, Timing(), Timing()
        return ErrorStatus.NONE, hal_timing(result.timing), hal_timing(result.fenced_timing)


@dataclass(frozen=True)
class FencedExecutionResult:
    callback: IFencedExecutionCallback
    syncFence: SyncFence


def _fenced(run: Future[requests.Result]) -> FencedExecutionResult:
    return FencedExecutionResult(IFencedExecutionCallback(run), run)


class IPreparedModel(Proxy[RemotePreparedModel]):
    DEFAULT_LOOP_TIMEOUT_DURATION_NS = 2_000_000_000
    MAXIMUM_LOOP_TIMEOUT_DURATION_NS = 15_000_000_000

    def __init__(
        self,
        remote: RemotePreparedModel,
        life: Liveness,
        constants: Sequence[tuple[Memory, DataLocation]],
    ) -> None:
        super().__init__(remote, life)
        self._constants = constants

    def executeSynchronously(
        self,
        request: Request,
        measureTiming: bool = False,
        deadlineNs: int = -1,
        loopTimeoutDurationNs: int = -1,
    ) -> ExecutionResult:
        config = ExecutionConfig(measureTiming, loopTimeoutDurationNs)
        return self.executeSynchronouslyWithConfig(request, config, deadlineNs)

    def executeSynchronouslyWithConfig(
        self, request: Request, config: ExecutionConfig, deadlineNs: int = -1
    ) -> ExecutionResult:
        return hal_result(self._remote.execute_request(*self._call(request, config, deadlineNs)))

    def executeFenced(
        self,
        request: Request,
        waitFor: Sequence[SyncFence] = (),
        measureTiming: bool = False,
        deadlineNs: int = -1,
        loopTimeoutDurationNs: int = -1,
        durationNs: int = -1,
    ) -> FencedExecutionResult:
        config = ExecutionConfig(measureTiming, loopTimeoutDurationNs)
        return self.executeFencedWithConfig(request, waitFor, config, deadlineNs, durationNs)

    def executeFencedWithConfig(
        self,
        request: Request,
        waitFor: Sequence[SyncFence],
        config: ExecutionConfig,
        deadlineNs: int = -1,
        durationNs: int = -1,
    ) -> FencedExecutionResult:
        sent, options = self._call(request, config, deadlineNs)
        return _fenced(self._remote.execute_fenced(sent, waitFor, options, durationNs))

    def configureExecutionBurst(self) -> "IBurst":
        return IBurst(self)

    def createReusableExecution(self, request: Request, config: ExecutionConfig) -> "IExecution":
        return IExecution(self._remote.reusable(*self._call(request, config, -1)), self._life)

    def _call(
        self, request: Request, config: ExecutionConfig, deadline_ns: int
    ) -> tuple[requests.Request, requests.Options]:
        check_hints(config.executionHints, config.extensionNameToPrefix)
        self._check_spares_constants(request)
        options = requests.Options(config.measureTiming, deadline_ns, config.loopTimeoutDurationNs)
        return driver_request(request), options

    def _check_spares_constants(self, request: Request) -> None:
        """The driver has copies of the pooled constants, and cannot know where they came from."""
        for position, output in enumerate(request.outputs):
            at = output.location
            if output.hasNoValue or not 0 <= at.poolIndex < len(request.pools):
                continue
            for pool, constant in self._constants:
                end = min(at.offset + at.length + at.padding, constant.offset + constant.length)
                require(
                    pool is not request.pools[at.poolIndex]
                    or end <= max(at.offset, constant.offset),
                    f"output {position} shares bytes with a constant of the model",
                )


class IExecution(Proxy[RemoteExecution]):
    def executeSynchronously(self, deadlineNs: int = -1) -> ExecutionResult:
        return hal_result(self._remote.execute(deadlineNs))

    def executeFenced(
        self, waitFor: Sequence[SyncFence] = (), deadlineNs: int = -1, durationNs: int = -1
    ) -> FencedExecutionResult:
        return _fenced(self._remote.execute_fenced(waitFor, deadlineNs, durationNs))


class IBurst(Proxy[RemoteBurst]):
    def __init__(self, prepared: IPreparedModel) -> None:
        super().__init__(prepared._remote.burst(), prepared._life)
        self._prepared = prepared
        # The service keeps a memory mapped for as long as the client refers to it.
        self._named: dict[int, RequestMemoryPool] = {}

    def executeSynchronously(
        self,
        request: Request,
        memoryIdentifierTokens: Sequence[int],
        measureTiming: bool = False,
        deadlineNs: int = -1,
        loopTimeoutDurationNs: int = -1,
    ) -> ExecutionResult:
        config = ExecutionConfig(measureTiming, loopTimeoutDurationNs)
        return self.executeSynchronouslyWithConfig(
            request, memoryIdentifierTokens, config, deadlineNs
        )

    def executeSynchronouslyWithConfig(
        self,
        request: Request,
        memoryIdentifierTokens: Sequence[int],
        config: ExecutionConfig,
        deadlineNs: int = -1,
    ) -> ExecutionResult:
        self._name(request.pools, memoryIdentifierTokens)
        call = self._prepared._call(request, config, deadlineNs)
        return hal_result(self._remote.execute_request(*call))

    def releaseMemoryResource(self, memoryIdentifierToken: int) -> None:
        _check_identifier(memoryIdentifierToken)
        self._named.pop(memoryIdentifierToken, None)

    def _name(self, pools: Sequence[RequestMemoryPool], identifiers: Sequence[int]) -> None:
        require(
            len(identifiers) == len(pools),
            f"there are {len(identifiers)} memory identifiers for {len(pools)} pools",
        )
        named = dict(self._named)
        for identifier, pool in zip(identifiers, pools, strict=True):
            _check_identifier(identifier)
            # A driver on Android would go on using the first memory, without a word.
            require(
                identifier == _ANONYMOUS or named.setdefault(identifier, pool) == pool,
                f"memory identifier {identifier} names another memory, until it is released",
            )
        self._named = named


def _check_identifier(identifier: int) -> None:
    require(identifier >= _ANONYMOUS, f"memory identifier {identifier} is below -1")
