"""Operators that combine many elements: pools, reductions and normalizations."""

import math

import numpy as np

from nndriver.errors import require
from nndriver.model.types import OperandType, Shape
from nndriver.operators.attributes import (
    LocalResponse,
    Normalization,
    Reduce,
    RunningSum,
    Softmax,
    Top,
)
from nndriver.operators.declaration import (
    ACTIVATION,
    BOOL8,
    F32,
    FLOATS,
    FLOATS_AND_QUANT8,
    I32,
    I64,
    NCHW,
    PLAIN_INTEGERS,
    QI16,
    QUANT8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    at_least_rank_one,
    fixed_output_range,
    flag,
    float_scalar,
    index_tensor,
    integer,
    keeps_quantization,
    keeps_quantization_in_hal,
    listed,
    resolve_axis,
    single,
    uniform,
    with_optional,
)
from nndriver.operators.windows import PADDINGS, STRIDES, slide

_LAST_AXIS = Parameter("axis", default=-1)
_ORDERED = (*FLOATS_AND_QUANT8, QI16, BOOL8, *(k for k in PLAIN_INTEGERS if k is not I64))
_ASYMMETRIC_INT16 = OperandType.TENSOR_QUANT16_ASYMM_SIGNED
_NORMALIZATION = ("gamma", "beta", "epsilon")
_FILTER_SIZE = (Parameter("filter_width", minimum=1), Parameter("filter_height", minimum=1))


def _infer_pool(call: Call) -> Inferred:
    batch, *image, channels = call.shape()
    size = call.parameters["filter_height"], call.parameters["filter_width"]
    window, positions = slide(call, size, is_pool=True)
    for axis in range(2):
        last_start = (positions[axis] - 1) * window.stride[axis] - window.before[axis]
        require(
            window.before[axis] < window.size[axis] and last_start < image[axis],
            "the padding is so wide that a window lies wholly outside the image",
        )
    return Inferred(((batch, *positions, channels),), window)


def _pool(name: str, kinds: tuple[OperandType, ...]) -> Operator:
    return Operator(
        name=name,
        signatures=tuple(
            signature
            for padding in PADDINGS
            for signature in with_optional(
                (Data("input", rank=4), *padding, *STRIDES, *_FILTER_SIZE, ACTIVATION), (NCHW,)
            )
        ),
        types=uniform(kinds, 2),
        extended_types=((QI16, QI16),) if kinds != FLOATS else (),
        check_quantization=keeps_quantization,
        infer=_infer_pool,
    )


def _reduced(call: Call, axes: set[int], keep: bool) -> Shape:
    kept = [1 if a in axes else n for a, n in enumerate(call.shape()) if keep or a not in axes]
    return at_least_rank_one(call, tuple(kept))


def _infer_reduction(call: Call) -> Inferred:
    rank = len(call.shape())  # Of a scalar, LiteRT does not look at the axes.
    axes = {resolve_axis(axis, rank) for axis in listed(call.parameters["axes"]) if rank}
    shape = _reduced(call, axes, call.parameters["keep_dimensions"] > 0)
    return Inferred((shape,), Reduce(tuple(sorted(axes))))


def _infer_mean(call: Call) -> Inferred:
    inferred = _infer_reduction(call)
    empty_result = inferred.shapes and 0 in inferred.shapes[0]
    require(
        call.extended or 0 not in call.shape() or empty_result, "the mean of nothing is undefined"
    )
    return inferred


def _reduction(
    name: str, kinds: tuple[OperandType, ...], extended: tuple[OperandType, ...]
) -> Operator:
    return Operator(
        name=name,
        signatures=((Data("input"), index_tensor("axes"), flag("keep_dimensions")),),
        extended_signatures=(
            (Data("input"), index_tensor("axes", rank=None), flag("keep_dimensions")),
        ),
        types=uniform(kinds, 2),
        extended_types=uniform(extended, 2),
        max_rank=4,
        check_quantization=keeps_quantization_in_hal
        if name == "REDUCE_SUM"
        else keeps_quantization,
        infer=_infer_reduction,
    )


def _infer_position(call: Call) -> Inferred:
    axis = resolve_axis(single(call, "axis"), len(call.shape()))
    require(call.shape()[axis] > 0, f"axis {axis} is empty")
    return Inferred((_reduced(call, {axis}, keep=False),), Reduce((axis,)))


def _position_of_extreme(name: str) -> Operator:
    scalar, tensor = integer("axis")
    return Operator(
        name=name,
        signatures=((Data("input"), scalar),),
        extended_signatures=((Data("input"), tensor),),
        types=tuple((kind, I32) for kind in (*FLOATS_AND_QUANT8, I32)),
        extended_types=tuple((kind, index) for kind in _ORDERED for index in (I32, I64)),
        infer=_infer_position,
    )


def _infer_running_sum(call: Call) -> Inferred:
    axis = resolve_axis(single(call, "axis"), len(call.shape()))
    options = RunningSum(axis, call.parameters["exclusive"], call.parameters["reverse"])
    return Inferred((call.shape(),), options)


def _infer_top(call: Call) -> Inferred:
    shape, count = call.shape(), single(call, "k")
    require(shape and 0 <= count <= shape[-1], f"k is {count}, which the last dimension lacks")
    return Inferred(((*shape[:-1], count),) * 2, Top(later_first=not call.extended))


def _infer_l2_normalization(call: Call) -> Inferred:
    shape = call.shape()
    return Inferred((shape,), Reduce((resolve_axis(call.parameters["axis"], len(shape)),)))


def _infer_local_response(call: Call) -> Inferred:
    axis = resolve_axis(call.parameters["axis"], len(call.shape()))
    numbers = (call.parameters[name] for name in ("radius", "bias", "alpha", "beta"))
    return Inferred((call.shape(),), LocalResponse(axis, *numbers))


def _infer_instance_normalization(call: Call) -> Inferred:
    return Inferred((call.shape(),), Normalization(*(call.parameters[n] for n in _NORMALIZATION)))


def _infer_softmax(call: Call) -> Inferred:
    shape, beta = call.shape(), call.parameters["beta"]
    require(0 < beta < math.inf, f"beta must be above 0, not {beta}")
    return Inferred((shape,), Softmax(resolve_axis(call.parameters["axis"], len(shape)), beta))


def _check_log_softmax(call: Call) -> None:
    output = call.outputs[0]
    if output.type.is_quantized:
        highest = np.iinfo(output.type.dtype).max
        require(
            (output.scale, output.zero_point) == (1 / 16, highest),
            f"the output needs scale 1/16 and zero point {highest}",
        )


OPERATORS = (
    _pool("AVERAGE_POOL_2D", FLOATS_AND_QUANT8),
    _pool("MAX_POOL_2D", FLOATS_AND_QUANT8),
    _pool("L2_POOL_2D", FLOATS),
    Operator(
        name="MEAN",
        signatures=((Data("input"), index_tensor("axes"), Parameter("keep_dimensions")),),
        extended_signatures=(
            (Data("input"), index_tensor("axes", rank=None), Parameter("keep_dimensions")),
        ),
        types=uniform(FLOATS_AND_QUANT8, 2),
        extended_types=uniform((QI16, I32, I64), 2),
        max_rank=4,
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_mean,
    ),
    Operator(
        name="SOFTMAX",
        signatures=with_optional((Data("input"), float_scalar("beta")), (_LAST_AXIS,)),
        types=uniform(FLOATS_AND_QUANT8, 2),
        extended_types=((QI16, QI16), *((kind, _ASYMMETRIC_INT16) for kind in QUANT8)),
        max_rank=4,
        check_quantization=fixed_output_range(1 / 256, 0),
        infer=_infer_softmax,
    ),
    _reduction("REDUCE_SUM", FLOATS, (*QUANT8, QI16, I32, I64)),
    _reduction("REDUCE_PROD", FLOATS, (I32, I64)),
    _reduction("REDUCE_MAX", FLOATS_AND_QUANT8, (QI16, *PLAIN_INTEGERS)),
    _reduction("REDUCE_MIN", FLOATS_AND_QUANT8, (QI16, *PLAIN_INTEGERS)),
    _reduction("REDUCE_ANY", (BOOL8,), ()),
    _reduction("REDUCE_ALL", (BOOL8,), ()),
    _position_of_extreme("ARGMAX"),
    _position_of_extreme("ARGMIN"),
    Operator(
        name="CUMSUM",
        signatures=((Data("input"), integer("axis")[1], flag("exclusive"), flag("reverse")),),
        types=(),
        extended_types=uniform((F32, I32, I64), 2),
        infer=_infer_running_sum,
    ),
    Operator(
        name="TOPK_V2",
        signatures=((Data("input"), integer("k")[0]),),
        extended_signatures=((Data("input"), integer("k")[1]),),
        types=tuple((kind, kind, I32) for kind in (*FLOATS_AND_QUANT8, I32)),
        extended_types=tuple((kind, kind, I32) for kind in (*_ORDERED, I64)),
        output_counts=(2,),
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_top,
    ),
    Operator(
        name="LOG_SOFTMAX",
        signatures=((Data("input"), float_scalar("beta"), Parameter("axis")),),
        types=uniform(FLOATS, 2),
        extended_types=uniform(QUANT8, 2),
        check_quantization=_check_log_softmax,
        infer=_infer_softmax,
    ),
    Operator(
        name="L2_NORMALIZATION",
        signatures=with_optional((Data("input"),), (_LAST_AXIS,)),
        types=uniform(FLOATS_AND_QUANT8, 2),
        max_rank=4,
        check_quantization=fixed_output_range(1 / 128, 128),
        infer=_infer_l2_normalization,
    ),
    Operator(
        name="INSTANCE_NORMALIZATION",
        signatures=((Data("input", rank=4), *map(float_scalar, _NORMALIZATION), NCHW),),
        types=uniform(FLOATS, 2),
        infer=_infer_instance_normalization,
    ),
    Operator(
        name="LOCAL_RESPONSE_NORMALIZATION",
        signatures=with_optional(
            (
                Data("input"),
                Parameter("radius", minimum=0),
                *map(float_scalar, ("bias", "alpha", "beta")),
            ),
            (_LAST_AXIS,),
        ),
        types=uniform(FLOATS, 2),
        max_rank=4,
        infer=_infer_local_response,
    ),
)
