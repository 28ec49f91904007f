"""Operators with windows or weights."""

import math

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

from tests.differential.drawing import REAL, draws
from tests.differential.graphs import FLOAT, INT32, INT64, Kind

SAME, VALID = 0, 1


def quantized_weights(d, name, shape, axis, constant=0.9):
    """Scaled to keep a layer's results about as large as its data."""
    kind, channels = Kind(name), shape[axis]
    low, high = kind.limits
    step = 4 / (high - low) / math.sqrt(max(math.prod(shape) / max(channels, 1), 1))
    count = channels if channels and name != "UINT8" and d.chance(0.6) else 1
    scales = np.float32([step * d.between(0.3, 2) for _ in range(count)])
    zero_point = d.randint(low, high) if low == 0 or d.chance(0.04) else 0
    kind = Kind(name, tuple(scales.tolist()), (zero_point,) * count, axis % len(shape))
    values = d.values(kind, shape)
    return d.tensor(kind, shape, values if d.chance(0.2) else values.clip(-high), constant)


def narrow_weights(d, shape, axis=0):
    """Weights that go with float data."""
    name = d.choice(("INT8",) * 6 + ("INT4", "INT4", "INT2", "UINT4", "UINT8", "FLOAT16"))
    if name == "FLOAT16":
        return d.tensor(Kind(name), shape, d.floats(shape).value, constant=1)
    return quantized_weights(d, name, shape, axis, constant=0.95)


def weights_and_bias(d, data, shape, axis=0):
    kind, channels = data.kind, (shape[axis],)
    if not kind.scales:
        if kind != FLOAT:
            return [d.tensor(kind, shape), d.tensor(kind, channels)]
        weights = narrow_weights(d, shape, axis) if d.chance(0.25) else d.floats(shape, 0.4)
        return [weights, d.floats(channels) if d.chance(0.9) else None]
    usual = "UINT8" if kind.type == "UINT8" else "INT8"
    name = d.choice(("INT8", "UINT8", "INT4", "INT2", "INT16")) if d.chance(0.15) else usual
    weights = quantized_weights(d, name, shape, axis)
    scales = np.float32(weights.kind.scales) * np.float32(kind.scale)
    wide = INT64 if kind.type == "INT16" and d.chance(0.7) else INT32
    biases = np.clip(d.floats(channels).value / scales, -(2**30), 2**30)
    bias_kind = Kind(wide.type, tuple(scales.tolist()), (0,) * len(scales))
    return [weights, d.tensor(bias_kind, channels, biases, 0.9) if d.chance(0.9) else None]


def layer(d, inputs, data, table, **options):
    bias, result = inputs[-1], d.rescaled(data.kind)
    if result.scales and table != "DepthwiseConv2D" and bias and d.chance():
        options["quantizedBiasType"] = getattr(TensorType, bias.kind.type)
    if table == "FullyConnected" and result.scales and d.chance(0.1):
        result = d.kind_of(d.choice(("INT8", "INT16")))
    return d.step(inputs, result, table, fusedActivationFunction=d.activation(), **options)


def window(d, axes="HW", dilates=True):
    options = {f"stride{axis}": d.choice((1, 1, 1, 2, 2, 3)) for axis in axes}
    if dilates:
        options |= {f"dilation{axis}Factor": d.choice((1, 1, 1, 1, 2, 3)) for axis in axes}
    return options | {"padding": d.choice((SAME, SAME, VALID))}


def filter_size(d):
    return [d.choice((1, 1, 2, 3, 3, 5)) for _ in range(2)]


@draws("CONV_2D", weight=5)
def convolution(d):
    x = d.data(REAL, 4)
    groups = d.choice([n for n in (1, 1, 1, 1, 2, 3) if x.shape[3] % n == 0])
    shape = (groups * d.extent(), *filter_size(d), x.shape[3] // groups)
    return layer(d, [x, *weights_and_bias(d, x, shape)], x, "Conv2D", **window(d))


@draws("DEPTHWISE_CONV_2D", weight=4)
def depthwise(d):
    x, multiplier = d.data(REAL, 4), d.choice((1, 1, 2, 3))
    inputs = [x, *weights_and_bias(d, x, (1, *filter_size(d), x.shape[3] * multiplier), 3)]
    return layer(d, inputs, x, "DepthwiseConv2D", depthMultiplier=multiplier, **window(d))


def transposed_extents(d, image, sizes, strides, padding):
    return [
        (n - 1) * stride + (1 if padding == SAME else size) + d.randrange(stride + d.chance(0.05))
        for n, size, stride in zip(image, sizes, strides, strict=True)
    ]


@draws("TRANSPOSE_CONV", weight=3)
def transposed_convolution(d):
    x, options, sizes, channels = (
        d.data(REAL, 4),
        window(d, "HW", False),
        filter_size(d),
        d.extent(),
    )
    strides = options["strideH"], options["strideW"]
    extents = transposed_extents(d, x.shape[1:3], sizes, strides, options["padding"])
    weights, bias = weights_and_bias(d, x, (channels, *sizes, x.shape[3]))
    inputs = [
        d.parameter([x.shape[0], *extents, channels], INT32),
        weights,
        x,
        *filter(None, [bias]),
    ]
    step = layer(d, inputs, x, "TransposeConv", **options)
    if not bias:
        step.options.pop("quantizedBiasType", None)
    return step


@draws("CONV_3D", "CONV_3D_TRANSPOSE")
def convolution_of_volumes(d):
    x, channels = d.data(["FLOAT32"], 5), d.randint(1, 4)
    options, sizes = window(d, "DHW"), [d.randint(1, 3) for _ in range(3)]
    inputs = [x, d.floats((*sizes, x.shape[4], channels), 0.3)]
    if d.name == "CONV_3D_TRANSPOSE":
        strides = [options[f"stride{axis}"] for axis in "DHW"]
        dilations = [options[f"dilation{axis}Factor"] for axis in "DHW"]
        reaches = (np.subtract(sizes, 1) * dilations + 1).tolist()
        extents = transposed_extents(d, x.shape[1:4], reaches, strides, options["padding"])
        shape = d.parameter([x.shape[0], *extents, channels], INT32)
        inputs = [shape, d.floats((*sizes, channels, x.shape[4]), 0.3), x]
    inputs += [d.floats((channels,))] * d.chance(0.7)
    return d.step(inputs, x.kind, "Conv3D", fusedActivationFunction=d.activation(), **options)


@draws("FULLY_CONNECTED", weight=5)
def fully_connected(d):
    x = d.data(REAL, range(1, 6))
    depth = math.prod(x.shape[-d.choice((1, 1, 1, 2)) :])
    inputs = [x, *weights_and_bias(d, x, (d.extent(), depth))]
    options = {"keepNumDims": d.chance(), "asymmetricQuantizeInputs": d.chance()}
    return layer(d, inputs, x, "FullyConnected", **options)


@draws("BATCH_MATMUL", weight=3)
def batch_matmul(d):
    x, adjoints = d.data((*REAL, "INT32"), range(2, 6)), (d.chance(0.3), d.chance(0.3))
    matrix = (x.shape[-1 - adjoints[0]], d.extent())[:: -1 if adjoints[1] else 1]
    shape, result = (*d.broadcasting(x.shape[:-2]), *matrix), d.rescaled(x.kind)
    if (x.kind == FLOAT or x.kind.type == "INT16") and d.chance(0.2):
        other = narrow_weights(d, shape, -1 - adjoints[1])
    else:
        other = d.tensor(d.rescaled(x.kind), shape)
    if x.kind.type == "INT8" and d.chance(0.15):
        result = INT32.quantized(x.kind.scale * other.kind.scale) if d.chance() else INT32
    options = {"adjX": adjoints[0], "adjY": adjoints[1], "asymmetricQuantizeInputs": d.chance()}
    return d.step([x, other], result, "BatchMatMul", **options)


@draws("AVERAGE_POOL_2D", "MAX_POOL_2D", weight=2)
@draws("L2_POOL_2D")
def pool(d):
    x, (height, width) = d.data(["FLOAT32"] if "L2" in d.name else REAL, 4), filter_size(d)
    options = window(d, dilates=False) | {"filterHeight": height, "filterWidth": width}
    # For plain integers, LiteRT would clamp to bounds that it has not set.
    fused = d.activation() if x.kind.scales or x.kind == FLOAT else 0
    return d.step([x], d.moved(x.kind), "Pool2D", fusedActivationFunction=fused, **options)
