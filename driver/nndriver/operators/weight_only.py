"""Operators on float data and constant narrow weights, which stay as they are stored.

They have names of their own, so that a backend that takes FULLY_CONNECTED never gets such weights.
"""

from nndriver.errors import require
from nndriver.model.narrow import Encoding
from nndriver.model.types import Lifetime, shape_text
from nndriver.operators.attributes import NarrowWeights
from nndriver.operators.convolution import dense_shape
from nndriver.operators.declaration import (
    ACTIVATION,
    F32,
    FLOATS,
    I32,
    I64,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    flag,
)

_ENCODINGS = {each.code: each for each in Encoding}
_CONTAINERS = tuple(dict.fromkeys(each.container for each in Encoding))


def _check_constant(call: Call) -> None:
    lifetimes = (each.lifetime for each in call.inputs[1:4])
    require(
        all(each.is_constant or each is Lifetime.NO_VALUE for each in lifetimes),
        "the weights, scales and zero points must be constants",
    )


def _narrow_weights(call: Call) -> NarrowWeights:
    encoding, depth = _ENCODINGS[call.parameters["encoding"]], call.parameters["depth"]
    weights, scales, zero_points = call.inputs[1:4]
    rows, columns = call.shape(1)
    require(
        weights.type is encoding.container and columns == encoding.columns(depth) and rows > 0,
        f"rows of {depth} {encoding.name} weights need a {encoding.container.name} with "
        f"{encoding.columns(depth)} columns, not a {weights.type.name} {shape_text(weights.shape)}",
    )
    if scales.shape is None:
        require(encoding.is_float, f"{encoding.name} weights need scales")
    else:
        require(not encoding.is_float, f"{encoding.name} weights take no scales")
        require(
            scales.shape[0] == rows and scales.shape[1] > 0 and depth % scales.shape[1] == 0,
            f"scales of {shape_text(scales.shape)} do not divide {rows} rows of {depth} weights",
        )
    require(zero_points.shape in (None, scales.shape), "the zero points need the scales' shape")
    return NarrowWeights(encoding, depth, call.parameters.get("may_round_data", False))


def _infer_fully_connected(call: Call) -> Inferred:
    options = _narrow_weights(call)
    return Inferred((dense_shape(call, call.shape(1)[0], options.depth),), options)


def _infer_gather(call: Call) -> Inferred:
    options = _narrow_weights(call)
    return Inferred(((*call.shape(), options.depth),), options)


_WEIGHTS = (
    Data("weights", rank=2),
    *(Data(name, rank=2, optional=True) for name in ("scales", "zero_points")),
)
_LAYOUT = (Parameter("encoding", choices=tuple(_ENCODINGS)), Parameter("depth", minimum=1))
_BIAS = Data("bias", rank=1, optional=True)
_PRODUCT: Signature = (
    Data("input"),
    *_WEIGHTS,
    _BIAS,
    *_LAYOUT,
    ACTIVATION,
    flag("keep_dimensions"),
)
_WEIGHT_TYPES = tuple((kind, scales, scales) for kind in _CONTAINERS for scales in FLOATS)

OPERATORS = (
    Operator(
        name="WEIGHT_ONLY_FULLY_CONNECTED",
        signatures=(_PRODUCT, (*_PRODUCT, flag("may_round_data"))),
        types=(),
        extended_types=tuple((F32, *row, F32) for row in _WEIGHT_TYPES),
        check_quantization=_check_constant,
        infer=_infer_fully_connected,
    ),
    Operator(
        name="WEIGHT_ONLY_GATHER",
        signatures=((Data("indexes"), *_WEIGHTS, *_LAYOUT),),
        types=(),
        extended_types=tuple((index, *row, F32) for index in (I32, I64) for row in _WEIGHT_TYPES),
        check_quantization=_check_constant,
        infer=_infer_gather,
    ),
)
