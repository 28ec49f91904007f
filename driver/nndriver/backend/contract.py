"""The contract between the driver and a backend."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from nndriver.backend.context import RunLimits
from nndriver.errors import DriverError, invalid
from nndriver.graph.ir import Graph, Node
from nndriver.model.types import Array, Shape

DEVICE_VARIABLE = "NNDRIVER_DEVICE"
"""In the environment: which of several like devices to use, from 0."""

INDEX_OUT_OF_RANGE = "an index is out of range"
DIVISION_BY_ZERO = "an integer is divided by zero"


def illegal_value(node: Node, cause: str) -> DriverError:
    """What a run raises when the data makes a node impossible."""
    return invalid(f"operation {node.origin} ({node.op}): {cause}")


class DeviceType(IntEnum):
    OTHER = 1
    CPU = 2
    GPU = 3
    ACCELERATOR = 4


@dataclass(frozen=True)
class KernelTime:
    name: str
    operations: tuple[int, ...]
    """Positions of the model's operations that the kernel computes."""
    duration_ns: int
    start_ns: int = 0
    """From the start of its workload's first kernel. Kernels may overlap."""
    bytes_moved: int = 0
    """The size of every tensor that it reads or writes, each counted once. 0 is unknown."""
    arithmetic: int = 0
    """Operations on numbers, where a multiply-add is two. 0 is unknown."""


class TuningLevel(IntEnum):
    RAPID = 1
    NORMAL = 2
    EXHAUSTIVE = 3


Progress = Callable[[int, int], None]
"""Told how many steps are done, and how many there are."""


class DeviceTensor(ABC):
    """A tensor that stays on a device between runs. It is freed when nothing refers to it."""

    dtype: np.dtype[Any]
    shape: Shape

    @abstractmethod
    def read(self) -> Array:
        """A new array."""

    @abstractmethod
    def write(self, array: Array) -> None:
        """The array has the tensor's type and shape."""

    def read_part(self, start: int, length: int) -> Array:
        """As `read`, for a range of the first axis. The default reads all of it."""
        return self.read()[start : start + length].copy()

    def write_part(self, start: int, array: Array) -> None:
        """As `write`, from this index of the first axis on. The default writes all of it."""
        whole = self.read()
        whole[start : start + len(array)] = array
        self.write(whole)


BoundRun = Callable[..., list[Any]]
"""Takes input arrays and gives output arrays. `Workload.writes_rows` adds a second argument."""

Rows = tuple[Array, ...]
"""An input of a batch, as the arrays that would be joined along their first axis."""
RowPlaces = tuple[Array | None, ...]
"""For an output of a batch, a contiguous array for each row, or None where nobody wants it."""


class Workload(ABC):
    """A compiled graph. It keeps no request's tensors, and is freed when nothing refers to it."""

    updates_in_place: ClassVar[bool] = False
    """Whether `run_on_device` may be given one tensor as a variable's input and as its target.

    A run that fails with INVALID_ARGUMENT, or is over a limit, must then leave it as it was.
    """
    takes_rows: ClassVar[bool] = False
    """Whether `run_within` may be given `Rows` in place of arrays, which spares joining them."""
    writes_rows: ClassVar[bool] = False
    """Whether a bound run may also be given `RowPlaces`, in a mapping from outputs' positions.

    Where that is quicker, it writes an output there, and gives the places instead of an array.
    """

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Called from many threads, with arrays of the graph's own types and shapes.

        It leaves the inputs untouched, and returns new arrays that the caller may keep and change.
        """

    def run_within(self, inputs: Sequence[Array], limits: RunLimits) -> list[Array]:
        """Like `run`. A workload that can be interrupted calls `limits.check()` as it goes."""
        return self.run(inputs)

    def run_on_device(
        self, inputs: Sequence[Array | DeviceTensor], targets: Sequence[DeviceTensor | None]
    ) -> list[Array | DeviceTensor]:
        """Like `run`, but an output that has a target is written there, and the target returned.

        The tensors may be any backend's. A run that fails may leave anything in its targets.
        """
        results = self.run([x.read() if isinstance(x, DeviceTensor) else x for x in inputs])
        for target, result in zip(targets, results, strict=True):
            if target is not None:
                target.write(result)
        return [target or result for target, result in zip(targets, results, strict=True)]

    def bind(
        self, inputs: Sequence[DeviceTensor | None], targets: Sequence[DeviceTensor | None]
    ) -> BoundRun:
        """`run_on_device` for many runs with the same tensors, as a stream's steps are.

        The result takes the inputs that are None here, and gives the outputs that have no target.
        A workload with many variables overrides this, to do its work for each of them only once.
        """
        given = [at for at, each in enumerate(inputs) if each is None]
        wanted = [at for at, each in enumerate(targets) if each is None]

        def run(arrays: Sequence[Array], places: object = None) -> list[Array]:
            arguments: list[Any] = [*inputs]
            for position, array in zip(given, arrays, strict=True):
                arguments[position] = array
            results: list[Any] = self.run_on_device(arguments, targets)
            return [results[position] for position in wanted]

        return run

    def profile(self, inputs: Sequence[Array]) -> tuple[list[Array], list[KernelTime]]:
        """Like `run`, with the time of each kernel."""
        start = time.perf_counter_ns()
        outputs = self.run(inputs)
        return outputs, [KernelTime("whole graph", (), time.perf_counter_ns() - start)]


class Backend(ABC):
    """Found through the entry-point group `nndriver.backends`, and made with no arguments.

    Where its hardware is missing, the constructor raises a DriverError with DEVICE_UNAVAILABLE
    that says how to get it.
    """

    preference: ClassVar[int] = 50
    """The place in the default `compute` list: lower comes first."""
    exact_integers: ClassVar[bool] = False
    """Whether integer results equal the reference's bit for bit, and not only within a step."""
    runs_tflite: ClassVar[bool] = False
    """Whether it is offered OPAQUE nodes, each as a graph of its own."""
    runs_any_subgraph: ClassVar[bool] = False
    """Whether it honours `Opaque.subgraph`, and so runs a file's other signatures too."""
    uncharged_weight_copies: ClassVar[int] = 2
    """How many copies of a graph's constants the driver counts against the limit during `compile`.

    0 suits a backend that charges its own memory, as one with a `WeightStore` does.
    """

    device: str
    """The hardware, in words."""
    device_type: DeviceType
    automatic: bool = True
    """False keeps the backend out of the default `compute` list."""
    peers: int = 1
    """How many like devices `DEVICE_VARIABLE` can choose among. A service uses them all."""

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why the node cannot run here, in words that a user can act on; or None if it can."""

    @abstractmethod
    def compile(self, graph: Graph) -> Workload:
        """Given only nodes that `refusal` accepts."""

    def tune(self, graph: Graph, level: TuningLevel, progress: Progress) -> str | None:
        """Measures ways to run the graph, and keeps the best for every later `compile`.

        It returns where they are kept, or None if the backend has nothing to tune.
        """
        return None

    def is_lost(self) -> bool:
        """Asked after a failure: whether only a new process can use the device again."""
        return False

    def pinned_bytes(self, size: int) -> Array | None:
        """Host memory that its workloads read faster than any other, if there is such a thing."""
        return None

    def device_tensor(self, dtype: np.dtype[Any], shape: Shape) -> DeviceTensor | None:
        """Room for a tensor in the device's own memory, if it has any."""
        return None
