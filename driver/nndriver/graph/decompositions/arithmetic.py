"""Normalizations and sums, as elementwise nodes and reductions. Float16 is computed in float32."""

import math
from dataclasses import replace

import numpy as np

from nndriver.budget import check_room
from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.registry import decomposes, falls_back
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import SOFTMAX_FRACTION_BITS, softmax_table
from nndriver.model.types import Shape
from nndriver.operators.attributes import (
    Coefficient,
    LocalResponse,
    Normalization,
    Reduce,
    RunningSum,
    Softmax,
    Window,
)

_LOG_FRACTIONS = 16
_SMALLEST_NORM = 1e-6
_SQUARED_COSINE_STEPS = 2**16  # The first step is half a step of an output with scale 1/128.


@decomposes("SQUARE", into=["MUL"])
def _square(build: NodeBuilder, node: Node) -> Tensor:
    return build.apply("MUL", node.inputs[0], node.inputs[0])


@decomposes("ADD_N", into=["ADD"])
def _add_all(build: NodeBuilder, node: Node) -> Tensor:
    total, *others = node.inputs
    for other in others:
        total = build.apply("ADD", total, other)
    return total


@falls_back("CUMSUM", into=["PAD", "SLICE", "ADD"])
def _running_sum(build: NodeBuilder, node: Node) -> Tensor:
    """Each step adds the sums so far, shifted twice as far as in the step before."""
    total, options = node.inputs[0], node.attributes_as(RunningSum)
    extent = total.shape[options.axis]

    def shifted(data: Tensor, distance: int) -> Tensor:
        margins, start = [(0, 0)] * len(data.shape), distance if options.reverse else 0
        margins[options.axis] = distance - start, start
        return build.take(build.pad(data, margins), options.axis, range(start, start + extent))

    for step in range((extent - 1).bit_length()):
        total = build.apply("ADD", total, shifted(total, 2**step))
    return shifted(total, 1) if options.exclusive else total


@decomposes(
    "ELU",
    into=["CAST", "CLAMP", "EXP", "SUB", "MUL", "ADD"],
    when=lambda n: not n.late and n.output.is_float and n.attributes_as(Coefficient).value < 0,
)
def _falling_elu(build: NodeBuilder, node: Node) -> Tensor:
    """With a negative alpha, the HAL's formula puts the exponential on the positive side."""
    apply, alpha = build.apply, node.attributes_as(Coefficient).value
    positive = build.clamp(build.cast(node.inputs[0], np.float32), 0, math.inf)
    curve = apply("MUL", apply("SUB", apply("EXP", positive), 1), alpha)
    return build.cast(apply("ADD", positive, curve), node.output.dtype)


@decomposes(
    "LOG_SOFTMAX",
    into=["CAST", "REDUCE_MAX", "REDUCE_SUM", "SUB", "MUL", "EXP", "LOG"],
    when=lambda node: node.output.is_float,
)
def _log_softmax(build: NodeBuilder, node: Node) -> Tensor:
    data, options = build.cast(node.inputs[0], np.float32), node.attributes_as(Softmax)
    below = build.apply("SUB", data, build.reduce("REDUCE_MAX", data, options.axis))
    scaled = build.apply("MUL", below, options.beta)
    total = build.reduce("REDUCE_SUM", build.apply("EXP", scaled), options.axis)
    return build.cast(build.apply("SUB", scaled, build.apply("LOG", total)), node.output.dtype)


@decomposes(
    "LOG_SOFTMAX",
    into=[
        "CAST",
        "REDUCE_MAX",
        "REDUCE_SUM",
        "SUB",
        "ADD",
        "GATHER",
        "GREATER",
        "FLOOR_DIV",
        "CLAMP",
    ],
)
def _log_softmax_of_integers(build: NodeBuilder, node: Node) -> Tensor:
    """Integer LOG_SOFTMAX. The logarithm of a sum is the number of thresholds that it passes."""
    source, output, options = node.inputs[0], node.output, node.attributes_as(Softmax)
    apply, axis, unit = build.apply, options.axis, output.scale / _LOG_FRACTIONS
    data = build.cast(source, np.int32)
    distances = apply("SUB", build.reduce("REDUCE_MAX", data, axis), data)
    powers = build.gather(constant(softmax_table(source, options.beta), np.int64), distances, 0)
    total = build.reduce("REDUCE_SUM", powers, axis)

    check_room(int(32 * math.log(source.shape[axis]) / unit), "its table of logarithms")
    logarithms = np.arange(unit / 2, math.log(source.shape[axis]) + unit, unit)
    thresholds = constant(np.exp(logarithms) * 2**SOFTMAX_FRACTION_BITS, np.int64)
    passed = build.cast(apply("GREATER", build.reshape(total, (-1, 1)), thresholds), np.int32)
    logarithm = build.reshape(build.reduce("REDUCE_SUM", passed, 1), total.shape)

    drops = np.rint(np.arange(256) * source.scale * options.beta / unit)
    drop = build.gather(constant(np.minimum(drops, 256 * _LOG_FRACTIONS), np.int32), distances, 0)
    below = apply(
        "FLOOR_DIV",
        apply("ADD", drop, apply("ADD", logarithm, _LOG_FRACTIONS // 2)),
        _LOG_FRACTIONS,
    )
    stored = apply("SUB", constant(output.zero_point, np.int32), build.clamp(below, 0, 255))
    return build.cast(stored, output.dtype)


@decomposes(
    "L2_NORMALIZATION",
    into=["CAST", "MUL", "REDUCE_SUM", "SQRT", "MAXIMUM", "DIV"],
    when=lambda node: node.output.is_float,
)
def _normalize(build: NodeBuilder, node: Node) -> Tensor:
    data, (axis,) = build.cast(node.inputs[0], np.float32), node.attributes_as(Reduce).axes
    norm = build.apply("SQRT", build.reduce("REDUCE_SUM", build.apply("MUL", data, data), axis))
    result = build.apply("DIV", data, build.apply("MAXIMUM", norm, _SMALLEST_NORM))
    return build.cast(result, node.output.dtype)


@decomposes(
    "L2_NORMALIZATION",
    into=["CAST", "SUB", "MUL", "REDUCE_SUM", "MAXIMUM", "FLOOR_DIV", "ADD", "GATHER"],
)
def _normalize_integers(build: NodeBuilder, node: Node) -> Tensor:
    """The result's signed square is a ratio of integers, and a table takes its root."""
    source, output, (axis,) = node.inputs[0], node.output, node.attributes_as(Reduce).axes
    steps = build.apply("SUB", build.cast(source, np.int64), source.zero_point)
    total = build.reduce("REDUCE_SUM", build.apply("MUL", steps, steps), axis)
    magnitude = build.apply("MAXIMUM", steps, build.apply("SUB", constant(0, np.int64), steps))
    square = build.apply("MUL", build.apply("MUL", steps, magnitude), _SQUARED_COSINE_STEPS)
    ratio = build.apply("FLOOR_DIV", square, build.apply("MAXIMUM", total, 1))

    ratios = np.arange(-_SQUARED_COSINE_STEPS, _SQUARED_COSINE_STEPS + 1) / _SQUARED_COSINE_STEPS
    roots = np.rint(np.sign(ratios) * np.sqrt(np.abs(ratios)) / output.scale) + output.zero_point
    limits = np.iinfo(output.dtype)
    table = constant(np.clip(roots, limits.min, limits.max), output.dtype)
    return build.gather(table, build.apply("ADD", ratio, _SQUARED_COSINE_STEPS), 0)


@decomposes("INSTANCE_NORMALIZATION", into=["CAST", "MEAN", "SUB", "MUL", "ADD", "SQRT", "DIV"])
def _normalize_instances(build: NodeBuilder, node: Node) -> Tensor:
    source, options, apply = node.inputs[0], node.attributes_as(Normalization), build.apply

    def pixels() -> Tensor:
        """Makes new nodes for each reader, so that they fuse and no copy of the image is stored."""
        return build.cast(build.reshape(source, (source.shape[0], -1, source.shape[3])), np.float32)

    mean = build.reduce("MEAN", pixels(), 1)
    centred = apply("SUB", pixels(), mean)
    variance = build.reduce("MEAN", apply("MUL", centred, centred), 1)
    deviation = apply("SQRT", apply("ADD", variance, options.epsilon))
    gain = apply("DIV", constant(options.gamma, np.float32), deviation)
    result = apply("ADD", apply("MUL", apply("SUB", pixels(), mean), gain), options.beta)
    return build.cast(result, node.output.dtype)


@decomposes(
    "LOCAL_RESPONSE_NORMALIZATION", into=["CAST", "MUL", "PAD", "AVERAGE_POOL_2D", "ADD", "POW"]
)
def _local_response(build: NodeBuilder, node: Node) -> Tensor:
    source, options = node.inputs[0], node.attributes_as(LocalResponse)
    shape = (math.prod(source.shape[: options.axis]), source.shape[options.axis], 1, -1)
    data = build.reshape(build.cast(source, np.float32), shape)
    radius = min(options.radius, shape[1] - 1)
    squares = build.pad(build.apply("MUL", data, data), [(0, 0), (radius, radius), (0, 0), (0, 0)])
    mean = build.add("AVERAGE_POOL_2D", [squares], data, data.shape, Window((2 * radius + 1, 1)))
    base = build.apply(
        "ADD", build.apply("MUL", mean, options.alpha * (2 * radius + 1)), options.bias
    )
    return build.cast(
        build.apply("MUL", data, build.apply("POW", base, -options.beta)), source.dtype
    )


def _reads_nothing(node: Node) -> bool:
    return not node.inputs[0].size


def _filled(like: Tensor, shape: Shape, value: float) -> Tensor:
    return replace(like, shape=shape, data=np.broadcast_to(np.array(value, like.dtype), shape))


@decomposes("MEAN", into=[], when=_reads_nothing)
def _mean_of_nothing(build: NodeBuilder, node: Node) -> Tensor:
    """As in LiteRT, it is NaN, or a stored 0 in a type that has no NaN."""
    return _filled(node.output, node.output.shape, np.nan if node.output.is_float else 0)


@decomposes(
    "REDUCE_MAX", "REDUCE_MIN", into=[], when=lambda n: _reads_nothing(n) and n.output.is_float
)
def _extreme_of_nothing(build: NodeBuilder, node: Node) -> Tensor:
    """As in LiteRT, it is finite."""
    largest = float(np.finfo(node.output.dtype).max)
    return _filled(node.output, node.output.shape, -largest if "MAX" in node.op else largest)


@decomposes("BATCH_MATMUL", into=[], when=lambda node: not node.late and _reads_nothing(node))
def _product_of_nothing(build: NodeBuilder, node: Node) -> Tensor:
    return _filled(node.output, node.output.shape, node.output.zero_point)


@decomposes("FULLY_CONNECTED", into=["FULLY_CONNECTED"], when=_reads_nothing)
def _layer_on_nothing(build: NodeBuilder, node: Node) -> Tensor:
    """Rows of one zero leave the bias, as rows of nothing do."""
    (data, weights, bias), units = node.inputs, node.output.shape[-1]
    rows = node.output.size // units
    factors = [_filled(x, (n, 1), x.zero_point) for x, n in ((data, rows), (weights, units))]
    return build.add(node.op, [*factors, bias], node.output, (rows, units), node.attributes)
