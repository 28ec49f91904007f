"""Convolutions of volumes, as those of images whose channels include the filter's depth."""

from dataclasses import astuple

import numpy as np

from nndriver.budget import check_room
from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.registry import decomposes
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.model.types import Array
from nndriver.operators.attributes import VolumeWindow, Window

_INDEX_BYTES = 64  # While one is worked out.


def _planes_or_zeros(build: NodeBuilder, planes: Tensor, wanted: Array) -> Tensor:
    """Gathers along the second of three axes. An index outside it gives a plane of zeros."""
    count = planes.shape[1]
    is_inside = (wanted >= 0) & (wanted < count)
    if not is_inside.all():
        planes = build.pad(planes, [(0, 0), (0, 1), (0, 0)])
    return build.gather(planes, constant(np.where(is_inside, wanted, count), np.int32), 1)


def _tap_offsets(node: Node) -> Array:
    """Along the depth, from where a window would start without padding."""
    window, taps = node.attributes_as(VolumeWindow), node.inputs[1].shape[0]
    check_room(_INDEX_BYTES * taps * node.output.shape[1], "its indexes")
    return np.arange(taps) * window.dilation[0] - window.before[0]


@decomposes("CONV_3D", into=["PAD", "GATHER", "TRANSPOSE", "CONV_2D"])
def _convolution(build: NodeBuilder, node: Node) -> Tensor:
    """The planes under each position of the filter become the channels of one image."""
    (data, weights, bias), output = node.inputs, node.output
    stride, dilation, before = astuple(node.attributes_as(VolumeWindow))
    (batch, depth, height, width, inner), (taps, rows, columns, *_) = data.shape, weights.shape
    images, channels = batch * output.shape[1], output.shape[4]

    wanted = _tap_offsets(node) + np.arange(output.shape[1])[:, None] * stride[0]
    planes = _planes_or_zeros(build, build.reshape(data, (batch, depth, -1)), wanted)
    pixels = build.transpose(build.reshape(planes, (images, taps, -1, inner)), (0, 2, 1, 3))
    kernel = build.transpose(build.reshape(weights, (taps, -1, inner, channels)), (3, 1, 0, 2))
    inputs = [
        build.reshape(pixels, (images, height, width, -1)),
        build.reshape(kernel, (channels, rows, columns, -1)),
        bias if bias is OMITTED else build.reshape(bias, [-1]),
    ]
    window = Window((rows, columns), stride[1:], dilation[1:], before[1:])
    return build.add("CONV_2D", inputs, output, (images, *output.shape[2:]), window)


def _dilated(build: NodeBuilder, kernel: Tensor, axis: int, dilation: int) -> Tensor:
    """With zeros between its elements on that axis."""
    shape = kernel.shape
    if dilation == 1 or shape[axis] == 1:
        return kernel
    runs = build.reshape(kernel, (int(np.prod(shape[: axis + 1])), 1, -1))
    spaced = build.pad(runs, [(0, 0), (0, dilation - 1), (0, 0)])
    whole = build.reshape(spaced, (*shape[:axis], -1, *shape[axis + 1 :]))
    return build.take(whole, axis, range((shape[axis] - 1) * dilation + 1))


@decomposes(
    "CONV_3D_TRANSPOSE",
    into=["PAD", "SLICE", "TRANSPOSE", "TILE", "CONV_2D", "GATHER", "REDUCE_SUM", "ADD"],
)
def _transposed_convolution(build: NodeBuilder, node: Node) -> Tensor:
    """Each input plane gives one plane for each tap, and those that coincide are then summed."""
    (data, weights, bias), output = node.inputs, node.output
    stride, dilation, before = astuple(node.attributes_as(VolumeWindow))
    (batch, depth, *image), (taps, rows, columns, channels, inner) = data.shape, weights.shape

    by_channel = build.transpose(build.reshape(weights, (taps, -1, channels, inner)), (0, 2, 1, 3))
    kernel = build.reshape(by_channel, (-1, rows, columns, inner))
    for axis in (1, 2):
        kernel = _dilated(build, kernel, axis, dilation[axis])
    spread = build.add(
        "TRANSPOSE_CONV_2D",
        [build.reshape(data, (-1, *image)), kernel, OMITTED],
        output,
        (batch * depth, *output.shape[2:4], taps * channels),
        Window((kernel.shape[1], kernel.shape[2]), stride[1:], before=before[1:]),
    )
    by_tap = build.transpose(
        build.reshape(spread, (batch * depth, -1, taps, channels)), (0, 2, 1, 3)
    )

    offsets = _tap_offsets(node)
    sources, rests = np.divmod(np.arange(output.shape[1])[:, None] - offsets, stride[0])
    arrives = (rests == 0) & (sources >= 0) & (sources < depth)
    wanted = np.sort(np.where(arrives, sources * taps + np.arange(taps), -1))
    wanted = wanted[:, -max(arrives.sum(axis=1).max(), 1) :]
    planes = _planes_or_zeros(build, build.reshape(by_tap, (batch, depth * taps, -1)), wanted)
    total = build.reshape(build.reduce("REDUCE_SUM", planes, 2), (-1, channels))
    return total if bias is OMITTED else build.apply("ADD", total, build.reshape(bias, [-1]))
