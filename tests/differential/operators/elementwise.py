"""Elementwise operators, reductions and normalizations."""

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

from tests.differential.drawing import ANY, NUMBERS, ONLY_STORED, RARE, REAL, draws
from tests.differential.graphs import BOOL, FLOAT, INT32, INT64, Kind, Tensor

MOSTLY_FLOAT = ("FLOAT32",) * 3 + ("FLOAT16", "INT32")
PLAIN = ("FLOAT32", "FLOAT32", "INT32", "INT32", "INT64", "INT16", "INT8")
INTEGERS = ("INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32")


@draws("ABS", "EXP", "SIN", "COS", "ELU", "HARD_SWISH")
@draws("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def function(d):
    x = d.data((*REAL, "INT32"))
    return d.step([x], d.rescaled(x.kind))


@draws("FLOOR", "CEIL", "ROUND", "SQUARE", "NEG", "SIGN", "ZEROS_LIKE")
def float_function(d):
    x = d.data(MOSTLY_FLOAT)
    return d.step([x], d.moved(x.kind))


@draws("LOG", "SQRT", "RSQRT")
def function_of_positives(d):
    x = d.data(REAL)
    if x not in d.earlier and x.value.dtype.kind in "fiu" and d.chance(0.8):
        x.value = np.asarray(
            np.maximum(x.value, x.kind.zero_point) if x.kind.scales else abs(x.value)
        )
    return d.step([x], d.rescaled(x.kind))


@draws("LEAKY_RELU", "GELU")
def function_with_option(d):
    x = d.data(REAL)
    if d.name == "GELU":
        return d.step([x], d.rescaled(x.kind), "Gelu", approximate=d.chance())
    alpha = d.choice((0.01, 0.2, 0.0, 1.0, 2.5, -0.5))
    return d.step([x], d.rescaled(x.kind), "LeakyRelu", alpha=alpha)


def with_range(d, kind, low, high):
    """Most often, the quantization that converters give a result with a known range."""
    if not kind.scales or d.chance(0.1):
        return d.rescaled(kind)
    if kind.type == "INT16":
        return kind.quantized(2**-15)
    scale = (high - low) / 256
    return kind.quantized(scale, min(kind.limits[0] - round(low / scale), kind.limits[1]))


@draws("LOGISTIC", "TANH", "LOG_SOFTMAX")
def function_with_range(d):
    x = d.data(REAL, range(1, 7) if d.name == "LOG_SOFTMAX" else None)  # LiteRT may crash on 0.
    bounds = {"LOGISTIC": (0, 1), "TANH": (-1, 1), "LOG_SOFTMAX": (-16, 0)}
    return d.step([x], with_range(d, x.kind, *bounds[d.name]))


@draws("SOFTMAX", weight=2)
def softmax(d):
    x = d.data(REAL)
    result = with_range(d, x.kind, 0, 1)
    if x.kind.scales and d.chance(0.15):
        result = Kind("INT16").quantized(*d.choice(((2**-16, -(2**15)), (2**-15, 0))))
    return d.step([x], result, "Softmax", beta=d.choice((1.0, 1.0, 1.0, 0.3, 4.0, 0.0, -1.0)))


@draws("L2_NORMALIZATION")
def l2_normalization(d):
    x, fused = d.data(REAL), d.activation() * d.chance(0.2)
    return d.step([x], with_range(d, x.kind, -1, 1), "L2Norm", fusedActivationFunction=fused)


@draws("LOCAL_RESPONSE_NORMALIZATION")
def local_response(d):
    x = d.data(["FLOAT32"], 4)
    options = {"radius": d.randint(0, 6), "bias": d.between(0.5, 3), "alpha": d.between(1e-3, 2)}
    beta = d.choice((0.5, 0.75, 1.0))
    return d.step([x], x.kind, "LocalResponseNormalization", beta=beta, **options)


@draws("LOGICAL_NOT", "LOGICAL_AND", "LOGICAL_OR")
def logical(d):
    x = d.data(["BOOL"])
    return d.step([x] if d.name == "LOGICAL_NOT" else [x, d.partner(x)], x.kind)


def operands(d, likely):
    pair = [x := d.data(likely), d.partner(x)]
    if "DIV" in d.name or "MOD" in d.name:  # LiteRT refuses a divisor of 0.
        if pair[1] not in d.earlier and x.value.dtype.kind in "iu" and d.chance(0.9):
            pair[1].value[pair[1].value == pair[1].kind.zero_point] ^= 1
        return pair
    return pair[:: d.choice((1, 1, -1))]


@draws("ADD", "SUB", "MUL", "DIV", weight=3)
def arithmetic(d):
    pair, options = operands(d, NUMBERS), {"fusedActivationFunction": d.activation()}
    if d.name in ("ADD", "SUB"):
        options["potScaleInt16"] = d.chance()
    result = d.rescaled(pair[0].kind)
    if d.name == "MUL" and result.type == "INT16" and d.chance(0.1):
        result = d.kind_of(d.choice(("INT8", "UINT8")))
    return d.step(pair, result, d.name.title(), **options)


@draws("SQUARED_DIFFERENCE", "PRELU")
def binary(d):
    other = d.partner(x := d.data(NUMBERS))
    if d.name == "PRELU" and x.kind.type == "INT16" and d.chance():
        other = d.tensor(d.kind_of("INT8"), other.shape)
    return d.step([x, other], d.rescaled(x.kind))


@draws("MAXIMUM", "MINIMUM", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")
def extreme(d):
    x = d.data(NUMBERS)
    shape = x.shape if "HLO" in d.name else d.broadcasting(x.shape)
    return d.step([x, d.tensor(d.moved(x.kind), shape)], d.moved(x.kind))


@draws("FLOOR_DIV", "FLOOR_MOD", "POW", "ATAN2")
def plain_binary(d):
    pair = operands(d, PLAIN)
    if d.name == "POW" and pair[1].kind == INT32 and pair[1] not in d.earlier and d.chance(0.9):
        pair[1].value = np.asarray(pair[1].value % 12)
    return d.step(pair, pair[0].kind)


@draws("BITWISE_XOR", "RIGHT_SHIFT", "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT", weight=0.3)
@draws("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", weight=0.5)
def bitwise(d):
    x = d.data(PLAIN if d.name.endswith(("ADD", "MULTIPLY")) else INTEGERS)
    shape = x.shape if "HLO" in d.name else d.broadcasting(x.shape)
    other = d.indexes(shape, 8, x.kind) if "SHIFT" in d.name else d.tensor(x.kind, shape)
    return d.step([x, other], x.kind)


@draws("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def comparison(d):
    return d.step(operands(d, ANY), BOOL)


@draws("SELECT", "SELECT_V2")
def select(d):
    x = d.data()
    if d.name == "SELECT":
        shapes = d.choice(((), x.shape[:1], x.shape)), x.shape
    else:
        shapes = d.broadcasting(x.shape), d.broadcasting(x.shape)
    other = d.tensor(d.moved(x.kind), shapes[1])
    return d.step([d.tensor(BOOL, shapes[0]), x, other], d.moved(x.kind))


@draws("ADD_N")
def add_all(d):
    x = d.data(PLAIN)
    return d.step([x, *(d.partner(x, x.shape) for _ in range(d.randint(1, 3)))], x.kind)


def narrow_constant(d):
    return d.tensor(d.kind_of(d.choice(ONLY_STORED)), d.shape())


@draws("CAST", weight=3)
def cast(d):
    x = narrow_constant(d) if d.chance(0.05) else d.data((*ANY, *RARE[:3]))
    return d.step([x], d.kind())


def by_channel(d, kind, shape):
    if not (shape and kind.scales and d.chance(0.2)) or not shape[axis := d.randrange(len(shape))]:
        return kind
    channels = [d.quantize(kind) for _ in range(shape[axis])]
    zero_points = tuple(each.zero_point for each in channels) if d.chance() else (0,) * shape[axis]
    return Kind(kind.type, tuple(each.scale for each in channels), zero_points, axis)


@draws("QUANTIZE", weight=3)
def quantize(d):
    x = d.data((*REAL, "INT32"))
    x = Tensor(d.quantize(INT32), "input", x.value) if x.kind == INT32 else x
    result = d.quantize(Kind(d.choice(("INT8", "INT8", "UINT8", "INT16", "INT16", "INT32"))))
    return d.step([x], by_channel(d, result, x.shape) if d.chance(0.3) else result)


@draws("DEQUANTIZE", weight=3)
def dequantize(d):
    x = narrow_constant(d) if d.chance(0.15) else d.data(("INT8", "UINT8", "INT16", "FLOAT16"))
    if x not in d.earlier:
        x.kind = by_channel(d, x.kind, x.shape)
        x.role = d.choice((x.role, "constant"))
    return d.step([x], FLOAT)


@draws("FAKE_QUANT", weight=0.3)
def fake_quantize(d):
    options = {"min": -d.between(0.1, 4), "max": d.between(0.1, 4), "numBits": d.choice((4, 8, 16))}
    return d.step([d.data(["FLOAT32"])], FLOAT, "FakeQuant", **options)


@draws("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", weight=2)
@draws("REDUCE_ANY", "REDUCE_ALL")
def reduction(d):
    x = d.data(["BOOL"] if d.name in ("REDUCE_ANY", "REDUCE_ALL") else NUMBERS)
    axes = [d.axis(x.rank) for _ in range(d.choice((0, 1, 1, 1, 2, 2, 3)))]
    axes = [1, 2] if x.rank == 4 and d.chance(0.3) else axes
    given = d.number(axes[0]) if len(axes) == 1 else d.parameter(axes)
    result = d.moved(x.kind) if d.name.startswith("REDUCE_M") else d.rescaled(x.kind)
    return d.step([x, given], result, "Reducer", keepDims=d.chance())


@draws("ARG_MAX", "ARG_MIN")
def position(d):
    x, result = d.data(), d.choice((INT32, INT64))
    table, code = d.name.title().replace("_", ""), getattr(TensorType, result.type)
    return d.step([x, d.number(d.axis(x.rank))], result, table, outputType=code)


@draws("CUMSUM")
def running_sum(d):
    x = d.data(PLAIN)
    options = {"exclusive": d.chance(), "reverse": d.chance()}
    return d.step([x, d.number(d.axis(x.rank))], x.kind, "Cumsum", **options)


@draws("TOPK_V2")
def top(d):
    x = d.data(NUMBERS, range(1, 6))
    kinds = [Kind("INT16") if d.chance(0.1) else INT32 for _ in range(2)]
    count = d.parameter(d.randint(0, x.shape[-1]), kinds[0])
    return d.step([x, count], [d.moved(x.kind), kinds[1]])
