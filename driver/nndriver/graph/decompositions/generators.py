"""Tensors that are made from a few numbers, as constants and comparisons."""

import numpy as np

from nndriver.budget import check_room
from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.registry import decomposes, falls_back
from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import Axis, Extents, Progression
from nndriver.operators.scattering import UNSORTED_SEGMENTS


def segment_identity(node: Node) -> float:
    """The result where no element arrives. LiteRT's extremes are finite."""
    if node.op.endswith(("MAX", "MIN")):
        dtype = node.output.dtype
        limits = np.finfo(dtype) if node.output.is_float else np.iinfo(dtype)
        return float(limits.min if node.op.endswith("MAX") else limits.max)
    return node.op.endswith("PROD")


def _filled(build: NodeBuilder, like: Tensor, value: float) -> Tensor:
    return build.broadcast(build.reshape(constant(value, like.dtype), (), like), like.shape)


@decomposes("RANGE", into=[])
def _range(build: NodeBuilder, node: Node) -> Tensor:
    """Each element is the sum of the one before it and the step, as in LiteRT, so floats drift."""
    output, options = node.output, node.attributes_as(Progression)
    check_room(2 * output.nbytes, "its elements")
    terms = np.full(output.size, options.delta).astype(output.dtype, copy=False)
    terms[0] = np.asarray(options.start).astype(output.dtype)
    return constant(np.cumsum(terms, out=terms), output.dtype)


@decomposes("BROADCAST_ARGS", into=[])
def _broadcast_shape(build: NodeBuilder, node: Node) -> Tensor:
    dtype = node.output.dtype
    return constant(np.array(node.attributes_as(Extents).values).astype(dtype), dtype)


@falls_back("ZEROS_LIKE", into=["TILE"])
@decomposes(
    *("NON_MAX_SUPPRESSION", "TFLITE_DETECTION_POSTPROCESS", "DETECTION_POSTPROCESSING"),
    "RFFT2D",
    into=["TILE"],
    when=lambda node: not (node.late or (node.inputs[0].size and node.outputs[0].size)),
)
def _zeros(build: NodeBuilder, node: Node) -> list[Tensor]:
    return [_filled(build, each, 0) for each in node.outputs]


@decomposes(
    "SCATTER_ND",
    into=["SCATTER_ND"],
    when=lambda node: not (node.late or node.inputs[0].shape[-1]) and node.inputs[1].size > 0,
)
def _sum_updates(build: NodeBuilder, node: Node) -> Tensor:
    """An index with no coordinates stands for the whole output."""
    rows = build.reshape(node.inputs[1], (-1, node.output.size))
    check_room(4 * rows.shape[0], "its indexes")
    zeros = constant(np.zeros((rows.shape[0], 1), np.int32), np.int32)
    return build.add(node.op, [zeros, rows], node.output, (1, node.output.size))


@decomposes(
    *("SCATTER_ND", *UNSORTED_SEGMENTS),
    into=["TILE"],
    when=lambda node: not (node.late or node.inputs[0].size),
)
def _scatter_nothing(build: NodeBuilder, node: Node) -> Tensor:
    return _filled(build, node.output, segment_identity(node))


@falls_back("ONE_HOT", into=["CAST", "EQUAL", "SELECT"])
def _one_hot(build: NodeBuilder, node: Node) -> Tensor:
    """As in LiteRT, an int64 index counts by its low 32 bits."""
    (indexes, *values), output, axis = node.inputs, node.output, node.attributes_as(Axis).axis
    depth, inner = output.shape[axis], int(np.prod(indexes.shape[axis:]))
    check_room(12 * depth, "its indexes")
    rows = build.reshape(build.cast(indexes, np.int32), (-1, 1, inner))
    is_on = build.apply("EQUAL", rows, constant(np.arange(depth)[:, None], np.int32))
    return build.apply("SELECT", is_on, *(build.reshape(each, (), output) for each in values))
