"""Bilinear resizing."""

import numpy as np

from nndriver.graph.ir import Node
from nndriver.graph.sampling import WEIGHT_BITS, bilinear_neighbours
from nndriver.model.types import Array
from nndriver_reference.codecs import Body, divide_half_away


def resize_bilinear(node: Node, data: Array) -> Array:
    is_float = node.output.is_float
    image: Array = data.astype(np.float64 if is_float else np.int64)
    one = 1 if is_float else 2**WEIGHT_BITS
    for axis in (2, 1):
        near = bilinear_neighbours(node, axis)
        weight = near.weight.astype(image.dtype).reshape(-1, *[1] * (3 - axis))
        image = (
            image.take(near.lower, axis) * (one - weight) + image.take(near.upper, axis) * weight
        )
    return (image if is_float else divide_half_away(image, one * one)).astype(data.dtype)


BODIES: dict[str, Body] = {"RESIZE_BILINEAR": resize_bilinear}
