"""What users hold, whether the driver is in this process or behind a socket."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nndriver.backend.contract import DeviceType, KernelTime
from nndriver.errors import DriverError, detached, invalid, only_driver_errors
from nndriver.formats.model import Model
from nndriver.model.structure import check_size
from nndriver.model.types import Array, Shape
from nndriver.model.wiring import Feedback

Inputs = Sequence[ArrayLike | None]
StepResult = list[Array] | DriverError


class FallbackWarning(UserWarning):
    """A backend failed to compile its part of a model, and the next one took it."""


class Priority(IntEnum):
    """Ranks the waiting runs of one client's models."""

    LOW = 0
    MEDIUM = 1
    HIGH = 2


class Preference(IntEnum):
    """The HAL's ExecutionPreference. With LOW_POWER, a burst sleeps at once and never spins."""

    LOW_POWER = 0
    FAST_SINGLE_ANSWER = 1
    SUSTAINED_SPEED = 2


_Level = TypeVar("_Level", Priority, Preference)


def level_of(kind: type[_Level], value: int) -> _Level:
    try:
        return kind(value)
    except ValueError:
        names = ", ".join(kind.__members__)
        raise invalid(f"{value!r} is not a {kind.__name__.lower()}; there are {names}") from None


@dataclass(frozen=True)
class Performance:
    """Relative to 1 for plain code on the CPU. Lower is better."""

    time: float
    power: float


@dataclass(frozen=True)
class BackendInfo:
    name: str
    device: str
    device_type: DeviceType


@dataclass(frozen=True)
class Capabilities:
    version: str
    backends: tuple[BackendInfo, ...]
    device_type: DeviceType
    """Of the first backend."""
    build: str
    """The version, with a digest of the code."""
    extensions: tuple[str, ...]
    performance: dict[str, Performance]
    """For "relaxed_scalar", "relaxed_tensor", "IF", "WHILE", then the HAL's operand types."""
    cache_files: tuple[int, int] = (1, 0)
    """How many model and data files the HAL's caching needs."""


@dataclass(frozen=True)
class OperationSupport:
    type: str
    backend: str | None
    """The first backend that takes the operation."""
    refusals: dict[str, str]
    """The reason of each backend that was asked before it."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    """-1 is an extent that is known only at run time, and None an unknown rank."""
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Timing:
    device_ns: int
    """Inside the backends, transfers to and from the device included."""
    driver_ns: int
    """Inside the driver, `device_ns` included."""
    kernels: tuple[KernelTime, ...] = ()


class Stream(ABC):
    """Runs that follow one another, each from the variables that the last one left."""

    @abstractmethod
    def execute(self, inputs: Inputs) -> list[Array]: ...

    @abstractmethod
    def reset(self, *, keep_resources: bool = False) -> None:
        """Back to the initial values. `keep_resources` resets only variable tensors."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def check_steps(steps: Mapping[Stream, Inputs], is_own: Callable[[Stream], bool]) -> None:
    if not (isinstance(steps, Mapping) and all(map(is_own, steps))):
        raise invalid("steps must map streams of this prepared model to their inputs")


def map_steps(steps: Mapping[Stream, Any], call: Callable[[Any, Any], Any]) -> dict[Stream, Any]:
    """The result of `call` for each stream and its value, or the error that it raised."""
    results = {}
    for stream, value in steps.items():
        try:
            results[stream] = call(stream, value)
        except DriverError as error:
            results[stream] = detached(error)
    return results


class Burst(ABC):
    """Runs of one model that cost as little as a call can. They follow one another."""

    @abstractmethod
    def execute(self, inputs: Inputs) -> list[Array]: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PreparedModel(ABC):
    """A compiled model. Every method is safe from many threads."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]

    if TYPE_CHECKING:  # A subclass may make it an attribute or a property.

        @property
        def placement(self) -> list[str]:
            """The backend of each operation."""

    @abstractmethod
    def execute(self, inputs: Inputs, *, output_sizes: Sequence[int] | None = None) -> list[Array]:
        """Runs on one array for each input, in the model's order. None omits an optional one.

        A model with variables starts from their initial values every time. `output_sizes` is the
        room for each output in bytes, and a ShortOutputError says where it is too little.
        """

    @abstractmethod
    def execute_async(
        self, inputs: Inputs, *, timeout: float | None = None, loop_timeout: float | None = None
    ) -> Future[list[Array]]:
        """Like `execute`, but it returns at once. Leave the inputs unchanged until it is done.

        A run that has not begun after `timeout` seconds fails, and so does a loop that still turns
        then or that alone takes `loop_timeout`.
        """

    @abstractmethod
    def burst(self) -> Burst:
        """The low-latency path."""

    @abstractmethod
    def stream(self, sharing: Stream | None = None) -> Stream:
        """With variables of its own, or those of a stream of another signature of the file."""

    def execute_steps(self, steps: Mapping[Stream, Inputs]) -> dict[Stream, StepResult]:
        """Runs one step of each of these streams of this model, as a batch where it can.

        A step that fails has its error in place of its outputs, and does not affect the others.
        """
        return map_steps(steps, lambda stream, inputs: stream.execute(inputs))

    @abstractmethod
    def execute_timed(self, inputs: Inputs, *, kernels: bool = False) -> tuple[list[Array], Timing]:
        """Like `execute`. With `kernels`, it also times each kernel, which slows the run."""

    @abstractmethod
    def release(self) -> None:
        """Frees the model now, and not when it is dropped or its device is closed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Device(ABC):
    """The driver, as a client sees it."""

    @abstractmethod
    def get_capabilities(self) -> Capabilities: ...

    @abstractmethod
    def explain_support(self, model: Model) -> list[OperationSupport]:
        """Validates the model, and says for each operation who takes it, and why others don't."""

    def get_supported_operations(self, model: Model) -> list[bool]:
        """Validates the model, and says for each operation whether it can run."""
        return [support.backend is not None for support in self.explain_support(model)]

    @abstractmethod
    def prepare(
        self,
        model: Model,
        *,
        half: bool = False,
        priority: int = Priority.MEDIUM,
        feedback: Feedback = False,
        outputs: Sequence[str] | None = None,
    ) -> PreparedModel:
        """`half` lets backends keep float32 values inside the model as float16.

        `feedback` turns outputs, and the inputs that they feed, into variables that a stream
        carries: True takes those of equal name, shape and type, and a mapping goes from an
        output's name to an input's. `outputs` names those that a run returns, in their order.
        """

    def open_model(
        self,
        name: str,
        *,
        version: int | str | None = None,
        priority: int = Priority.MEDIUM,
        signature: str | None = None,
        feedback: Feedback = False,
        outputs: Sequence[str] | None = None,
    ) -> PreparedModel:
        """One that a service has loaded from a file. By default, its highest version."""
        raise invalid("only a service has named models: use connect, or load and prepare the file")

    def host_array(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """Zeros, in the memory from which this device reads inputs fastest."""
        try:
            layout = np.broadcast_to(np.zeros((), dtype), shape)
        except (TypeError, ValueError) as error:
            raise invalid(f"there is no such array: {error}") from None
        check_size(layout.shape, layout.itemsize)
        with only_driver_errors():
            memory = None
            if layout.nbytes and not layout.dtype.hasobject:
                memory = self._host_bytes(layout.nbytes)
            if memory is None:
                return np.zeros(layout.shape, layout.dtype)
        return np.ndarray(layout.shape, layout.dtype, memory)

    def _host_bytes(self, size: int) -> Array | None:
        """Zeroed. None where ordinary memory is as good as any."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Releases every model that was prepared here."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
