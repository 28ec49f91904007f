"""Operators that combine many elements: pools, means and softmax."""

import math

from nndriver.errors import require
from nndriver.model.types import OperandType
from nndriver.operators.attributes import Reduce, Softmax
from nndriver.operators.declaration import (
    ACTIVATION,
    FLOATS,
    FLOATS_AND_QUANT8,
    NCHW,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    fixed_output_range,
    float_scalar,
    index_tensor,
    keeps_quantization,
    keeps_quantization_in_hal,
    resolve_axis,
    uniform,
    with_optional,
)
from nndriver.operators.windows import PADDINGS, STRIDES, slide

_FILTER_SIZE = (Parameter("filter_width", minimum=1), Parameter("filter_height", minimum=1))


def _infer_pool(call: Call) -> Inferred:
    batch, *image, channels = call.shape()
    window, positions = slide(
        call, (call.parameters["filter_height"], call.parameters["filter_width"])
    )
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
        check_quantization=keeps_quantization,
        infer=_infer_pool,
    )


def _infer_reduction(call: Call) -> Inferred:
    shape, listed = call.shape(), call.parameters["axes"]
    axes = {resolve_axis(a, len(shape)) for a in (listed if isinstance(listed, list) else [listed])}
    if call.parameters["keep_dimensions"] > 0:
        result = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    else:
        result = tuple(extent for axis, extent in enumerate(shape) if axis not in axes)
    if not result and not call.extended:  # The HAL has no tensors of rank 0.
        result = (1,)
    return Inferred((result,), Reduce(tuple(sorted(axes))))


def _infer_mean(call: Call) -> Inferred:
    inferred = _infer_reduction(call)
    require(0 not in call.shape() or 0 in inferred.shapes[0], "the mean of nothing is undefined")
    return inferred


def _infer_softmax(call: Call) -> Inferred:
    shape, beta = call.shape(), call.parameters["beta"]
    require(0 < beta < math.inf, f"beta must be above 0, not {beta}")
    return Inferred((shape,), Softmax(resolve_axis(call.parameters["axis"], len(shape)), beta))


OPERATORS = (
    _pool("AVERAGE_POOL_2D", FLOATS_AND_QUANT8),
    _pool("MAX_POOL_2D", FLOATS_AND_QUANT8),
    _pool("L2_POOL_2D", FLOATS),
    Operator(
        name="MEAN",
        signatures=((Data("input"), index_tensor("axes"), Parameter("keep_dimensions")),),
        extended_signatures=(
            (Data("input"), index_tensor("axes", rank=0), Parameter("keep_dimensions")),
        ),
        types=uniform(FLOATS_AND_QUANT8, 2),
        max_rank=4,
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_mean,
    ),
    Operator(
        name="SOFTMAX",
        signatures=with_optional(
            (Data("input"), float_scalar("beta")), (Parameter("axis", default=-1),)
        ),
        types=uniform(FLOATS_AND_QUANT8, 2),
        max_rank=4,
        check_quantization=fixed_output_range(1 / 256, 0),
        infer=_infer_softmax,
    ),
)
