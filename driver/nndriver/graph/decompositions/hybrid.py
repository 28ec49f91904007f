"""Hybrid layers, which have float data and int8 weights.

They are computed in float on the dequantized weights. LiteRT rounds the data to 8 bits first, which
moves results by about 1%, and only recurrent layers imitate that.
"""

import numpy as np

from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.registry import decomposes
from nndriver.graph.ir import Node, Tensor

HYBRID_OPS = (
    *("DEQUANTIZE", "REDUCE_MAX", "REDUCE_MIN", "MAXIMUM", "MINIMUM"),
    *("ABS", "ADD", "SUB", "MUL", "DIV", "ROUND", "CLAMP"),
)
_SMALLEST_RANGE = 1e-30  # A row of zeros stays one.


def is_hybrid(node: Node) -> bool:
    return node.inputs[0].is_float and node.inputs[1].quantization is not None


def dequantized(build: NodeBuilder, weights: Tensor) -> Tensor:
    quantization = weights.quantization
    if quantization is None:
        return weights
    if weights.data is None:
        return build.add("DEQUANTIZE", [weights], constant(0, np.float32), weights.shape)
    shape = [-1 if axis == quantization.axis else 1 for axis in range(len(weights.shape))]
    scales = np.array(quantization.scales, np.float32).reshape(shape)
    return constant((weights.data.astype(np.float32) - weights.zero_point) * scales, np.float32)


def rounded_to_8_bits(
    build: NodeBuilder, data: Tensor, row_length: int, asymmetric: bool
) -> Tensor:
    """Quantizes and dequantizes the data. Each row gets a scale from its own range."""
    rows, apply = build.reshape(data, (-1, row_length)), build.apply
    if not asymmetric:
        reach = apply("MAXIMUM", build.reduce("REDUCE_MAX", apply("ABS", rows), 1), _SMALLEST_RANGE)
        steps = apply("ROUND", apply("MUL", rows, apply("DIV", constant(127, np.float32), reach)))
        return build.reshape(apply("MUL", steps, apply("DIV", reach, 127)), data.shape)
    low = apply("MINIMUM", build.reduce("REDUCE_MIN", rows, 1), 0)
    high = apply("MAXIMUM", build.reduce("REDUCE_MAX", rows, 1), _SMALLEST_RANGE)
    scale = apply("DIV", apply("SUB", high, low), 255)
    zero = apply("ROUND", apply("SUB", constant(-128, np.float32), apply("DIV", low, scale)))
    steps = apply("ADD", apply("MUL", rows, apply("DIV", constant(1, np.float32), scale)), zero)
    stored = build.clamp(apply("ROUND", steps), -128, 127)
    return build.reshape(apply("MUL", apply("SUB", stored, zero), scale), data.shape)


@decomposes("FULLY_CONNECTED", into=["DEQUANTIZE", "FULLY_CONNECTED"], when=is_hybrid)
def _fully_connected(build: NodeBuilder, node: Node) -> Tensor:
    data, weights, bias = node.inputs
    return build.dense(
        build.reshape(data, (-1, weights.shape[1])), dequantized(build, weights), bias
    )


@decomposes(
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "TRANSPOSE_CONV_2D",
    into=[
        "DEQUANTIZE",
        "CONV_2D",
        "DEPTHWISE_CONV_2D",
        "PAD",
        "SLICE",
        "TRANSPOSE",
        "TILE",
        "CONCATENATION",
    ],
    when=is_hybrid,
)
def _convolution(build: NodeBuilder, node: Node) -> Tensor:
    data, weights, bias = node.inputs
    inputs = [data, dequantized(build, weights), bias]
    return build.add(node.op, inputs, node.output, node.output.shape, node.attributes)
