"""Assembles one kernel: its arguments, a function for each fused node, and a template's body."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nndriver.backend.contract import illegal_value
from nndriver.backend.weights import Verbatim
from nndriver.errors import DriverError
from nndriver.graph.ir import Node, Tensor
from nndriver.model.types import Array
from nndriver_opencl.kernels import syntax
from nndriver_opencl.kernels.packing import Reordering, Weight
from nndriver_opencl.kernels.rendering import render
from nndriver_opencl.kernels.syntax import from_raw, raw_type, storage_type, to_raw, value_type
from nndriver_opencl.kernels.tiling.cost import default_tiling
from nndriver_opencl.kernels.tiling.layouts import Layout, Product, Tiling
from nndriver_opencl.targets.hardware import Hardware

FAULT = Tensor(np.dtype(np.int32), (2,))
"""0, or one more than the position of an operation that met an illegal value; then whether a
persistent kernel stalled.
"""

TilingChooser = Callable[[Product, Hardware], Tiling]


@dataclass(frozen=True)
class VariableBuffer:
    """Where a run reads, or writes, the variable of that number in its graph."""

    number: int
    is_new: bool


Binding = Weight | VariableBuffer
"""A tensor outside the arena, whose buffer is a kernel argument: known at load time or run time."""


@dataclass(frozen=True)
class Target:
    """What decides a kernel, apart from its nodes."""

    hardware: Hardware
    choose_tiling: TilingChooser = default_tiling
    half: bool = False
    """Products may round their float32 operands to float16."""
    halves: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """The float16 tensor that each of these float32 ones is stored as."""
    weights: Mapping[Tensor, int] = field(default_factory=dict)
    """The constants that belong in the weight store, each with its number."""
    variables: Mapping[Tensor, VariableBuffer] = field(default_factory=dict)
    """The tensors that lie in a variable's own buffer."""
    patched: frozenset[Tensor] = frozenset()
    """New values of variables whose buffers hold the old ones, so that only a slice is written."""
    siblings: int = 1
    """As in `Product`."""

    def as_stored(self, tensor: Tensor) -> Tensor:
        return self.halves.get(tensor, tensor)

    def binding_of(self, tensor: Tensor) -> Binding | None:
        if tensor in self.weights:
            return Weight(self.weights[tensor], Verbatim(tensor.nbytes))
        return self.variables.get(tensor)

    def packed(self, weights: Tensor, packing: Reordering) -> tuple[Tensor, Binding | None]:
        """A small constant is packed now, and a large one only if the store lacks it."""
        packed = Tensor(packing.dtype, (packing.nbytes // packing.dtype.itemsize,))
        if weights in self.weights:
            return packed, Weight(self.weights[weights], packing)
        assert weights.data is not None
        content = b"".join(piece.tobytes() for piece in packing.pack(weights.data))
        return replace(packed, data=np.frombuffer(content, packing.dtype)), None


@dataclass(frozen=True)
class Group:
    """The nodes of one kernel."""

    nodes: tuple[Node, ...]
    output: Tensor
    anchor: Node | None
    epilogue: frozenset[Tensor]
    """The tensors that follow from the anchor's result, element by element."""


def operations_of(group: Group) -> tuple[int, ...]:
    return tuple(sorted({node.origin for node in group.nodes}))


@dataclass(frozen=True)
class Parameter:
    """A pointer that a kernel takes."""

    type: str
    buffer: str
    """Where the tensor lies: "arena", the plan's own "constants", a "weight" or a "variable"."""

    @property
    def is_bound(self) -> bool:
        return self.buffer in ("weight", "variable")

    @property
    def is_constant(self) -> bool:
        return self.buffer in ("weight", "constants")


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function of a group, a thread and pointers to its arguments, for a frame to call."""

    name: str
    stage: str = field(repr=False)
    arguments: tuple[Tensor, ...]
    parameters: tuple[Parameter, ...]
    bindings: Mapping[Tensor, Binding]
    """Those of its arguments that are weights or variables."""
    packed: Mapping[Tensor, tuple[Tensor, Reordering]]
    """Those that are a constant in another layout."""
    group: Group
    target: Target
    local_arrays: Mapping[str, tuple[str, int]]
    """The element type and length of each array in local memory."""
    groups: int
    group_size: int
    operations: tuple[int, ...]
    faults: dict[int, DriverError]
    """What each value that the kernel may leave in FAULT means."""
    layout: Layout | None = None
    """Of its matrix product."""

    @property
    def output(self) -> Tensor:
        return self.target.as_stored(self.group.output)


Emitter = Callable[["KernelWriter", Node, int], str | None]
"""The body of a function that returns `width` elements of the node's output from the flat index
`i`, a multiple of `width`. None declines a width above 1, which is then made of narrower reads.
"""


class KernelWriter:
    """Collects a kernel's arguments and functions, as its operators ask to read and store."""

    def __init__(self, group: Group, target: Target, emitters: Mapping[str, Emitter]) -> None:
        self.group = group
        self.target = target
        self.hardware = target.hardware
        self.is_latency_bound = False
        """Functions should then load more than they need, rather than load behind a branch."""
        self._emitters = emitters
        self._producers = {node.output: node for node in group.nodes}
        self._arguments: dict[Tensor, str] = {}
        self._faults: dict[int, DriverError] = {}
        self._functions: list[str] = []
        self._readers: dict[tuple[Tensor, int], str] = {}
        self._constants: dict[tuple[Node, str], Tensor] = {}
        self._packed: dict[tuple[Tensor, Reordering], Tensor] = {}
        self._bindings: dict[Tensor, Binding] = {}

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """Those that it has so far, as they are stored."""
        return tuple(self._arguments)

    def constant(self, node: Node, purpose: str, make: Callable[[], Array]) -> Tensor:
        """Data worked out at prepare time, such as a table. The plan holds it."""
        if (node, purpose) not in self._constants:
            array = make()
            self._constants[node, purpose] = Tensor(array.dtype, array.shape, data=array)
        return self._constants[node, purpose]

    def packed(self, weights: Tensor, packing: Reordering) -> Tensor:
        """The constant in that layout."""
        if (weights, packing) not in self._packed:
            packed, binding = self.target.packed(weights, packing)
            self._packed[weights, packing] = packed
            if binding is not None:
                self._bindings[packed] = binding
        return self._packed[weights, packing]

    def stored(self, tensor: Tensor) -> Tensor | None:
        """The tensor as it lies in memory, or None if it is empty or this kernel computes it."""
        if tensor.size == 0 or tensor in self._producers:
            return None
        return self.target.as_stored(tensor)

    def pointer(self, tensor: Tensor) -> str:
        tensor = self.target.as_stored(tensor)
        if (binding := self.target.binding_of(tensor)) is not None:
            self._bindings[tensor] = binding
        return self._arguments.setdefault(tensor, f"t{len(self._arguments)}")

    def fault(self, node: Node, cause: str) -> str:
        """An expression that fails the run. The kernel goes on, and must stay within bounds."""
        self._faults[node.origin + 1] = illegal_value(node, cause)
        return f"(*{self.pointer(FAULT)} = {node.origin + 1})"

    def function(
        self, stem: str, returns: str, parameters: str, body: str, *, large: bool = False
    ) -> str:
        """Defines a function that can reach every tensor. Call it as name(TENSORS, ...)."""
        name = f"OWN({stem.lower()}_{len(self._functions)})"
        qualifier = "LARGE_FUNCTION" if large else "FUNCTION"
        lines = "".join(f"    {line}\n" for line in body.strip().splitlines())
        self._functions.append(
            f"{qualifier} {returns} {name}(POINTERS, {parameters})\n{{\n{lines}}}\n"
        )
        return name

    def read(self, tensor: Tensor, width: int, index: str) -> str:
        """An expression for `width` elements from a flat index that is a multiple of `width`."""
        if tensor.size == 0:
            return f"({value_type(tensor, width)})0"
        node = self._producers.get(tensor)
        if node is None:
            return self._load(tensor, width, index)
        if node is self.group.anchor:
            return "result"
        if (tensor, width) not in self._readers:
            self._readers[tensor, width] = self._define_reader(node, width)
        anchored = ", result" if tensor in self.group.epilogue else ""
        return f"{self._readers[tensor, width]}(TENSORS, {index}{anchored})"

    def read_after(self, node: Node, tensor: Tensor, width: int, index: str) -> str:
        """Like `read`, for a tensor that follows element by element from the node's `result`."""
        chain = {node.output}
        for each in self.group.nodes:  # An epilogue's nodes are in order, after their anchor.
            if tensor not in chain and not chain.isdisjoint(each.inputs):
                chain.add(each.output)
        inner = copy.copy(self)  # It adds to the same arguments and functions.
        inner.group = replace(self.group, anchor=node, epilogue=frozenset(chain - {node.output}))
        inner._readers = {}
        return inner.read(tensor, width, index)

    def read_strided(
        self,
        tensor: Tensor,
        width: int,
        shape: Sequence[int],
        strides: Sequence[int],
        start: int = 0,
        start_from: Tensor | None = None,
    ) -> str:
        """Elements from `i` on, of a view of the tensor with that shape and those strides.

        `start_from` is a constant that holds `start`, which then stays out of the source.
        """
        extents, steps = syntax.merged_axes(shape, strides)

        def source(index: str) -> str:
            position = syntax.coordinates(index, extents)
            if start_from is None:
                return syntax.weighted_sum(position, steps, start)
            return syntax.weighted_sum([*position, self.read(start_from, 1, "0")], [*steps, 1])

        if extents[-1] % width == 0:
            if steps[-1] == 1 and all(each % width == 0 for each in (start, *steps[:-1])):
                return self.read(tensor, width, source("i"))
            if steps[-1] == 0:
                return f"({value_type(tensor, width)})({self.read(tensor, 1, source('i'))})"
        lanes = [self.read(tensor, 1, source(f"i + {each}")) for each in range(width)]
        return syntax.vector(value_type(tensor), lanes)

    def store(self, width: int, index: str, value: str | None = None) -> str:
        """The statement that stores the output. Unless given, it follows from `result`."""
        output = self.group.output
        pointer, value = self.pointer(output), value or self.read(output, width, index)
        stored = self.target.as_stored(output)
        place = f"*(__global {raw_type(stored, width)}*)({pointer} + ({index}))"
        return f"{place} = {to_raw(stored, width, value)};"

    def unroll(self, count: int) -> str:
        """Unrolling keeps a GPU's loads in flight. On a CPU it only slows the build."""
        return f"#pragma unroll {count if self.hardware.is_gpu else 1}"

    def render(self, template: str, **values: object) -> str:
        return render(template, writer=self, **values)

    def finish_items(
        self, template: str, items: int, spreads: bool = True, /, **values: object
    ) -> Kernel:
        """For a template in which each thread works alone, on the item of that number."""
        size = share = self.hardware.group_size
        if self.hardware.persistent and spreads:  # Few items, thinly, so that no unit is idle.
            simd = self.hardware.simd_width
            share = min(size, simd * syntax.ceil_div(items, simd * self.hardware.resident_groups))
        body = self.render(template, **values)
        groups = syntax.ceil_div(items, share)
        return self.finish("items", groups, size, items=items, share=share, work=body)

    def finish(
        self,
        template: str,
        groups: int,
        group_size: int,
        local_arrays: Mapping[str, tuple[str, int]] | None = None,
        **values: object,
    ) -> Kernel:
        """A template may say WAIT_FOR_INPUTS, to do some work before it touches the arena."""
        body = self.render(template, group_size=group_size, **values)
        nodes = sorted(self.group.nodes, key=lambda node: node.origin)
        output = self.target.as_stored(self.group.output)
        parameters = tuple(
            Parameter(
                f"{'' if tensor in (output, FAULT) else 'const '}__global {storage_type(tensor)}*",
                self._buffer_of(tensor),
            )
            for tensor in self._arguments
        )
        stage = self.render(
            "stage",
            parameters=parameters,
            functions=self._functions,
            body=body,
            may_alias=output in self.target.variables,
            local_arrays=local_arrays or {},
        )
        return Kernel(
            "_".join(dict.fromkeys(node.op.lower() for node in nodes))[:80] + "_kernel",
            stage,
            self.arguments,
            parameters,
            {each: self._bindings[each] for each in self._arguments if each in self._bindings},
            {packed: source for source, packed in self._packed.items()},
            self.group,
            self.target,
            local_arrays or {},
            groups,
            group_size,
            operations_of(self.group),
            self._faults,
        )

    def _buffer_of(self, tensor: Tensor) -> str:
        if tensor in self._bindings:
            return "weight" if isinstance(self._bindings[tensor], Weight) else "variable"
        return "arena" if tensor.data is None else "constants"

    def _load(self, tensor: Tensor, width: int, index: str) -> str:
        stored = self.target.as_stored(tensor)
        # A cast, because vloadn promises only scalar alignment and so compiles to scalar loads.
        raw = f"(*(const __global {raw_type(stored, width)}*)({self.pointer(tensor)} + ({index})))"
        return from_raw(stored, width, raw)

    def _define_reader(self, node: Node, width: int) -> str:
        output, kind = node.output, value_type(node.output, width)
        body = self._emitters[node.op](self, node, width)
        if body is None:
            halves = (self.read(output, width // 2, index) for index in ("i", f"i + {width // 2}"))
            body = f"return ({kind})({', '.join(halves)});"
        parameters = "uint i"
        if self.group.anchor is not None and output in self.group.epilogue:
            parameters += f", {value_type(self.group.anchor.output, width)} result"
        return self.function(node.op, kind, parameters, body)
