"""Operators whose data decides where each element goes: scatters, segments and WHERE."""

from nndriver.errors import require
from nndriver.model.types import OperandType, shape_text
from nndriver.operators.declaration import (
    F32,
    I32,
    I64,
    Call,
    Data,
    Inferred,
    Operator,
    index_tensor,
    single,
)
from nndriver.operators.generators import BYTES, NUMBERS

UNSORTED_SEGMENTS = tuple(f"UNSORTED_SEGMENT_{fold}" for fold in ("SUM", "PROD", "MAX", "MIN"))
BAD_SEGMENTS = "the segment ids must start at 0, and rise by at most 1 at a time"

_SEGMENT_TYPES = tuple((kind, I32, kind) for kind in (F32, I32))


def _infer_where(call: Call) -> Inferred:
    shape = call.shape()
    require(shape, "the condition must not be a scalar")
    return Inferred(((0, len(shape)),) if 0 in shape else None)


def _infer_scatter(call: Call) -> Inferred:
    indexes, updates, shape = call.shape(), call.shape(1), tuple(call.parameters["shape"])
    require(
        indexes
        and updates
        and indexes[-1] <= len(shape)
        and min(shape, default=0) >= 0
        and updates == (*indexes[:-1], *shape[indexes[-1] :]),
        f"indexes of {shape_text(indexes)} and updates of {shape_text(updates)} "
        f"do not fit a shape of {list(shape)}",
    )
    return Inferred((shape,))


def _check_ids(call: Call) -> None:
    data, ids = call.shape(), call.shape(1)
    require(
        data[: len(ids)] == ids,
        f"the shape of the ids, {shape_text(ids)}, is not the start of {shape_text(data)}",
    )


def _infer_sorted_segments(call: Call) -> Inferred:
    _check_ids(call)
    return Inferred(None if call.shape()[0] else (call.shape(),))


def _infer_segments(call: Call) -> Inferred:
    _check_ids(call)
    count = single(call, "count")
    require(count >= 0, f"the count must be at least 0, not {count}")
    return Inferred(((count, *call.shape()[len(call.shape(1)) :]),))


OPERATORS = (
    Operator(
        name="WHERE",
        signatures=((Data("condition"),),),
        types=(),
        extended_types=tuple((kind, I64) for kind in (*NUMBERS, *BYTES, OperandType.TENSOR_UINT32)),
        runs_alone=True,
        infer=_infer_where,
    ),
    Operator(
        name="SCATTER_ND",
        signatures=((Data("indexes"), Data("updates"), index_tensor("shape")),),
        types=(),
        extended_types=tuple((I32, kind) for kind in NUMBERS + BYTES),
        infer=_infer_scatter,
    ),
    Operator(
        name="SEGMENT_SUM",
        signatures=((Data("input"), Data("ids", rank=1)),),
        types=(),
        extended_types=_SEGMENT_TYPES,
        runs_alone=True,
        infer=_infer_sorted_segments,
    ),
    *(
        Operator(
            name=name,
            signatures=((Data("input"), Data("ids"), index_tensor("count", rank=None)),),
            types=(),
            extended_types=_SEGMENT_TYPES,
            infer=_infer_segments,
        )
        for name in UNSORTED_SEGMENTS
    ),
)
