"""The layers of transformers. A backend may take each whole, or else gets its decomposition."""

import math

from nndriver.errors import require
from nndriver.model.types import shape_text
from nndriver.operators.attributes import Attention, Norm
from nndriver.operators.declaration import (
    EVERY_TENSOR,
    F32,
    I32,
    Call,
    Data,
    Inferred,
    Operator,
    float_scalar,
    keeps_quantization,
    with_optional,
)


def _infer_norm(call: Call) -> Inferred:
    shape, epsilon = call.shape(), call.parameters["epsilon"]
    require(shape, "the input needs a rank of 1 or more")
    require(0 <= epsilon < math.inf, f"epsilon must be finite and not negative, but is {epsilon}")
    for name, operand in zip(("gain", "bias"), call.inputs[1:], strict=False):
        require(
            operand.shape in (None, shape[-1:]),
            f"the {name} has shape {shape_text(operand.shape)}, but rows have {shape[-1]} elements",
        )
    return Inferred((shape,), Norm(epsilon))


def _infer_attention(call: Call) -> Inferred:
    queries, keys, values, mask = call.shape(), call.shape(1), call.shape(2), call.inputs[3].shape
    (batch, length, heads, depth), (_, span, groups, _) = queries, keys
    require(
        keys == (batch, span, groups, depth)
        and values[:3] == keys[:3]
        and min(span, groups, depth) > 0
        and heads % groups == 0,
        f"queries of {shape_text(queries)} do not fit keys of {shape_text(keys)} "
        f"and values of {shape_text(values)}",
    )
    scores = (batch, heads, length, span)
    require(
        mask is None or all(given in (1, full) for given, full in zip(mask, scores, strict=True)),
        f"a mask of {shape_text(mask)} does not broadcast to {shape_text(scores)}",
    )
    options = Attention(call.parameters["scale"], call.parameters["logit_cap"])
    require(
        math.isfinite(options.scale) and 0 <= options.logit_cap < math.inf,
        "the scale and the logit cap must be finite, and the cap not negative",
    )
    return Inferred(((batch, length, heads, values[3]),), options)


def _infer_update(call: Call) -> Inferred:
    shape, update, starts = (call.shape(position) for position in range(3))
    require(
        len(update) == len(shape) and all(a <= b for a, b in zip(update, shape, strict=True)),
        f"an update of {shape_text(update)} does not fit in {shape_text(shape)}",
    )
    require(starts == (len(shape),), f"it needs {len(shape)} starts, not {shape_text(starts)}")
    return Inferred((shape,))


_GAIN, _BIAS = (Data(name, rank=1, optional=True) for name in ("gain", "bias"))
_ATTENDED = tuple(Data(name, rank=4) for name in ("queries", "keys", "values"))

OPERATORS = (
    Operator(
        name="RMS_NORM",
        signatures=((Data("input"), _GAIN, float_scalar("epsilon")),),
        types=(),
        extended_types=((F32,),),
        infer=_infer_norm,
    ),
    Operator(
        name="LAYER_NORM",
        signatures=((Data("input"), _GAIN, _BIAS, float_scalar("epsilon")),),
        types=(),
        extended_types=((F32,),),
        infer=_infer_norm,
    ),
    Operator(
        name="ATTENTION",
        signatures=with_optional(
            (*_ATTENDED, Data("mask", rank=4, optional=True), float_scalar("scale")),
            (float_scalar("logit_cap", default=0.0),),
        ),
        types=(),
        extended_types=((F32,),),
        infer=_infer_attention,
    ),
    Operator(
        name="DYNAMIC_UPDATE_SLICE",
        signatures=((Data("operand"), Data("update"), Data("starts", rank=1)),),
        types=(),
        extended_types=tuple((kind, kind, I32, kind) for kind in EVERY_TENSOR),
        check_quantization=keeps_quantization,
        infer=_infer_update,
    ),
)
