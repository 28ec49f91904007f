"""RMS and layer norms over the last axis, in the forms that converters write."""

import math
from typing import NamedTuple

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.graph.patterns.matching import Dataflow, both_orders, number, scaling
from nndriver.operators.attributes import Clamp, Norm, Reduce


class _Rows(NamedTuple):
    """A tensor, whatever its shape, as rows of one length."""

    source: Tensor
    length: int
    centred: bool = False
    """Whether each row's mean has been taken off."""


class _Scale(NamedTuple):
    """The inverse root mean square of each row, perhaps times a gain for each column."""

    rows: _Rows
    epsilon: float
    gain: Tensor = OMITTED


def scaled_rows(build: NodeBuilder, node: Node, flow: Dataflow) -> Tensor | None:
    """rows * rsqrt(mean(rows ** 2) + epsilon), where the rows may be x - mean(x)."""
    for data, other in both_orders(node)[: 2 if node.op == "MUL" else 1]:
        scale = _scale(flow, other) if node.op == "MUL" else _root(flow, other, "SQRT")
        if scale and _applies_to(data, other, scale, node.output):
            plain = _Rows(flow.source(data), scale.rows.length)
            if scale.rows in (plain, _centred(flow, data)):
                rows = _centred(flow, data) or plain
                return _norm(build, scale._replace(rows=rows), OMITTED, node.output)
    return None


def scaled_and_shifted_rows(build: NodeBuilder, node: Node, flow: Dataflow) -> Tensor | None:
    """x * scale + (bias - mean(x) * scale), which is how PyTorch and Keras write a layer norm."""
    for scaled, shift in both_orders(node):
        difference = flow.made_by(shift, "SUB")
        if difference is None or scaled.shape != node.output.shape:
            continue
        for data, factor in flow.operands(scaled, "MUL"):
            scale = _scale(flow, factor)
            if (
                scale
                and scale.rows == _Rows(flow.source(data), scale.rows.length, centred=True)
                and _applies_to(data, factor, scale, flow.source(scaled))
                and node.output.shape[-1:] == (scale.rows.length,)
                and (bias := _bias(flow, difference, shift, factor, scale, scaled))
            ):
                return _norm(build, scale, bias, node.output)
    return None


def gain_after(build: NodeBuilder, node: Node, flow: Dataflow) -> Tensor | None:
    return _absorbed(build, node, flow, position=1)


def bias_after(build: NodeBuilder, node: Node, flow: Dataflow) -> Tensor | None:
    return _absorbed(build, node, flow, position=2)


def _absorbed(build: NodeBuilder, node: Node, flow: Dataflow, position: int) -> Tensor | None:
    """Moves a constant for each column into the norm before it, as its input at `position`."""
    for data, vector in both_orders(node):
        norm, shape = flow.made_by(data, "RMS_NORM", "LAYER_NORM"), node.output.shape
        if (
            norm
            and set(norm.inputs[position:]) == {OMITTED}
            and flow.is_private(data)
            and data.shape[-1:] == norm.output.shape[-1:]
            and _is_for_each_column(vector, data.shape[-1])
        ):
            inputs = [build.reshape(norm.inputs[0], shape), *norm.inputs[1:]]
            inputs[position] = build.reshape(vector, [-1])
            return build.add(norm.op, inputs, node.output, shape, norm.attributes)
    return None


def _norm(build: NodeBuilder, scale: _Scale, bias: Tensor, result: Tensor) -> Tensor:
    vectors = [
        each if each is OMITTED else build.reshape(each, [-1]) for each in (scale.gain, bias)
    ]
    inputs = [build.reshape(scale.rows.source, result.shape), *vectors]
    op, count = ("LAYER_NORM", 3) if scale.rows.centred else ("RMS_NORM", 2)
    return build.add(op, inputs[:count], result, result.shape, Norm(scale.epsilon))


def _is_for_each_column(vector: Tensor, length: int) -> bool:
    return vector.data is not None and vector.size == length and vector.shape[-1:] == (length,)


def _is_for_each_row(values: Tensor, rows: Tensor) -> bool:
    """Whether broadcasting gives each row its own one of the values, in order."""
    return _squeezed(values) == _squeezed(rows, last=1)


def _squeezed(tensor: Tensor, last: int | None = None) -> tuple[int, ...]:
    """The shape without the leading axes of 1, which broadcasting ignores."""
    shape = tensor.shape if last is None else (*tensor.shape[:-1], last)
    return next((shape[axis:] for axis, extent in enumerate(shape) if extent != 1), ())


def _applies_to(data: Tensor, factor: Tensor, scale: _Scale, result: Tensor) -> bool:
    """Whether the factor lines up with the data's rows, or with its elements if it has a gain."""
    if data.shape[-1:] != (scale.rows.length,) or _squeezed(data) != _squeezed(result):
        return False
    if scale.gain is OMITTED:
        return _is_for_each_row(factor, data)
    return _squeezed(factor) == _squeezed(data)


def _averaged(flow: Dataflow, means: Tensor) -> Tensor | None:
    """The tensor of whose rows these are the means."""
    node, factor = flow.made_by(means, "MEAN"), None
    if (scaled := flow.made_by(means, "MUL", "DIV")) and (found := scaling(scaled)):
        node, factor = flow.made_by(found[0], "REDUCE_SUM"), found[1]
    if node is None:
        return None
    shape = node.inputs[0].shape
    reduced = [axis for axis in node.attributes_as(Reduce).axes if shape[axis] != 1]
    is_mean = reduced == [len(shape) - 1] and (
        factor is None or math.isclose(factor * shape[-1], 1, rel_tol=2e-7)
    )
    return node.inputs[0] if is_mean else None


def _is_mean_of(flow: Dataflow, means: Tensor, rows: _Rows) -> bool:
    averaged = _averaged(flow, means)
    return averaged is not None and (flow.source(averaged), averaged.shape[-1]) == rows[:2]


def _centred(flow: Dataflow, tensor: Tensor, op: str = "SUB") -> _Rows | None:
    """The rows of x, if the tensor is `op` of x and of the mean of each of its rows."""
    node = flow.made_by(tensor, op)
    if node is None:
        return None
    for data, means in both_orders(node)[: 1 if op == "SUB" else 2]:
        if data.shape and data.shape[-1:] == tensor.shape[-1:]:
            rows = _Rows(flow.source(data), data.shape[-1], centred=True)
            if _is_for_each_row(means, data) and _is_mean_of(flow, means, rows):
                return rows
    return None


def _base_of_square(flow: Dataflow, squares: Tensor) -> Tensor | None:
    if (node := flow.made_by(squares, "MUL", "POW")) is None:
        return None
    data, other = node.inputs
    return data if (other is data if node.op == "MUL" else number(other) == 2) else None


def _squared(flow: Dataflow, squares: Tensor) -> _Rows | None:
    if (data := _base_of_square(flow, squares)) is None:
        return _centred(flow, squares, "SQUARED_DIFFERENCE")
    if data.shape[-1:] != squares.shape[-1:]:
        return None
    return _centred(flow, data) or _Rows(flow.source(data), data.shape[-1])


def _mean_square(flow: Dataflow, tensor: Tensor) -> _Rows | None:
    squares = _averaged(flow, tensor)
    return _squared(flow, squares) if squares else None


def _variance(flow: Dataflow, tensor: Tensor) -> _Rows | None:
    """Matches mean(x ** 2) - mean(x) ** 2, which Flax writes, and keeps from falling below 0."""
    if node := flow.made_by(tensor, "MAXIMUM"):
        tensor = next((x for x, floor in both_orders(node) if number(floor) == 0), tensor)
    elif (node := flow.made_by(tensor, "CLAMP")) and node.attributes == Clamp(0, math.inf):
        tensor = node.inputs[0]
    if (difference := flow.made_by(tensor, "SUB")) is None:
        return None
    first, second = difference.inputs
    rows, means = _mean_square(flow, first), _base_of_square(flow, second)
    lines_up = first.size == second.size == difference.output.size
    if rows and not rows.centred and means and lines_up and _is_mean_of(flow, means, rows):
        return rows._replace(centred=True)
    return None


def _root(flow: Dataflow, tensor: Tensor, op: str) -> _Scale | None:
    """Matches `op` of mean(rows ** 2) + epsilon."""
    node = flow.made_by(tensor, op)
    for power, other in flow.operands(node.inputs[0], "ADD") if node else ():
        epsilon, rows = number(other), _mean_square(flow, power) or _variance(flow, power)
        if epsilon is not None and epsilon >= 0 and rows:
            return _Scale(rows, epsilon)
    return None


def _scale(flow: Dataflow, tensor: Tensor) -> _Scale | None:
    for inverse, gain in flow.operands(tensor, "MUL"):
        if (
            (scale := _root(flow, inverse, "RSQRT"))
            and _is_for_each_column(gain, scale.rows.length)
            and _is_for_each_row(inverse, flow.source(tensor))
        ):
            return scale._replace(gain=gain)
    return _root(flow, tensor, "RSQRT")


def _bias(
    flow: Dataflow, difference: Node, shift: Tensor, factor: Tensor, scale: _Scale, rows: Tensor
) -> Tensor | None:
    """Matches bias - mean * factor, whose result, as `shift`, is added to the scaled rows."""
    bias, product = difference.inputs
    for means, other in flow.operands(product, "MUL"):
        if flow.source(other) is not flow.source(factor) or not _is_mean_of(
            flow, means, scale.rows
        ):
            continue
        if scale.gain is OMITTED and number(bias) == 0:
            if shift.size == means.size and _is_for_each_row(shift, rows):
                return OMITTED
        elif (
            all(_squeezed(each) == _squeezed(rows) for each in (other, product, shift))
            and _is_for_each_row(means, rows)
            and (number(bias) == 0 or _is_for_each_column(bias, scale.rows.length))
        ):
            return OMITTED if bias.size == 1 else bias
    return None
