"""Operators that reshape, reorder, join and repeat elements without computing on them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product

from nndriver.errors import require
from nndriver.model.types import OperandType, shape_text
from nndriver.operators.attributes import Axis, Transpose
from nndriver.operators.declaration import (
    C64,
    EVERY_TENSOR,
    F16,
    F32,
    FLOATS_AND_QUANT8,
    I32,
    I64,
    PER_CHANNEL,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    at_least_rank_one,
    index_tensor,
    integer,
    keeps_quantization,
    keeps_quantization_in_hal,
    resolve_axis,
    same_shape,
    single,
    uniform,
)

INPUT = Data("input")
WITH_INT32 = (*FLOATS_AND_QUANT8, I32)


def mover(
    name: str,
    infer: Callable[[Call], Inferred],
    *signatures: Signature,
    extended: Signature | None = None,
    kinds: tuple[OperandType, ...] = FLOATS_AND_QUANT8,
    max_rank: int | None = None,
    lowers_to: str | None = None,
) -> Operator:
    """An operator whose outputs hold its input's stored elements. Extended, it takes any type."""
    spectra = (C64,) if (lowers_to or name) == "RESHAPE" else ()
    return Operator(
        name=name,
        lowers_to=lowers_to,
        signatures=signatures,
        extended_signatures=(extended,) if extended else (),
        types=uniform(kinds, 2),
        extended_types=uniform(EVERY_TENSOR + spectra, 2),
        max_rank=max_rank,
        check_quantization=keeps_quantization_in_hal,
        infer=infer,
    )


def _nonzero_product(extents: Iterable[int]) -> int:
    return math.prod(extent for extent in extents if extent > 0)


def _infer_reshape(call: Call) -> Inferred:
    count, wanted = math.prod(call.shape()), call.parameters["shape"]
    require(
        wanted.count(-1) <= 1 and min(wanted, default=0) >= -1,
        f"the shape {wanted} may have one -1 and no other negative extent",
    )
    fixed = math.prod(extent for extent in wanted if extent != -1)
    # Where both sides are empty, their other extents decide, as in LiteRT.
    free = count // fixed if fixed else _nonzero_product(call.shape()) // _nonzero_product(wanted)
    shape = tuple(free if extent == -1 else extent for extent in wanted)
    require(math.prod(shape) == count, f"{shape_text(call.shape())} cannot be reshaped to {wanted}")
    return Inferred((shape,))


def _infer_squeeze(call: Call) -> Inferred:
    shape = call.shape()
    ones = {axis for axis, extent in enumerate(shape) if extent == 1}
    axes = {resolve_axis(axis, len(shape)) for axis in call.parameters["axes"]} or ones
    require(axes <= ones, f"axes {sorted(axes)} of {shape_text(shape)} are not all of extent 1")
    kept = tuple(extent for axis, extent in enumerate(shape) if axis not in axes)
    return Inferred((at_least_rank_one(call, kept),))


def _infer_expand_dims(call: Call) -> Inferred:
    shape = call.shape()
    axis = resolve_axis(single(call, "axis"), len(shape) + 1)
    return Inferred(((*shape[:axis], 1, *shape[axis:]),))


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
    first = call.shape() or (1,)  # LiteRT joins scalars into a vector.
    axis = resolve_axis(call.parameters["axis"], len(first))
    shapes = [call.shape(position) or (1,) for position in range(len(call.inputs))]
    for shape in shapes:
        require(
            len(shape) == len(first)
            and (shape[:axis], shape[axis + 1 :]) == (first[:axis], first[axis + 1 :]),
            f"shapes {shape_text(first)} and {shape_text(shape)} may differ only on axis {axis}",
        )
    total = sum(shape[axis] for shape in shapes)
    return Inferred(((*first[:axis], total, *first[axis + 1 :]),), Axis(axis))


def _infer_pack(call: Call) -> Inferred:
    shape = call.shape()
    require(all(each.shape == shape for each in call.inputs), "its inputs must have one shape")
    axis = resolve_axis(call.parameters["axis"], len(shape) + 1)
    return Inferred(((*shape[:axis], len(call.inputs), *shape[axis:]),), Axis(axis))


def _infer_tile(call: Call) -> Inferred:
    shape, multiples = call.shape(), call.parameters["multiples"]
    require(
        len(multiples) == len(shape) and min(multiples, default=0) >= 0,
        f"the multiples {multiples} do not fit a shape of {shape_text(shape)}",
    )
    return Inferred((tuple(n * times for n, times in zip(shape, multiples, strict=True)),))


def _infer_broadcast(call: Call) -> Inferred:
    shape, wanted = call.shape(), tuple(call.parameters["shape"])
    require(
        len(shape) <= len(wanted)
        and min(wanted, default=0) >= 0
        and all(n in (1, m) for n, m in zip(shape[::-1], wanted[::-1], strict=False)),
        f"{shape_text(shape)} cannot be broadcast to {list(wanted)}",
    )
    return Inferred((wanted,))


_AXIS, _AXIS_TENSOR = integer("axis")
_PARTS = Data("input", repeated=True)
_SCALAR_TO_TENSOR = (
    (OperandType.FLOAT32, F32),
    (OperandType.FLOAT16, F16),
    (OperandType.INT32, I32),
)

OPERATORS = (
    mover("RESHAPE", _infer_reshape, (INPUT, index_tensor("shape")), kinds=WITH_INT32, max_rank=4),
    mover("IDENTITY", same_shape, (INPUT,), kinds=(), lowers_to="RESHAPE"),
    mover(
        "SQUEEZE",
        _infer_squeeze,
        (INPUT, index_tensor("axes", default=())),
        max_rank=4,
        lowers_to="RESHAPE",
    ),
    mover(
        "EXPAND_DIMS",
        _infer_expand_dims,
        (INPUT, _AXIS),
        extended=(INPUT, _AXIS_TENSOR),
        kinds=WITH_INT32,
        lowers_to="RESHAPE",
    ),
    mover(
        "TRANSPOSE", _infer_transpose, (INPUT, index_tensor("permutation", default=())), max_rank=4
    ),
    mover("TILE", _infer_tile, (INPUT, index_tensor("multiples")), kinds=WITH_INT32),
    mover("BROADCAST_TO", _infer_broadcast, (INPUT, index_tensor("shape")), kinds=()),
    replace(
        mover("FILL", _infer_broadcast, (index_tensor("shape"), Data("value", rank=0))),
        lowers_to="BROADCAST_TO",
        types=_SCALAR_TO_TENSOR,
    ),
    replace(
        mover("PACK", _infer_pack, (_AXIS, _PARTS), kinds=WITH_INT32),
        check_quantization=keeps_quantization,
    ),
    Operator(
        name="CONCATENATION",
        signatures=((_PARTS, Parameter("axis")),),
        types=uniform(FLOATS_AND_QUANT8, 2),
        extended_types=uniform(EVERY_TENSOR, 2),
        max_rank=4,
        infer=_infer_concatenation,
    ),
    Operator(
        name="SHAPE",
        signatures=((INPUT,),),
        types=(),
        extended_types=tuple(product((*EVERY_TENSOR, C64), (I32, I64))),
        reads_only_shapes=True,
        infer=lambda call: Inferred(((len(call.shape()),),)),
    ),
    Operator(
        name="RANK",
        signatures=((INPUT,),),
        types=tuple((kind, OperandType.INT32) for kind in (*EVERY_TENSOR, PER_CHANNEL)),
        extended_types=tuple((kind, I32) for kind in EVERY_TENSOR),
        reads_only_shapes=True,
        infer=lambda call: Inferred(((),)),
    ),
)
