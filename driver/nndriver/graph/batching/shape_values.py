"""Works out the small integer tensors that a model computes from shapes, with no backend."""

from collections.abc import Callable, Sequence

import numpy as np

from nndriver.graph.builder import slices_of
from nndriver.graph.ir import Node, Tensor
from nndriver.model.types import Array
from nndriver.operators.attributes import Axis, Reduce, Slice

_MAX_ELEMENTS = 64
_FUNCTIONS: dict[str, Callable[[Node, list[Array]], Array]] = {
    "RESHAPE": lambda node, x: x[0],
    "SLICE": lambda node, x: x[0][slices_of(node.attributes_as(Slice))],
    "CONCATENATION": lambda node, x: np.concatenate(x, node.attributes_as(Axis).axis),
    "GATHER": lambda node, x: x[0][x[1]],
    "REDUCE_PROD": lambda node, x: np.prod(x[0], node.attributes_as(Reduce).axes),
    "ADD": lambda node, x: x[0] + x[1],
    "SUB": lambda node, x: x[0] - x[1],
    "MUL": lambda node, x: x[0] * x[1],
}


def evaluate(nodes: Sequence[Node]) -> dict[Tensor, Array]:
    """The values of those tensors that follow from plain integer constants alone."""
    values: dict[Tensor, Array] = {}
    for node in nodes:
        arrays = [values.get(tensor, tensor.data) for tensor in node.inputs]
        known = [each for each in arrays if each is not None]
        is_plain = all(map(_is_like_a_shape, node.inputs + node.outputs))
        if node.op not in _FUNCTIONS or len(known) < len(arrays) or not is_plain:
            continue
        if node.op == "GATHER" and not np.all((known[1] >= 0) & (known[1] < known[0].size)):
            continue
        result = _FUNCTIONS[node.op](node, known)
        values[node.output] = np.reshape(result, node.output.shape).astype(node.output.dtype)
    return values


def _is_like_a_shape(tensor: Tensor) -> bool:
    is_integer = tensor.dtype.name in ("int32", "int64") and tensor.quantization is None
    return is_integer and len(tensor.shape) <= 1 and tensor.size <= _MAX_ELEMENTS
