"""The driver in this process. The service is this behind gRPC."""

import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from importlib.metadata import version

from nndriver.errors import DriverError, ErrorStatus, as_driver_error, invalid
from nndriver.graph.validation import ValidSubgraph, validate
from nndriver.model.model import Model
from nndriver.model.types import Array
from nndriver.runtime import support
from nndriver.runtime.discovery import Backends, start_backends
from nndriver.runtime.inputs import checked_inputs
from nndriver.runtime.interface import (
    BackendInfo,
    Capabilities,
    Device,
    FallbackWarning,
    Inputs,
    OperationSupport,
    PreparedModel,
    TensorInfo,
    Timing,
)
from nndriver.runtime.plans import CompileFailure, Stopwatch
from nndriver.runtime.program import Program


class LocalPreparedModel(PreparedModel):
    def __init__(self, valid: ValidSubgraph, backends: Backends) -> None:
        self.warnings: list[str] = []
        self._valid = valid
        self._backends = backends
        self._refusals = support.ask_backends(valid, backends)
        self._lock = threading.Lock()
        self.placement = support.place(valid, backends, self._refusals)
        program = self._build()
        self._program: Program | None = program
        self.inputs = [self._describe(index, program) for index in valid.subgraph.inputs]
        self.outputs = [self._describe(index, program) for index in valid.subgraph.outputs]

    def execute(self, inputs: Inputs) -> list[Array]:
        return self._run(inputs, None)

    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        stopwatch, start = Stopwatch(kernels), time.perf_counter_ns()
        outputs = self._run(inputs, stopwatch)
        elapsed = time.perf_counter_ns() - start
        return outputs, Timing(stopwatch.device_ns, elapsed, tuple(stopwatch.kernels))

    def release(self) -> None:
        with self._lock:
            self._program = None

    def _run(self, inputs: Inputs, stopwatch: Stopwatch | None) -> list[Array]:
        values = checked_inputs(self._valid.subgraph, inputs)
        while (program := self._program) is not None:
            try:
                return program.run(values, stopwatch)
            except CompileFailure as failure:
                with self._lock:
                    if self._program is program:
                        self._fall_back(failure)
                        self._program = self._build()
            except DriverError:
                raise
            except Exception as error:
                raise as_driver_error(error) from error
        raise invalid("the prepared model has been released")

    def _build(self) -> Program:
        while True:  # Each failure strikes a backend from an operation, so this ends.
            try:
                program = Program(self._valid, self._backends, self.placement)
                program.compile_expected()
                return program
            except CompileFailure as failure:
                self._fall_back(failure)

    def _fall_back(self, failure: CompileFailure) -> None:
        refusals = [dict(each) for each in self._refusals]
        for position in failure.operations:
            refusals[position][failure.backend] = f"failed to compile: {failure.cause}"
        try:
            self.placement = support.place(self._valid, self._backends, refusals)
        except DriverError as error:
            raise DriverError(failure.cause.status, error.message) from failure
        self._refusals = refusals
        takers = ", ".join(dict.fromkeys(self.placement[p] for p in failure.operations))
        message = (
            f"{failure.backend} failed to compile {len(failure.operations)} operation(s), "
            f"which now run on {takers}: {failure.cause}"
        )
        self.warnings.append(message)
        warnings.warn(message, FallbackWarning, stacklevel=4)

    def _describe(self, index: int, program: Program) -> TensorInfo:
        operand = self._valid.subgraph.operands[index]
        shape = program.static.shapes.get(index, operand.shape)
        scale = operand.scale if operand.type.is_quantized else 0.0
        return TensorInfo(operand.name, operand.type.dtype, shape, scale, operand.zero_point)


class LocalDevice(Device):
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._prepared: weakref.WeakSet[LocalPreparedModel] = weakref.WeakSet()
        self._closed = False

    def get_capabilities(self) -> Capabilities:
        backends = (
            BackendInfo(n, b.device, b.device_type) for n, b in self._open_backends().items()
        )
        return Capabilities(version("nndriver"), tuple(backends))

    def explain_support(self, model: Model) -> list[OperationSupport]:
        backends, valid = self._open_backends(), validate(model)
        return support.choose(valid, backends, support.ask_backends(valid, backends))

    def prepare(self, model: Model) -> LocalPreparedModel:
        try:
            prepared = LocalPreparedModel(validate(model), self._open_backends())
        except DriverError:
            raise
        except Exception as error:
            raise as_driver_error(error) from error
        self._prepared.add(prepared)
        return prepared

    def close(self) -> None:
        self._closed = True
        for prepared in list(self._prepared):
            prepared.release()

    def _open_backends(self) -> Backends:
        if self._closed:
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the device has been closed")
        return self._backends


def open_device(compute: str | Sequence[str] | None = None) -> Device:
    """Starts the driver in this process. `compute` lists the only backends to use, best first."""
    return LocalDevice(start_backends(compute))
