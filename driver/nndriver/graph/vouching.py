"""Checks a whole .tflite file by the driver's own rules, so that LiteRT may run it in process."""

import math
from collections.abc import Sequence

from nndriver.errors import DriverError, OverLimit
from nndriver.graph.batching.shape_values import evaluate
from nndriver.graph.footprint import peak_bytes
from nndriver.graph.ir import Tensor
from nndriver.graph.lowering import Lowering, tensor_for
from nndriver.graph.validation import Facts, ValidSubgraph
from nndriver.model.subgraph import Operation
from nndriver.model.types import Shape, fits
from nndriver.operators import stablehlo

_MAX_RANK, _MAX_MOVED_RANK = 4, 5  # Above them, some of LiteRT's kernels abort the process.
_ONLY_MOVE = (
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "CONCATENATION", "IDENTITY"),
    *("BROADCAST_TO", "TILE", "GATHER_ND", "DYNAMIC_UPDATE_SLICE"),
)
_TRUST_THE_FILE = {each.name for each in stablehlo.OPERATORS}
"""Their kernels rely on what no rule checks, such as the stated rank of an output."""
_MAX_SHAPE_ELEMENTS = 64
_LEAST_SCALE, _MOST_SCALE, _MOST_SCALE_RATIO = 2**-22, 2**8, 2**13
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV_2D")


def are_ordinary(op: str, tensors: Sequence[Tensor]) -> bool:
    """Whether no tensor is empty and no scale extreme. Otherwise LiteRT's kernels may abort."""
    scales = [x.scale for x in tensors if x.quantization and x.quantization.axis is None]
    if not all(x.size for x in tensors) or not all(_LEAST_SCALE < x < _MOST_SCALE for x in scales):
        return False
    return op in _WEIGHTED or not scales or max(scales) < _MOST_SCALE_RATIO * min(scales)


def vouched_bytes(valid: ValidSubgraph, shapes: tuple[Shape, ...]) -> int | None:
    """The peak size of the computed tensors, or None unless every operation passes the checks."""
    subgraph, facts = valid.subgraph, valid.constants()
    if not all(map(fits, shapes, (subgraph.operands[i].shape for i in subgraph.inputs))):
        return None
    facts.shapes.update(zip(subgraph.inputs, shapes, strict=True))
    try:
        if not all(_follow(valid, position, facts) for position in range(len(valid.bindings))):
            return None
    except OverLimit:
        raise
    except DriverError:
        return None
    quantized = {index for index, each in enumerate(subgraph.operands) if each.type.is_quantized}
    for each in subgraph.operations:
        if each.type in _TRUST_THE_FILE:
            return None
        most = _MAX_MOVED_RANK if each.type in _ONLY_MOVE else _MAX_RANK
        # A scalar's shape is an empty vector, which is no empty tensor to a kernel.
        inputs = each.inputs[:1] if each.type == "RESHAPE" else each.inputs
        shapes_of = {i: x for i in inputs + each.outputs if (x := facts.shapes[i]) is not None}
        if any(len(shape) > most or 0 in shape for shape in shapes_of.values()):
            return None
        scaled = [
            tensor_for(subgraph.operands[i], x) for i, x in shapes_of.items() if i in quantized
        ]
        if scaled and not are_ordinary(each.type, scaled):
            return None

    def size(index: int) -> int:
        return math.prod(facts.shapes[index] or ()) * subgraph.operands[index].type.dtype.itemsize

    def scratch(operation: Operation) -> int:
        """LiteRT runs ATTENTION's decomposition, which holds scores, and keys for each head."""
        if operation.type != "ATTENTION":
            return 0
        queries, _, values = (facts.shapes[index] or () for index in operation.inputs[:3])
        (batch, length, heads, depth), (_, span, _, width) = queries, values
        return 8 * batch * heads * span * (length + depth + width)

    steps = [(each.inputs, each.outputs, scratch(each)) for each in subgraph.operations]
    return peak_bytes(steps, subgraph.outputs, size)


def _follow(valid: ValidSubgraph, position: int, facts: Facts) -> bool:
    """Resolves one operation, and evaluates it if it computes a shape that later ones may take."""
    resolved, binding = valid.resolve(position, facts), valid.bindings[position]
    if binding is None or resolved is None or resolved.shapes is None:
        return False
    outputs = binding.outputs
    if binding.operator.reads_only_shapes:
        facts.learn({outputs[0]: valid.shape_value(position, facts)})
    elif all(index in facts.values for _, index in binding.data) and all(
        math.prod(shape) <= _MAX_SHAPE_ELEMENTS for shape in resolved.shapes
    ):
        lowering = Lowering(valid, facts)
        if values := evaluate(lowering.nodes(position, resolved)):
            tensors = lowering.tensors
            facts.learn({i: values[tensors[i]] for i in outputs if tensors[i] in values})
    return True
