"""Runs a graph node by node."""

import time
from collections.abc import Sequence

import numpy as np

from nndriver import budget
from nndriver.backend.contract import Backend, DeviceType, KernelTime, Workload
from nndriver.graph.footprint import total_bytes, working_bytes
from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.model.types import UNKNOWN, Array
from nndriver_reference import (
    convolution,
    detection,
    elementwise,
    fixed_point,
    integer_lstm,
    movement,
    randomized,
    reduction,
    regions,
    resize,
    scattering,
    spectral,
    transformer,
)
from nndriver_reference.forking import delaying_forks

_FAMILIES = (
    *(convolution, detection, elementwise, fixed_point, integer_lstm, movement),
    *(randomized, reduction, regions, resize, scattering, spectral, transformer),
)
_BODIES = {op: body for family in _FAMILIES for op, body in family.BODIES.items()}

_COUNTED_BYTES = 2**22  # Smaller runs are not charged, as few go on at once.
_ONLY_MOVE = ("RESHAPE", "TRANSPOSE", "SLICE", "PAD", "TILE")


def _scratch_bytes(node: Node) -> int:
    """A node's temporary memory: 64-bit copies of its inputs, and a few of its result."""
    if node.op in _ONLY_MOVE:
        return total_bytes(node.outputs)
    if node.op in ("GATHER", "GATHER_ND"):
        return total_bytes(node.outputs) + 16 * node.inputs[1].size
    if node.op == "WEIGHT_ONLY_GATHER":
        return 3 * total_bytes(node.outputs) + 16 * node.inputs[0].size
    if node.op == "WEIGHT_ONLY_FULLY_CONNECTED":
        widened = min(4 * node.inputs[1].size, transformer.WIDENED_AT_ONCE) + node.inputs[0].size
        return 24 * (widened + node.output.size)
    if node.op == "ATTENTION":  # One head's scores at a time.
        scores = node.inputs[0].shape[1] * node.inputs[1].shape[1]
        return 32 * scores + 2 * total_bytes(node.inputs[:3] + node.outputs)
    if node.op == "WHERE":  # Its result is charged once its size is known.
        return node.inputs[0].size
    if node.op == "SEGMENT_SUM":
        return 4 * total_bytes(node.inputs)
    copies = 2 if node.outputs[0].is_float else 6
    read, written = (sum(abs(t.size) for t in side) for side in (node.inputs, node.outputs))
    return 8 * (read + copies * written)


class ReferenceWorkload(Workload):
    """Evaluates a graph's nodes in order, and frees each tensor after its last reader."""

    def __init__(self, graph: Graph) -> None:
        self._graph, outputs = graph, set(graph.outputs)
        self._working_bytes = working_bytes(graph, _scratch_bytes)
        self._account = budget.current_account()
        budget.check_room(self._working_bytes, "the tensors of a run")
        last_reader = {tensor: node for node in graph.nodes for tensor in node.inputs}
        self._dead_after: dict[Node, list[Tensor]] = {node: [] for node in graph.nodes}
        for tensor, node in last_reader.items():
            if tensor.data is None and tensor not in outputs:
                self._dead_after[node].append(tensor)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.profile(inputs)[0]

    def profile(self, inputs: Sequence[Array]) -> tuple[list[Array], list[KernelTime]]:
        if self._working_bytes < _COUNTED_BYTES:
            return self._compute(inputs)
        with budget.charging(self._account):
            charge = budget.Charge(self._working_bytes, "the tensors of a run")
        with charge:
            return self._compute(inputs)

    def _compute(self, inputs: Sequence[Array]) -> tuple[list[Array], list[KernelTime]]:
        values = dict(zip(self._graph.inputs, inputs, strict=True))
        times = []
        with np.errstate(all="ignore"):  # Infinities and NaNs are results like any other.
            for node in self._graph.nodes:
                start = time.perf_counter_ns()
                arguments = [
                    values[each] if each.data is None else each.data for each in node.inputs
                ]
                with delaying_forks():
                    result = _BODIES[node.op](node, *arguments)
                results = result if isinstance(result, list) else [result]
                for tensor, array in zip(node.outputs, results, strict=True):
                    assert array.dtype == tensor.dtype, node.op
                    assert tensor.shape in (array.shape, (UNKNOWN,)), node.op
                    values[tensor] = np.asarray(array)
                for tensor in self._dead_after[node]:
                    del values[tensor]
                times.append(KernelTime(node.op, (node.origin,), time.perf_counter_ns() - start))
        return [np.array(values[tensor], order="C") for tensor in self._graph.outputs], times


class ReferenceBackend(Backend):
    """Runs any graph with NumPy. Other backends are tested against its results."""

    preference = 90
    exact_integers = True
    uncharged_weight_copies = 0
    device = f"NumPy {np.__version__}"
    device_type = DeviceType.CPU

    def refusal(self, node: Node) -> str | None:
        return None if node.op in _BODIES else f"there is no NumPy body for {node.op}"

    def compile(self, graph: Graph) -> Workload:
        return ReferenceWorkload(graph)
