"""Grouped and transposed convolutions and batched products, as the plain ones."""

import math
from collections.abc import Callable
from dataclasses import replace

from nndriver import limits
from nndriver.budget import OBJECT_BYTES, check_room
from nndriver.graph.builder import NodeBuilder
from nndriver.graph.decompositions.hybrid import dequantized, is_hybrid
from nndriver.graph.decompositions.registry import decomposes
from nndriver.graph.ir import OMITTED, Node, Quantization, Tensor
from nndriver.operators.attributes import Dense, MatrixProduct, Window

Scales = tuple[float, ...]


def _rearranged(
    build: NodeBuilder,
    weights: Tensor,
    move: Callable[[Tensor], Tensor],
    scales: Callable[[Scales], Scales],
) -> Tensor:
    """Moves the stored weights, and their per-channel scales with them."""
    quantization = weights.quantization
    if quantization is None or quantization.axis is None:
        return move(weights)
    moved = move(
        build.reshape(weights, weights.shape, replace(weights, quantization=Quantization((1.0,))))
    )
    like = replace(weights, quantization=Quantization(scales(quantization.scales), axis=0))
    return build.reshape(moved, moved.shape, like)


@decomposes(
    "CONV_2D",
    into=["SLICE", "CONV_2D", "CONCATENATION"],
    when=lambda node: not node.late and node.inputs[0].shape[3] != node.inputs[1].shape[3],
)
def _grouped_convolution(build: NodeBuilder, node: Node) -> Tensor:
    (data, weights, bias), output = node.inputs, node.output
    depth = weights.shape[3]
    groups = data.shape[3] // depth
    count = output.shape[3] // groups

    limits.check("operations", groups, "its groups, each of which is an operation")
    check_room(8 * groups * OBJECT_BYTES, "its groups")

    def group(number: int) -> Tensor:
        own = range(number * count, (number + 1) * count)
        inputs = [
            build.take(data, 3, range(number * depth, (number + 1) * depth)),
            _rearranged(
                build, weights, lambda w: build.take(w, 0, own), lambda s: s[own.start : own.stop]
            ),
            bias if bias is OMITTED else build.take(bias, 0, own),
        ]
        return build.add("CONV_2D", inputs, output, (*output.shape[:3], count), node.attributes)

    return build.concatenate([group(number) for number in range(groups)], 3)


@decomposes("TRANSPOSE_CONV_2D", into=["PAD", "SLICE", "TRANSPOSE", "TILE", "CONV_2D"])
def _transposed_convolution(build: NodeBuilder, node: Node) -> Tensor:
    """A transposed convolution as a plain one, which multiplies no inserted zeros.

    Each output position within a stride uses its own part of the filter. Those parts become the
    channels of one convolution, whose results are then interleaved.
    """
    (data, weights, bias), output, window = node.inputs, node.output, node.attributes_as(Window)
    channels, depth = weights.shape[0], weights.shape[3]
    (down, across), (top, left) = window.stride, window.before
    rows, columns = (
        math.ceil(n / step) for n, step in zip(window.size, window.stride, strict=True)
    )

    check_room(down * across * channels * 32, "its weights for each position within a stride")

    def by_phase(kernel: Tensor) -> Tensor:
        tails = rows * down - window.size[0], columns * across - window.size[1]
        kernel = build.pad(kernel, [(0, 0), (0, tails[0]), (0, tails[1]), (0, 0)])
        kernel = build.reshape(kernel, (channels, rows, down, columns, across, depth))
        kernel = build.reshape(
            build.transpose(kernel, (2, 4, 0, 1, 3, 5)), (-1, rows, columns, depth)
        )
        return build.take(build.take(kernel, 1, range(rows)[::-1]), 2, range(columns)[::-1])

    batch, height, width, _ = output.shape
    tall, wide = math.ceil((top + height) / down), math.ceil((left + width) / across)
    inputs = [
        data,
        _rearranged(build, weights, by_phase, lambda scales: scales * down * across),
        bias if bias is OMITTED else build.tile(bias, [down * across]),
    ]
    phases = build.add(
        "CONV_2D",
        inputs,
        output,
        (batch, tall, wide, down * across * channels),
        Window((rows, columns), before=(rows - 1, columns - 1)),
    )
    interleaved = build.transpose(
        build.reshape(phases, (batch * tall, wide, down, -1)), (0, 2, 1, 3)
    )
    image = build.reshape(interleaved, (batch, tall * down, wide * across, channels))
    return build.take(build.take(image, 1, range(top, top + height)), 2, range(left, left + width))


@decomposes("BATCH_MATMUL", into=["DEQUANTIZE", "TRANSPOSE", "TILE", "FULLY_CONNECTED", "MATMUL"])
def _batch_matmul(build: NodeBuilder, node: Node) -> Tensor:
    """MATMUL is a fully connected layer for each batch: [B, M, K] by [B, N, K], with no bias."""
    (first, second), output, options = node.inputs, node.output, node.attributes_as(MatrixProduct)

    def swapped(matrices: Tensor) -> Tensor:
        flat = build.transpose(build.reshape(matrices, (-1, *matrices.shape[-2:])), (0, 2, 1))
        return build.reshape(flat, (*matrices.shape[:-2], *flat.shape[1:]))

    rows = swapped(first) if options.transpose_first else first
    weights = second if options.transpose_second else swapped(second)
    if is_hybrid(node):
        weights = dequantized(build, weights)
    if weights.is_float and math.prod(weights.shape[:-2]) == 1:
        inputs = [rows, build.reshape(weights, weights.shape[-2:]), OMITTED]
        return build.add(
            "FULLY_CONNECTED",
            inputs,
            output,
            (output.size // output.shape[-1], output.shape[-1]),
            Dense(),
        )
    stacks = [
        build.reshape(
            build.broadcast(each, (*output.shape[:-2], *each.shape[-2:])), (-1, *each.shape[-2:])
        )
        for each in (rows, weights)
    ]
    return build.add("MATMUL", [*stacks, OMITTED], output, (stacks[0].shape[0], *output.shape[-2:]))
