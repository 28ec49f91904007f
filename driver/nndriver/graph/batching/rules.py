"""For each kind of node: whether it keeps rows apart, and where they lie in its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from nndriver.errors import invalid, require
from nndriver.graph.ir import OMITTED, Node
from nndriver.model.types import Shape
from nndriver.operators import elementwise
from nndriver.operators.attributes import (
    Axis,
    Blocks,
    Gather,
    NarrowWeights,
    Pad,
    Reduce,
    RunningSum,
    Slice,
    Softmax,
    Transpose,
)
from nndriver.operators.spectral import COMPLEX_PARTS

MIXES_ROWS = "it would mix the rows of a batch"


@dataclass(frozen=True)
class Rows:
    """Where the rows lie in a tensor: its `axis` counts as [groups, row, the rest]."""

    axis: int
    groups: int

    @classmethod
    def on_axis(cls, shape: Shape, axis: int, outer: int) -> "Rows | None":
        before = prod(shape[:axis])
        if not (before and shape[axis] and outer) or outer % before:
            return None
        return None if shape[axis] % (outer // before) else cls(axis, outer // before)

    def outer(self, shape: Sequence[int]) -> int:
        return prod(shape[: self.axis]) * self.groups


Placed = Sequence[Rows | None]
"""Where the rows lie in each input, or None for an input that all rows share."""
Rule = Callable[[Node, Node, Placed], int]
"""Given the batch-1 node and the batched one, works out the `outer` of the result."""


def outer_of_result(one: Node, many: Node, rows: Placed) -> int:
    if one.op not in _RULES:
        raise invalid("its rows cannot be shown to be independent")
    require(one.op == "SLICE" or one.attributes == many.attributes, MIXES_ROWS)
    return _RULES[one.op](one, many, rows)


def _only(rows: Placed, position: int = 0) -> Rows:
    found = rows[position]
    if found is None or sum(each is not None for each in rows) > 1:
        raise invalid(MIXES_ROWS)
    return found


def _common(rows: Placed) -> Rows:
    require(len(set(rows)) == 1, MIXES_ROWS)
    return _only(rows[:1])


def _broadcast(shapes: Sequence[Shape], rows: Placed, result: Shape) -> int:
    aligned = [(1,) * (len(result) - len(shape)) + shape for shape in shapes]
    moved = [
        replace(each, axis=each.axis + len(result) - len(shape))
        for each, shape in zip(rows, shapes, strict=True)
        if each
    ]
    common = _common(moved)
    for shape, each in zip(aligned, rows, strict=True):
        require(shape[common.axis] == (result[common.axis] if each else 1), MIXES_ROWS)
    return common.outer(result)


def _elementwise(one: Node, many: Node, rows: Placed) -> int:
    return _broadcast([each.shape for each in one.inputs], rows, one.output.shape)


def _matmul(one: Node, many: Node, rows: Placed) -> int:
    """The rule for MATMUL, both of whose inputs have the summed axis last."""
    first, second = (each.shape for each in one.inputs[:2])
    require(not any(rows[2:]), MIXES_ROWS)
    for each, free in zip(rows, (first[:-1], second[:-2]), strict=False):
        require(each is None or each.axis < len(free), MIXES_ROWS)
    return _broadcast([(*first[:-1], 1), (*second[:-2], 1, 1)], rows[:2], one.output.shape)


def _first_axis(one: Node, many: Node, rows: Placed) -> int:
    found = _only(rows)
    require(found.axis == 0, MIXES_ROWS)
    return found.groups


def _batch_to_space(one: Node, many: Node, rows: Placed) -> int:
    groups, blocks = _first_axis(one, many, rows), prod(one.attributes_as(Blocks).size)
    require(groups % blocks == 0, MIXES_ROWS)
    return groups // blocks


def _fully_connected(one: Node, many: Node, rows: Placed) -> int:
    data, weights, bias = one.inputs[:3]
    if rows[1]:  # A constant times a row's matrix, whose first axis becomes the result's last.
        found = _only(rows, 1)
        require(found.axis == 0 and weights.is_float and not bias.size, MIXES_ROWS)
        return data.size // weights.shape[1] * found.groups
    outer = _only(rows).outer(data.shape)
    require(data.size // outer % weights.shape[1] == 0, MIXES_ROWS)
    return outer


def _weight_only(one: Node, many: Node, rows: Placed) -> int:
    data = one.inputs[0]
    outer = _only(rows).outer(data.shape)
    if one.op == "WEIGHT_ONLY_FULLY_CONNECTED":
        require(data.size // outer % one.attributes_as(NarrowWeights).depth == 0, MIXES_ROWS)
    return outer


def _norm(one: Node, many: Node, rows: Placed) -> int:
    require(_only(rows).axis < len(one.output.shape) - 1, MIXES_ROWS)
    return _only(rows).outer(one.output.shape)


def _attention(one: Node, many: Node, rows: Placed) -> int:
    """Rows lie along the first axis of the queries, keys and values. They may share a mask."""
    found, mask = _common(rows[:3]), one.inputs[3]
    is_shared = rows[3] is None and (mask is OMITTED or mask.shape[0] == 1)
    is_alike = rows[3] == found and mask.shape[0] == one.output.shape[0]
    require(found.axis == 0 and (is_shared or is_alike), MIXES_ROWS)
    return found.groups


def _reduce(one: Node, many: Node, rows: Placed) -> int:
    found, axes = _only(rows), one.attributes_as(Reduce).axes
    require(found.axis not in axes, MIXES_ROWS)
    return found.outer([1 if a in axes else n for a, n in enumerate(one.inputs[0].shape)])


def _softmax(one: Node, many: Node, rows: Placed) -> int:
    require(_only(rows).axis != one.attributes_as(Softmax).axis, MIXES_ROWS)
    return _only(rows).outer(one.output.shape)


def _running_sum(one: Node, many: Node, rows: Placed) -> int:
    require(_only(rows).axis != one.attributes_as(RunningSum).axis, MIXES_ROWS)
    return _only(rows).outer(one.output.shape)


def _one_hot(one: Node, many: Node, rows: Placed) -> int:
    found = _only(rows)
    axis = found.axis + (found.axis >= one.attributes_as(Axis).axis)
    return replace(found, axis=axis).outer(one.output.shape)


def _transform(one: Node, many: Node, rows: Placed) -> int:
    require(_only(rows).axis < len(one.output.shape) - 2, MIXES_ROWS)
    return _only(rows).outer(one.output.shape)


def _concatenation(one: Node, many: Node, rows: Placed) -> int:
    require(_common(rows).axis != one.attributes_as(Axis).axis, MIXES_ROWS)
    return _common(rows).outer(one.output.shape)


def _transpose(one: Node, many: Node, rows: Placed) -> int:
    axis = one.attributes_as(Transpose).permutation.index(_only(rows).axis)
    return replace(_only(rows), axis=axis).outer(one.output.shape)


def _leaves_axis(one: Node, many: Node, rows: Placed) -> int:
    found = _only(rows)
    for node in (one, many):
        require(node.inputs[0].shape[found.axis] == node.output.shape[found.axis], MIXES_ROWS)
    return found.outer(one.output.shape)


def _pad(one: Node, many: Node, rows: Placed) -> int:
    require(one.attributes_as(Pad).before[_only(rows).axis] == 0, MIXES_ROWS)
    return _leaves_axis(one, many, rows)


def _tile(one: Node, many: Node, rows: Placed) -> int:
    if any(rows):
        return _leaves_axis(one, many, rows)
    small, large = one.output.shape, many.output.shape  # Each row gets the same whole tiles.
    axis = next(axis for axis, extent in enumerate(small) if extent != large[axis])
    return prod(small[:axis])


def _slice(one: Node, many: Node, rows: Placed) -> int:
    found, elsewhere = _only(rows), []
    for node in (one, many):
        taken = node.attributes_as(Slice)
        ranges = list(zip(taken.start, taken.step, taken.count, strict=True))
        require(ranges.pop(found.axis) == (0, 1, node.inputs[0].shape[found.axis]), MIXES_ROWS)
        elsewhere.append(ranges)
    require(elsewhere[0] == elsewhere[1], MIXES_ROWS)
    return found.outer(one.attributes_as(Slice).count)


def _gather(one: Node, many: Node, rows: Placed) -> int:
    options, data = one.attributes_as(Gather), one.inputs[0]
    if any(each and each.axis < options.batch_axes for each in rows):
        return _common(rows).outer(one.output.shape)
    if rows[1]:
        axis = options.axis + _only(rows, 1).axis - options.batch_axes
    else:
        axis = _only(rows).axis
        require(axis != options.axis, MIXES_ROWS)
        axis += len(one.output.shape) - len(data.shape) if axis > options.axis else 0
    return replace(_only(rows, 1 if rows[1] else 0), axis=axis).outer(one.output.shape)


def _gather_nd(one: Node, many: Node, rows: Placed) -> int:
    """Each row looks up its own indexes, in data that all rows share."""
    found = _only(rows, 1)
    require(found.axis < len(one.inputs[1].shape) - 1, MIXES_ROWS)
    return found.outer(one.output.shape)


def _box_selection(one: Node, many: Node, rows: Placed) -> int:
    """Each image has its own boxes and scores, and all share the anchors."""
    return _first_axis(one, many, [_common(rows[:2]), rows[2]])


_BY_FIRST_AXIS = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"),
    *("RESIZE_BILINEAR", "SPACE_TO_DEPTH", "TOP_INDEXES"),
)
REDUCTIONS = (
    *("MEAN", "REDUCE_SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"),
    *("ARGMAX", "ARGMIN"),
)
_RULES: dict[str, Rule] = {
    **{operator.node_name: _elementwise for operator in elementwise.OPERATORS},
    **dict.fromkeys((*COMPLEX_PARTS, "ZEROS_LIKE"), _elementwise),
    **dict.fromkeys(_BY_FIRST_AXIS, _first_axis),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("WEIGHT_ONLY_FULLY_CONNECTED", "WEIGHT_ONLY_GATHER"), _weight_only),
    **dict.fromkeys(("RMS_NORM", "LAYER_NORM"), _norm),
    "ATTENTION": _attention,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "CONCATENATION": _concatenation,
    "CUMSUM": _running_sum,
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "MATMUL": _matmul,
    "ONE_HOT": _one_hot,
    "PAD": _pad,
    "RFFT2D": _transform,
    "SLICE": _slice,
    "SOFTMAX": _softmax,
    "TFLITE_DETECTION_POSTPROCESS": _box_selection,
    "TILE": _tile,
    "TRANSPOSE": _transpose,
}
