"""One small net for each builtin and option. A case is a function of a Net."""

# fmt: off

import numpy as np

from tests.support.models import noise
from tests.support.nets import BOOL, FLOAT, INT8, INT16, INT32, INT64, SAME, UINT8, VALID

CASES = {}
FLOAT_AND_8_BIT = (FLOAT, INT8, UINT8)
EVERY_WIDTH = (*FLOAT_AND_8_BIT, INT16)
IMAGE = (2, 7, 6, 3)
COMPLEX = (np.complex64, 0, 0)


def case(name, kinds, build):
    for kind in kinds:
        CASES[f"{name}-{np.dtype(kind[0])}"] = lambda n, kind=kind: build(n, kind)


def unary(name, kinds, shape=(3, 85), to=None, positive=False, **options):
    def build(n, kind):
        kind = (kind[0], kind[1], np.iinfo(kind[0]).min) if positive and kind[1] else kind
        x = n.input(shape, kind)
        n.arrays[0] = np.abs(n.arrays[0]) if positive and not kind[1] else n.arrays[0]
        return n.op(name, x, to=to(kind) if to and kind[1] else None, **options)

    case(f"{name}{''.join(f'-{v}' for k, v in options.items() if k != 'table')}", kinds, build)


def binary(name, kinds, to=None, shapes=((2, 1, 5), (3, 1))):
    def build(n, kind):
        other = (kind[0], kind[1] * (1 if name in ("MAXIMUM", "MINIMUM") else 1.7), kind[2])
        first, second = n.input(shapes[0], kind), n.input(shapes[1], other)
        if kind in (INT32, INT64):
            n.arrays[:] = [np.where(each % 19 == 9, 3, each % 19 - 9).astype(kind[0]) for each in n.arrays]
        return n.binary(name, first, second, to=to)

    case(name, kinds, build)


def on_one_input(name, kinds, shape, *constants, label="", to=None, **options):
    case(name + label, kinds, lambda n, kind: n.op(name, n.input(shape, kind), *constants, to=to, **options))


def probabilities(kind):
    return (kind[0], 2**-15, 0) if kind[0] is np.int16 else (kind[0], 1 / 256, np.iinfo(kind[0]).min)


def signed_unit(kind):
    return (kind[0], 2**-15, 0) if kind[0] is np.int16 else (kind[0], 1 / 128, np.iinfo(kind[0]).min + 128)


for name in ("NEG", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "SQUARE", "LOG_SOFTMAX"):
    unary(name, [FLOAT])
for name in ("ABS", "EXP", "ELU"):
    unary(name, [FLOAT, INT8])
for name in ("SQRT", "LOG", "RSQRT"):
    unary(name, [FLOAT, INT8], positive=True)
for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"):
    unary(name, FLOAT_AND_8_BIT)
unary("RELU", [INT16], to=lambda kind: (kind[0], kind[1] / 2, 0))
unary("LOGISTIC", EVERY_WIDTH, (64, 256), probabilities)
unary("TANH", EVERY_WIDTH, (64, 256), signed_unit)
unary("SOFTMAX", EVERY_WIDTH, (40, 11), probabilities, table="Softmax", beta=0.8)
unary("L2_NORMALIZATION", FLOAT_AND_8_BIT, (9, 5), signed_unit, table="L2Norm")
unary("LEAKY_RELU", FLOAT_AND_8_BIT, table="LeakyRelu", alpha=0.2)
unary("GELU", [FLOAT, INT8], table="Gelu", approximate=False)
unary("GELU", [FLOAT], table="Gelu", approximate=True)
unary("LOGICAL_NOT", [BOOL])
unary("LOCAL_RESPONSE_NORMALIZATION", [FLOAT], IMAGE, table="LocalResponseNormalization", radius=1, bias=2.0, alpha=0.5, beta=0.75)
on_one_input("QUANTIZE", [FLOAT, UINT8, INT16], (99,), to=(np.int8, 0.05, 3))
on_one_input("DEQUANTIZE", [INT8, UINT8, INT16], (99,), to=FLOAT)
on_one_input("CAST", [FLOAT, INT64, BOOL], (99,), to=INT32)
on_one_input("CAST", [INT32, BOOL], (99,), label="-to-float", to=FLOAT)
on_one_input("CAST", [INT32], (99,), label="-wraps", to=(np.uint8, 0, 0))

for name in ("ADD", "SUB", "MUL"):
    binary(name, [*EVERY_WIDTH, INT32, INT64])
for name in ("MAXIMUM", "MINIMUM"):
    binary(name, [*EVERY_WIDTH, INT64], shapes=((2, 1, 3, 1, 2), (4, 3, 1, 1)))
for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
    binary(name, [FLOAT, INT32])
for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    binary(name, [FLOAT, INT64, INT8], to=BOOL)
binary("SQUARED_DIFFERENCE", [FLOAT, INT8, INT32])
binary("PRELU", FLOAT_AND_8_BIT, shapes=(IMAGE, (1, 1, 3)))
binary("LOGICAL_AND", [BOOL])
binary("LOGICAL_OR", [BOOL])
case("ADD_N", [FLOAT], lambda n, k: n.op("ADD_N", *(n.input((3, 5), k) for _ in range(3))))
case("SELECT", [FLOAT, INT8], lambda n, k: n.op("SELECT", n.input((4,), BOOL), n.input((4, 4), k), n.input((4, 4), k), to=k))
case("SELECT_V2", [FLOAT, INT64], lambda n, k: n.op("SELECT_V2", n.input((4,), BOOL), n.input((4, 4), k), n.input((), k), to=k))

case("CONV_2D", EVERY_WIDTH, lambda n, k: n.conv(n.input(IMAGE, k), (5, 2, 3, 3), stride=2, activation=3))
case("CONV_2D-grouped", [FLOAT, INT8], lambda n, k: n.conv(n.input((1, 5, 4, 6), k), (9, 3, 3, 2)))
case("DEPTHWISE", EVERY_WIDTH, lambda n, k: n.depthwise(n.input(IMAGE, k), (2, 3, 6), dilation=2, padding=VALID))
for per_channel in (False, True):
    case(f"CONV_2D-hybrid-{per_channel}", [FLOAT], lambda n, k, each=per_channel: n.conv(n.input(IMAGE), (5, 3, 3, 3), hybrid=True, per_channel=each))
case("DEPTHWISE-hybrid", [FLOAT], lambda n, k: n.depthwise(n.input(IMAGE), (3, 3, 3), hybrid=True))


def fully_connected(n, kind, hybrid=False, per_channel=False, **options):
    x = n.input((2, 3, 21), kind)
    weights, bias = n.weights(x, (6, 21), hybrid=hybrid, per_channel=per_channel)
    return n.op("FULLY_CONNECTED", x, weights, None if options else bias, table="FullyConnected", **options)


def transposed(n, kind, padding, size, stride, extents):
    x = n.input((2, 4, 3, 5), kind)
    weights, bias = n.weights(x, (6, *size, 5))
    options = {"padding": padding, "strideH": stride[0], "strideW": stride[1]}
    return n.op("TRANSPOSE_CONV", [2, *extents, 6], weights, x, bias, to=kind, table="TransposeConv", **options)


def matmul(n, kind, shapes, **options):
    wider = (kind[0], kind[1] * 12, kind[2])
    return n.op("BATCH_MATMUL", n.input(shapes[0], kind), n.input(shapes[1], (*kind[:2], 0)), to=wider, table="BatchMatMul", **options)


case("FULLY_CONNECTED", EVERY_WIDTH, fully_connected)
case("FULLY_CONNECTED-keeps-dims", [FLOAT], lambda n, k: fully_connected(n, k, keepNumDims=True))
case("FULLY_CONNECTED-per-channel", [INT8], lambda n, k: fully_connected(n, k, per_channel=True))
case("FULLY_CONNECTED-hybrid", [FLOAT], lambda n, k: fully_connected(n, k, hybrid=True))
case("FULLY_CONNECTED-hybrid-asymmetric", [FLOAT], lambda n, k: fully_connected(n, k, True, asymmetricQuantizeInputs=True))
case("TRANSPOSE_CONV-same", EVERY_WIDTH, lambda n, k: transposed(n, k, SAME, (3, 4), (2, 2), (8, 5)))
case("TRANSPOSE_CONV-valid", [FLOAT], lambda n, k: transposed(n, k, VALID, (2, 3), (3, 1), (11, 5)))
case("BATCH_MATMUL", [FLOAT, INT8, INT16], lambda n, k: matmul(n, k, [(2, 1, 3, 7), (3, 7, 5)]))
case("BATCH_MATMUL-shared", [FLOAT], lambda n, k: matmul(n, k, [(2, 7, 3), (5, 7)], adjX=True, adjY=True))
for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
    case(name, EVERY_WIDTH, lambda n, k, name=name: n.pool(name, n.input(IMAGE, k), (3, 2), 2))
case("L2_POOL_2D", [FLOAT], lambda n, k: n.pool("L2_POOL_2D", n.input(IMAGE), (5, 5), padding=VALID))

for name, kinds in {
    "MEAN": EVERY_WIDTH,
    "SUM": [FLOAT, INT8, INT32],
    "REDUCE_PROD": [FLOAT],
    "REDUCE_MAX": [FLOAT, INT8, INT64],
    "REDUCE_MIN": [FLOAT, UINT8],
    "REDUCE_ANY": [BOOL],
    "REDUCE_ALL": [BOOL],
}.items():
    on_one_input(name, kinds, (2, 3, 1, 4, 2), [-1, 1, 1], table="Reducer")
on_one_input("SUM", [FLOAT], (5, 40), 1, label="-scalar-axis", table="Reducer", keepDims=True)
on_one_input("MEAN", [FLOAT], (5, 4), [0, 1], label="-to-scalar", table="Reducer")
case("CUMSUM", [INT32], lambda n, k: n.op("CUMSUM", n.input((2, 5), k, range(-3, 7)), -1, table="Cumsum"))
case("CUMSUM-backwards", [INT64], lambda n, k: n.op("CUMSUM", n.input((4, 2), k, range(8)), 0, table="Cumsum", exclusive=True, reverse=True))
on_one_input("ARG_MAX", [FLOAT, UINT8, INT32], (3, 400, 2), 1, to=INT64, table="ArgMax", outputType=4)
on_one_input("ARG_MIN", [FLOAT, INT8], (6, 5), [-1], to=INT32, table="ArgMin", outputType=2)
case("TOPK_V2", [FLOAT, UINT8], lambda n, k: n.op("TOPK_V2", n.input((2, 3, 90), k), 7, to=[k, INT32]))

MOVED = [FLOAT, INT8]
on_one_input("RESHAPE", [INT64], (3, 4), label="-by-option", table="Reshape", newShape=[2, -1])
on_one_input("SQUEEZE", [FLOAT], (1, 3, 1, 1), table="Squeeze", squeezeDims=[0, -1])
on_one_input("EXPAND_DIMS", [BOOL], (3, 2), -1)
on_one_input("TRANSPOSE", MOVED, (2, 3, 1, 4, 2), [4, 0, 3, 1, 2])
on_one_input("TILE", MOVED, (2, 1, 3), [2, 3, 4])
on_one_input("BROADCAST_TO", [FLOAT], (3, 1), [2, 3, 4])
on_one_input("SLICE", MOVED, (4, 5, 8), [1, 0, 4], [2, -1, 4])
on_one_input("REVERSE_V2", MOVED, (3, 4, 5), [1])
on_one_input("PAD", [*MOVED, INT16], (2, 3), [[1, 0], [2, 1]])
on_one_input("PADV2", [FLOAT], (2, 3), [[1, 0], [2, 1]], 7.5)
on_one_input("SPACE_TO_DEPTH", MOVED, (2, 4, 6, 3), table="SpaceToDepth", blockSize=2)
on_one_input("DEPTH_TO_SPACE", MOVED, (2, 2, 3, 18), table="DepthToSpace", blockSize=3)
on_one_input("SPACE_TO_BATCH_ND", MOVED, (2, 3, 5, 2), [2, 3], [[1, 0], [2, 2]])
on_one_input("SPACE_TO_BATCH_ND", [FLOAT], (2, 5, 3), [2], [[0, 1]], label="-1d")
on_one_input("BATCH_TO_SPACE_ND", MOVED, (12, 2, 3, 2), [2, 3], [[1, 0], [2, 1]])
on_one_input("SHAPE", [FLOAT], IMAGE, to=INT32, table="Shape", outType=2)
on_one_input("RANK", [FLOAT], IMAGE, to=INT32)
for mode in (0, 1):
    on_one_input("MIRROR_PAD", MOVED, (3, 4), [[2, 0], [1, 3]], label=f"-{mode}", table="MirrorPad", mode=mode)
for corners, centres in ((False, False), (True, False), (False, True)):
    options = {"label": f"-{corners}-{centres}", "alignCorners": corners, "halfPixelCenters": centres}
    on_one_input("RESIZE_BILINEAR", EVERY_WIDTH, (2, 5, 7, 2), [12, 4], table="ResizeBilinear", **options)
    on_one_input("RESIZE_NEAREST_NEIGHBOR", [FLOAT], (2, 5, 7, 2), [12, 4], table="ResizeNearestNeighbor", **options)
for label, bounds, masks in (
    ("-backwards", ([3, -1, 0], [0, 0, 9], [-2, -1, 3]), {"endMask": 2}),
    ("-shrinks", ([1, -2], [2, 0], [1, 1]), {"shrinkAxisMask": 2, "beginMask": 1}),
    ("-ellipsis", ([0, 0, 1], [0, 0, 5], [1, 1, 2]), {"ellipsisMask": 2, "newAxisMask": 1}),
    ("-offset", ([1, 2, 3], [2, 2, 2], [1, 1, 1]), {"offset": True}),
    ("-empty", ([2, 0, 0], [2, 5, 6], [1, 1, 1]), {}),
):
    on_one_input("STRIDED_SLICE", [FLOAT], (4, 5, 6), *bounds, label=label, table="StridedSlice", **masks)
case("CONCATENATION", [UINT8], lambda n, k: n.op("CONCATENATION", n.input((9, 3), k), n.input((9, 5), (np.uint8, 0.07, 9)), table="Concatenation", axis=-1))
case("PACK", MOVED, lambda n, k: n.op("PACK", n.input((2, 3), k), n.input((2, 3), k), table="Pack", valuesCount=2, axis=-1))
case("UNPACK", MOVED, lambda n, k: n.op("UNPACK", n.input((2, 3, 4), k), count=3, table="Unpack", num=3, axis=1))
case("SPLIT", MOVED, lambda n, k: n.op("SPLIT", 1, n.input((2, 6), k), to=k, count=3, table="Split", numSplits=3))
case("SPLIT_V", MOVED, lambda n, k: n.op("SPLIT_V", n.input((2, 7), k), [2, -1, 0], -1, count=3, table="SplitV", numSplits=3))
case("FILL", [FLOAT, INT64], lambda n, k: n.op("FILL", [2, 3], n.input((), k), to=k))
case("GATHER", MOVED, lambda n, k: n.op("GATHER", n.input((3, 5, 4), k), n.input((2, 2), INT64, [4, 0, 4, 1]), table="Gather", axis=1))
case("GATHER-batched", [FLOAT], lambda n, k: n.op("GATHER", n.input((2, 3, 5), k), n.input((2, 2), INT32, [4, 0, 2, 1]), table="Gather", axis=2, batchDims=1))
case("DYNAMIC_UPDATE_SLICE", MOVED, lambda n, k: n.op("DYNAMIC_UPDATE_SLICE", n.input((3, 5, 4), k), n.input((1, 2, 4), k), n.input((3,), INT32, [-1, 4, 2])))
case("DYNAMIC_UPDATE_SLICE-int64", [FLOAT], lambda n, k: n.op("DYNAMIC_UPDATE_SLICE", n.input((3, 5), k), n.input((2, 2), k), n.input((2,), INT64, [7, 2])))
case("GATHER_ND", MOVED, lambda n, k: n.op("GATHER_ND", n.input((3, 5, 4), k), n.input((3, 2), INT32, [2, 4, 0, 0, 1, 3])))
case("EMBEDDING_LOOKUP", [FLOAT, (np.int8, 0.1, 0)], lambda n, k: n.op("EMBEDDING_LOOKUP", n.input((3,), INT32, [4, 0, 4]), n.constant(noise((5, 6), k[0]), k), to=FLOAT))
case("HASHTABLE_LOOKUP", [FLOAT], lambda n, k: n.op("HASHTABLE_LOOKUP", n.input((3,), INT32, [9, 5, -2]), [-2, 4, 9], noise((3, 2)), to=[FLOAT, (np.uint8, 0, 0)]))
unary("LOG_SOFTMAX", [INT8, UINT8], to=lambda kind: (kind[0], 1 / 16, np.iinfo(kind[0]).max))

case("CUMSUM-exclusive", [FLOAT], lambda n, k: n.op("CUMSUM", n.input((2, 4, 3)), 1, table="Cumsum", exclusive=True))
case("SIGN", [FLOAT], lambda n, k: n.op("SIGN", n.input((6,), k, [-np.inf, -2, -0.0, 0, 1e-30, np.nan])))
case("SIGN", [INT32], lambda n, k: n.op("SIGN", n.input((4,), k, [-(2**31), -1, 0, 7])))
case("ATAN2", [FLOAT], lambda n, k: n.op("ATAN2", n.input((6,), k, [0, -0.0, 0, 1, -3, np.inf]), n.input((6,), k, [-1, -1, 0, 0, 2, -np.inf])))
on_one_input("ZEROS_LIKE", [FLOAT, INT64], (2, 3))
case("RANGE", [FLOAT], lambda n, k: n.binary("ADD", n.op("RANGE", 1.5, -2000.0, -0.1), n.input(())))
case("RANGE", [INT32, INT64], lambda n, k: n.op("RANGE", n.input((), k, -3), n.input((), k, 8), n.constant(3, k)))
case("BROADCAST_ARGS", [INT64], lambda n, k: n.op("BROADCAST_ARGS", n.input((2,), k, [1, 4]), n.input((3,), k, [2, 3, 1])))
case("ONE_HOT", [FLOAT], lambda n, k: n.op("ONE_HOT", n.input((2, 2), INT32, [0, 4, -1, 5]), 5, 2.5, -1.0, to=k, table="OneHot", axis=-1))
case("ONE_HOT", [INT8, BOOL], lambda n, k: n.op("ONE_HOT", n.input((2, 2), INT64, [1, 2, 2**32, 0]), [3], n.input((), k, 1), n.constant([0], k), to=k, table="OneHot", axis=1))


def spectrum(n, shape, lengths):
    return n.op("RFFT2D", n.input(shape), lengths, to=COMPLEX)


def polar(n, kind):
    bins = n.op("RESHAPE", spectrum(n, (5, 1, 50), [1, 64]), [5, 33])
    return [n.op("COMPLEX_ABS", bins, to=kind), n.op("ATAN2", n.op("IMAG", bins, to=kind), n.op("REAL", bins, to=kind))]


def parts(n, bins):
    return [n.op(name, bins, to=FLOAT) for name in ("REAL", "IMAG")]


case("RFFT2D-frames", [FLOAT], polar)
case("RFFT2D-cropped", [FLOAT], lambda n, k: parts(n, spectrum(n, (2, 3, 11), [4, 8])))
case("RFFT2D-long", [FLOAT], lambda n, k: n.op("IMAG", spectrum(n, (2, 7000), [1, 8192]), to=k))


def ids(n, shape, low, high):
    return n.input(shape, INT32, noise(shape, np.uint16).astype(int) % (high - low) + low)


case("WHERE", [BOOL], lambda n, k: n.op("WHERE", n.input((3, 1, 50), k), to=INT64))
case("WHERE", [FLOAT], lambda n, k: n.op("WHERE", n.input((4,), k, [-0.0, np.nan, 0, 2]), to=INT64))
case("SCATTER_ND", [FLOAT, INT8, BOOL], lambda n, k: n.op("SCATTER_ND", ids(n, (4, 5, 2), 0, 3), n.input((4, 5, 2), k), [3, 4, 2], to=k))
case("SCATTER_ND-whole", [FLOAT, INT8], lambda n, k: n.op("SCATTER_ND", n.input((3, 0), INT32), n.input((3, 4, 2), k), [4, 2], to=k))
case("SEGMENT_SUM", [FLOAT], lambda n, k: n.op("SEGMENT_SUM", n.input((5, 2), k), n.input((5,), INT32, [0, 0, 1, 2, 2])))
case("SEGMENT_SUM-stored", [INT32], lambda n, k: n.op("SEGMENT_SUM", n.input((3,), k), [0, 1, 1]))
for name, kind in (("SUM", FLOAT), ("PROD", INT32), ("MAX", FLOAT), ("MIN", INT32)):
    case(f"UNSORTED_SEGMENT_{name}", [kind], lambda n, k, name=name: n.op(f"UNSORTED_SEGMENT_{name}", n.input((4, 5, 2), k), ids(n, (4, 5), -1, 5), 6))


def volume_options(padding, stride, dilation):
    steps = {f"stride{axis}": each for axis, each in zip("DHW", stride, strict=True)}
    gaps = {f"dilation{axis}Factor": each for axis, each in zip("DHW", dilation, strict=True)}
    return {"table": "Conv3D", "to": FLOAT, "padding": padding, **steps, **gaps}


case("CONV_3D-same", [FLOAT], lambda n, k: n.op("CONV_3D", n.input((2, 5, 4, 6, 3)), noise((3, 2, 3, 3, 4)), noise((4,)), fusedActivationFunction=1, **volume_options(SAME, (2, 1, 2), (1, 2, 1))))
case("CONV_3D-valid", [FLOAT], lambda n, k: n.op("CONV_3D", n.input((1, 6, 4, 3, 2)), n.input((2, 2, 3, 2, 3)), None, **volume_options(VALID, (1, 2, 1), (3, 1, 1))))
case("CONV_3D_TRANSPOSE-same", [FLOAT], lambda n, k: n.op("CONV_3D_TRANSPOSE", [2, 5, 4, 6, 4], noise((3, 2, 3, 4, 3)), n.input((2, 3, 4, 3, 3)), noise((4,)), fusedActivationFunction=1, **volume_options(SAME, (2, 1, 2), (1, 2, 1))))
case("CONV_3D_TRANSPOSE-valid", [FLOAT], lambda n, k: n.op("CONV_3D_TRANSPOSE", [1, 9, 5, 3, 2], noise((2, 2, 3, 2, 3)), n.input((1, 2, 2, 1, 3)), None, **volume_options(VALID, (3, 2, 1), (4, 1, 1))))


def suppression(n, limit, *thresholds):
    """Corners come in any order, and one box has no area, so that LiteRT chooses it repeatedly."""
    inputs = n.input((150, 4)), n.input((150,))
    n.arrays[0][np.argsort(n.arrays[1])[-40]] = 1
    kinds = [INT32, FLOAT, INT32] if len(thresholds) == 3 else [INT32, INT32]
    return n.op(f"NON_MAX_SUPPRESSION_V{len(kinds) + 2}", *inputs, limit, *thresholds, to=kinds)


case("NON_MAX_SUPPRESSION_V4", [FLOAT], lambda n, k: suppression(n, 200, 0.2, 0.1))
case("NON_MAX_SUPPRESSION_V5", [FLOAT], lambda n, k: suppression(n, 30, 1.0, 0.0, 0.25))
