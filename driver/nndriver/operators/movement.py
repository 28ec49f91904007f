"""Operators that move elements without computing on them."""

import math

import numpy as np

from nndriver.errors import require
from nndriver.model.types import OperandType, shape_text
from nndriver.operators.attributes import Axis, Blocks, Pad, Transpose
from nndriver.operators.declaration import (
    EVERY_TENSOR,
    FLOATS_AND_QUANT8,
    I32,
    NCHW,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    index_tensor,
    keeps_quantization,
    keeps_quantization_in_hal,
    resolve_axis,
    same_shape,
    uniform,
    with_optional,
)

_TYPES = uniform(FLOATS_AND_QUANT8, 2)
_EVERY_TYPE = uniform(EVERY_TENSOR, 2)


def _infer_reshape(call: Call) -> Inferred:
    count, wanted = math.prod(call.shape()), call.parameters["shape"]
    require(
        wanted.count(-1) <= 1 and min(wanted, default=0) >= -1,
        f"the shape {wanted} may have one -1 and no other negative extent",
    )
    fixed = math.prod(extent for extent in wanted if extent != -1)
    shape = tuple(count // max(fixed, 1) if extent == -1 else extent for extent in wanted)
    require(math.prod(shape) == count, f"{shape_text(call.shape())} cannot be reshaped to {wanted}")
    return Inferred((shape,))


def _infer_transpose(call: Call) -> Inferred:
    shape = call.shape()
    given = call.parameters["permutation"] or range(len(shape))[::-1]
    order = tuple(resolve_axis(axis, len(shape)) if call.extended else axis for axis in given)
    require(
        sorted(order) == list(range(len(shape))),
        f"{list(given)} is not a permutation of {len(shape)} axes",
    )
    return Inferred((tuple(shape[axis] for axis in order),), Transpose(order))


def _infer_concatenation(call: Call) -> Inferred:
    first = call.shape()
    axis = resolve_axis(call.parameters["axis"], len(first))
    shapes = [call.shape(position) for position in range(len(call.inputs))]
    for shape in shapes:
        require(
            len(shape) == len(first)
            and (shape[:axis], shape[axis + 1 :]) == (first[:axis], first[axis + 1 :]),
            f"shapes {shape_text(first)} and {shape_text(shape)} may differ only on axis {axis}",
        )
    total = sum(shape[axis] for shape in shapes)
    return Inferred(((*first[:axis], total, *first[axis + 1 :]),), Axis(axis))


def margins(call: Call, name: str, count: int) -> list[list[int]]:
    """A parameter that has a [before, after] pair for each of `count` axes."""
    pairs: list[list[int]] = call.parameters[name]
    require(
        len(pairs) == count and all(len(pair) == 2 and min(pair) >= 0 for pair in pairs),
        f"{name} must be {count} pairs of numbers that are not negative, not {pairs}",
    )
    return pairs


def _infer_pad(call: Call) -> Inferred:
    shape, kind = call.shape(), call.inputs[0].type
    pairs = margins(call, "paddings", len(shape))
    value = call.parameters.get("value")
    if value is not None and kind.is_quantized:
        limits = np.iinfo(kind.dtype)
        require(limits.min <= value <= limits.max, f"the pad value {value} is not a {kind.dtype}")
    if len(call.inputs) > 1:
        require(math.prod(call.shape(1)) == 1, "the pad value must be a single element")
    result = tuple(extent + sum(pair) for extent, pair in zip(shape, pairs, strict=True))
    return Inferred((result,), Pad(tuple(before for before, _ in pairs), value))


def _infer_space_to_depth(call: Call) -> Inferred:
    batch, height, width, depth = call.shape()
    block = call.parameters["block_size"]
    require(
        height % block == width % block == 0,
        f"block size {block} does not divide the height {height} and the width {width}",
    )
    shape = (batch, height // block, width // block, depth * block * block)
    return Inferred((shape,), Blocks((block, block)))


def _infer_batch_to_space(call: Call) -> Inferred:
    batch, *rest = call.shape()
    block = call.parameters["block_shape"]
    require(
        len(block) == 2 or (call.extended and 0 < len(block) <= len(rest)),
        f"the block shape {block} needs one size for each spatial axis",
    )
    require(
        min(block) >= 1 and batch % math.prod(block) == 0,
        f"the block shape {block} does not divide the batch of {batch}",
    )
    crops = (
        margins(call, "crops", len(block)) if call.parameters["crops"] else [[0, 0]] * len(block)
    )
    space = [rest[axis] * size - sum(crops[axis]) for axis, size in enumerate(block)]
    require(min(space) >= 0, f"the crops {crops} are larger than the image")
    shape = (batch // math.prod(block), *space, *rest[len(block) :])
    return Inferred((shape,), Blocks(tuple(block), tuple(before for before, _ in crops)))


_PADDINGS = index_tensor("paddings", rank=2)
_SCALARS = (OperandType.FLOAT32, OperandType.FLOAT16, OperandType.INT32)
_BLOCK_SHAPE = index_tensor("block_shape")

OPERATORS = (
    Operator(
        name="RESHAPE",
        signatures=((Data("input"), index_tensor("shape")),),
        types=(*_TYPES, (I32, I32)),
        extended_types=_EVERY_TYPE,
        max_rank=4,
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_reshape,
    ),
    Operator(
        name="IDENTITY",
        lowers_to="RESHAPE",
        signatures=((Data("input"),),),
        types=(),
        extended_types=_EVERY_TYPE,
        infer=same_shape,
    ),
    Operator(
        name="TRANSPOSE",
        signatures=((Data("input"), index_tensor("permutation", default=())),),
        types=_TYPES,
        extended_types=_EVERY_TYPE,
        max_rank=4,
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_transpose,
    ),
    Operator(
        name="CONCATENATION",
        signatures=((Data("input", repeated=True), Parameter("axis")),),
        types=_TYPES,
        extended_types=_EVERY_TYPE,
        max_rank=4,
        infer=_infer_concatenation,
    ),
    Operator(
        name="PAD",
        signatures=((Data("input"), _PADDINGS),),
        types=_TYPES,
        extended_types=_EVERY_TYPE,
        max_rank=4,
        check_quantization=keeps_quantization,
        infer=_infer_pad,
    ),
    Operator(
        name="PAD_V2",
        lowers_to="PAD",
        signatures=((Data("input"), _PADDINGS, Parameter("value", _SCALARS)),),
        extended_signatures=((Data("input"), _PADDINGS, Data("value")),),
        types=_TYPES,
        extended_types=uniform(EVERY_TENSOR, 3),
        max_rank=4,
        check_quantization=keeps_quantization,
        infer=_infer_pad,
    ),
    Operator(
        name="SPACE_TO_DEPTH",
        signatures=with_optional(
            (Data("input", rank=4), Parameter("block_size", minimum=1)), (NCHW,)
        ),
        types=_TYPES,
        extended_types=_EVERY_TYPE,
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_space_to_depth,
    ),
    Operator(
        name="BATCH_TO_SPACE_ND",
        signatures=with_optional((Data("input", rank=4), _BLOCK_SHAPE), (NCHW,)),
        extended_signatures=(
            (Data("input"), _BLOCK_SHAPE, NCHW, index_tensor("crops", rank=2, default=())),
        ),
        types=_TYPES,
        extended_types=_EVERY_TYPE,
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_batch_to_space,
    ),
)
