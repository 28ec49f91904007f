"""The runtime's own CPU path: the reference backend, in this process."""

import time
from functools import cache

from nndriver.engine.device import open_device
from nndriver.hal.conversion import driver_model
from nndriver.hal.ndk.tensors import dtype_of
from nndriver.hal.types import (
    ExecutionConfig,
    ExecutionResult,
    Memory,
    Model,
    OutputShape,
    Request,
    RequestArgument,
    Timing,
)
from nndriver.interface import Device
from nndriver.model.subgraph import array_from_bytes
from nndriver.model.types import Array


def boot_clock() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


@cache
def cpu() -> Device:
    return open_device(["reference"])


class CpuModel:
    """It takes the runtime's own requests, where an input's extent of 0 is an empty tensor."""

    def __init__(self, model: Model) -> None:
        self._prepared = cpu().prepare(driver_model(model))
        self._dtypes = [dtype_of(model.main.operands[each]) for each in model.main.inputIndexes]

    def executeSynchronouslyWithConfig(
        self, request: Request, config: ExecutionConfig, deadlineNs: int
    ) -> ExecutionResult:
        inputs = [
            None
            if each.hasNoValue
            else array_from_bytes(_bytes(request, each).tobytes(), dtype).reshape(each.dimensions)
            for each, dtype in zip(request.inputs, self._dtypes, strict=True)
        ]
        start, loop_ns = boot_clock(), config.loopTimeoutDurationNs
        outputs = self._prepared.execute_async(
            inputs,
            timeout=None if deadlineNs < 0 else max(deadlineNs - start, 0) / 1e9,
            loop_timeout=None if loop_ns < 0 else loop_ns / 1e9,
        ).result()
        elapsed = boot_clock() - start
        shapes = []
        for output, argument in zip(outputs, request.outputs, strict=True):
            room = _bytes(request, argument)
            if fits := output.nbytes <= room.size:
                room.data[: output.nbytes] = output.tobytes()
            shapes.append(OutputShape(list(output.shape), fits))
        timing = Timing(elapsed, elapsed) if config.measureTiming else Timing()
        return ExecutionResult(all(each.isSufficient for each in shapes), shapes, timing)


def _bytes(request: Request, argument: RequestArgument) -> Array:
    at = argument.location
    pool = request.pools[at.poolIndex]
    assert isinstance(pool, Memory)
    return pool.array[at.offset : at.offset + at.length]
