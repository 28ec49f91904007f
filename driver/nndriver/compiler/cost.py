"""Estimates a run on a GPU from the model alone. Times are in microseconds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from nndriver.backend.contract import Backend
from nndriver.backend.residency import stays_on_device
from nndriver.compiler.partition import partition
from nndriver.compiler.support import first_refusal
from nndriver.graph.ir import Node
from nndriver.graph.lowering import Lowering
from nndriver.graph.validation import ValidSubgraph
from nndriver.operators.attributes import NarrowWeights, Norm, Reduce, Softmax

# A GPU: each part of a model that it runs, each kernel, and what crosses the bus.
GPU_PART_US = 40.0
GPU_KERNEL_US = 3.2
GPU_US_PER_KB = 0.11
NODES_PER_KERNEL = 8  # Where there are no heavy nodes to fuse around.
GPU_MARGIN = 1.25  # The figures above are rough, and the CPU's time is measured.

# Rates that a CPU does not reach on models small enough for the choice to matter.
CPU_ARITHMETIC_PER_US = 1e6
CPU_BYTES_PER_US = 5e4
CPU_WEIGHT_BYTES_PER_US = 1e5  # They are only read, and may stay in the caches.
CPU_MOST_SLOWDOWN = 20  # From those rates to a slow CPU's.

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_DENSE = ("FULLY_CONNECTED", "WEIGHT_ONLY_FULLY_CONNECTED")
_PRODUCTS = (*_DENSE, "MATMUL", "ATTENTION")
_FREE_ON_CPU = ("RESHAPE", "CLAMP")


@dataclass(frozen=True)
class Estimate:
    gpu_us: float
    """Of the operations that the GPU takes."""
    cpu_floor_us: float
    """The least that a CPU needs for those."""
    other_floor_us: float
    """The least that a CPU needs for the rest."""
    not_worth_crossing: Mapping[int, str]
    """Operations beside the CPU's that the GPU could take, and why it should not. They count
    among the rest."""

    @property
    def gpu_share(self) -> float:
        return self.cpu_floor_us and self.cpu_floor_us / (self.cpu_floor_us + self.other_floor_us)


def estimate(valid: ValidSubgraph, gpu: Backend, cpu: Backend | None = None) -> Estimate:
    """For the likely shapes. Each branch and each loop body counts once.

    In a model that is split anyway, `cpu` gets the parts that it finishes before they could cross.
    """
    facts, resolutions = valid.likely()
    lowering = Lowering(valid, facts)
    nodes = [
        lowering.nodes(position, resolved) if binding and position not in valid.callees else []
        for position, (binding, resolved) in enumerate(
            zip(valid.bindings, resolutions, strict=True)
        )
    ]
    places = ["gpu" if _takes(gpu, each) else "cpu" for each in nodes]
    valid.accepted_by(gpu).update(
        position
        for position, binding in enumerate(valid.bindings)
        # A support query asks about one that runs alone at other shapes.
        if places[position] == "gpu" and binding and not binding.operator.runs_alone
    )
    inner = [estimate(callee, gpu) for pair in valid.callees.values() for callee in pair]
    gpu_us = sum(each.gpu_us for each in inner)
    floors = {
        "gpu": sum(each.cpu_floor_us for each in inner),
        "cpu": sum(each.other_floor_us for each in inner),
    }
    is_split = any(each and place == "cpu" for each, place in zip(nodes, places, strict=True))
    reasons: dict[int, str] = {}
    variables = {index for pair in valid.variables for index in pair}
    resident = {
        index
        for index, tensor in lowering.tensors.items()
        if index in variables and stays_on_device(tensor.dtype, tensor.shape)
    }
    for part in partition(valid, places, range(len(places)), valid.constants().shapes):
        members = [node for position in part.operations for node in nodes[position]]
        place, floor_us = part.backend, sum(map(_cpu_floor_us, members))
        if place == "gpu":
            crossing = (lowering.tensors.get(i) for i in {*part.data, *part.outputs} - resident)
            kilobytes = sum(abs(tensor.nbytes) for tensor in crossing if tensor) / 1e3
            part_us = GPU_PART_US + GPU_KERNEL_US * _kernels(members) + GPU_US_PER_KB * kilobytes
            is_light = floor_us * CPU_MOST_SLOWDOWN < part_us and not any(x.late for x in members)
            if cpu and is_split and is_light and _takes(cpu, members):
                place = "cpu"
                why = f"it is too little work to cross to it and back, in about {part_us:.0f} µs"
                reasons |= dict.fromkeys(part.operations, why)
            else:
                gpu_us += part_us
        floors[place] += floor_us
    return Estimate(gpu_us, floors["gpu"], floors["cpu"], reasons)


def _takes(backend: Backend, nodes: list[Node]) -> bool:
    return bool(nodes) and nodes[0].op != "OPAQUE" and not first_refusal(backend, nodes)


def _kernels(nodes: list[Node]) -> float:
    counts = Counter(node.op for node in nodes)
    convolutions = max(counts["CONV_2D"], counts["DEPTHWISE_CONV_2D"])  # A pair fuses.
    sums = sum(isinstance(node.attributes, Reduce | Softmax | Norm) for node in nodes)
    heavy = convolutions + sum(counts[op] for op in _PRODUCTS) + sums + sum(map(_rounds, nodes))
    return max(heavy, (len(nodes) - counts["RESHAPE"]) / NODES_PER_KERNEL, 1)


def _rounds(node: Node) -> int:
    """Steps that wait for one another inside one kernel. Each is taken to cost as a kernel does."""
    if node.late:
        return 0
    if node.op == "QUANTIZED_SEQUENCE_LSTM":
        return node.outputs[0].size // max(node.outputs[1].size, 1)
    return node.outputs[0].size if node.op == "NON_MAX_SUPPRESSION" else 0


def _cpu_floor_us(node: Node) -> float:
    if node.op in _FREE_ON_CPU:
        return 0.0
    tensors = node.inputs if node.late or node.op == "OPAQUE" else node.outputs
    arithmetic = 0 if node.late or not node.outputs[0].size else 2 * _multiplications(node)
    moved = sum(abs(tensor.nbytes) for tensor in tensors)
    weights = node.inputs[1].nbytes if node.op in _DENSE and not node.late else 0
    return (
        arithmetic / CPU_ARITHMETIC_PER_US
        + moved / CPU_BYTES_PER_US
        + weights / CPU_WEIGHT_BYTES_PER_US
    )


def _multiplications(node: Node) -> int:
    if node.op in _WEIGHTED:
        return node.output.size * (node.inputs[1].size // node.output.shape[-1])
    if node.op == "WEIGHT_ONLY_FULLY_CONNECTED":
        return node.output.size * node.attributes_as(NarrowWeights).depth
    if node.op == "MATMUL":
        return node.output.size * node.inputs[0].shape[-1]
    if node.op == "ATTENTION":
        return (node.inputs[0].size + node.output.size) * node.inputs[1].shape[1]
    return 0
