"""Operators that pick elements out: slices, splits and lookups."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nndriver.errors import require
from nndriver.model.types import OperandType, Shape, shape_text
from nndriver.operators.attributes import Axis, Gather, Slice
from nndriver.operators.declaration import (
    EVERY_TENSOR,
    F32,
    I32,
    I64,
    PER_CHANNEL,
    QI8,
    QU8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    at_least_rank_one,
    flag,
    index_tensor,
    integer,
    keeps_quantization,
    keeps_quantization_in_hal,
    listed,
    resolve_axis,
    single,
)
from nndriver.operators.movement import INPUT, WITH_INT32, mover


def _slice_of(ranges: Sequence[range]) -> Slice:
    return Slice(
        tuple(each.start if each else 0 for each in ranges),
        tuple(each.step if len(each) > 1 else 1 for each in ranges),
        tuple(len(each) for each in ranges),
    )


def _infer_slice(call: Call) -> Inferred:
    shape, begin, size = call.shape(), call.parameters["begin"], call.parameters["size"]
    fault = f"begin {begin} and size {size} do not fit a shape of {shape_text(shape)}"
    require(len(begin) == len(size) == len(shape), fault)
    ranges = []
    for extent, start, count in zip(shape, begin, size, strict=True):
        stop = extent if count == -1 else start + count
        require(0 <= start <= stop <= extent, fault)
        ranges.append(range(start, stop))
    return Inferred((tuple(map(len, ranges)),), _slice_of(ranges))


def _infer_strided_slice(call: Call) -> Inferred:
    parameters, shape = call.parameters, call.shape()
    begin, end, strides = parameters["begin"], parameters["end"], parameters["strides"]
    require(len(begin) == len(end) == len(strides), "begin, end and strides must have one length")
    require(0 not in strides, "a stride must not be 0")

    def marked(mask: str, entry: int) -> bool:
        return bool(parameters[f"{mask}_mask"] >> entry & 1)

    entries = range(len(begin))
    ellipses = [entry for entry in entries if marked("ellipsis", entry)]
    plain = [entry for entry in entries if entry not in ellipses and not marked("new_axis", entry)]
    require(
        len(ellipses) <= 1
        and len(plain) <= len(shape)
        and (call.extended or len(plain) == len(shape)),
        f"{len(begin)} entries do not fit a shape of {shape_text(shape)}",
    )
    ranges: list[range] = []
    result: list[int] = []
    for entry in [*entries, *([] if ellipses else [None])]:
        if entry is None or entry in ellipses:
            whole = shape[len(ranges) :][: len(shape) - len(plain)]
            ranges += map(range, whole)
            result += whole
        elif entry not in plain:
            result.append(1)
        else:
            extent = shape[len(ranges)]
            start = None if marked("begin", entry) else begin[entry]
            stop = None if marked("end", entry) else end[entry]
            taken = range(extent)[start : stop : strides[entry]]
            if parameters["offset"] and stop is not None:
                # An end before the first element does not count from the last.
                stop += taken.start
                taken = range(extent)[start : stop if stop >= 0 else -extent - 1 : strides[entry]]
            if marked("shrink_axis", entry):
                require(
                    -extent <= (start or 0) < extent, f"index {start} is out of range for {extent}"
                )
                require(
                    call.extended or (len(taken) == 1 and strides[entry] > 0),
                    "a shrunk axis must keep one element",
                )
                taken = range((start or 0) % extent, extent)[:1]
            else:
                result.append(len(taken))
            ranges.append(taken)
    return Inferred((at_least_rank_one(call, tuple(result)),), _slice_of(ranges))


def _infer_reverse(call: Call) -> Inferred:
    shape = call.shape()
    axes = {resolve_axis(axis, len(shape)) for axis in listed(call.parameters["axes"])}
    ranges = [range(extent)[:: -1 if axis in axes else 1] for axis, extent in enumerate(shape)]
    return Inferred((shape,), _slice_of(ranges))


def _parts(shape: Shape, axis: int, sizes: Sequence[int]) -> Inferred:
    require(
        sum(sizes) == shape[axis] and min(sizes, default=0) >= 0,
        f"axis {axis} of {shape_text(shape)} cannot be split into {list(sizes)}",
    )
    return Inferred(tuple((*shape[:axis], n, *shape[axis + 1 :]) for n in sizes), Axis(axis))


def _infer_split(call: Call) -> Inferred:
    shape, count = call.shape(), call.parameters["count"]
    require(count == len(call.outputs), f"it has {len(call.outputs)} outputs, not {count}")
    axis = resolve_axis(single(call, "axis"), len(shape))
    return _parts(shape, axis, [shape[axis] // count] * count)


def _infer_split_by_sizes(call: Call) -> Inferred:
    shape, sizes = call.shape(), list(call.parameters["sizes"])
    axis = resolve_axis(single(call, "axis"), len(shape))
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = shape[axis] - sum(sizes) - 1
    return _parts(shape, axis, sizes)


def _infer_unpack(call: Call) -> Inferred:
    shape = call.shape()
    axis = resolve_axis(call.parameters["axis"], len(shape))
    require(shape[axis] == len(call.outputs), f"axis {axis} needs {shape[axis]} outputs")
    return Inferred(((*shape[:axis], *shape[axis + 1 :]),) * shape[axis], Axis(axis))


def _infer_gather(call: Call) -> Inferred:
    shape, indexes = call.shape(), call.shape(1)
    axis, batch = resolve_axis(call.parameters["axis"], len(shape)), call.parameters["batch_axes"]
    batch += len(indexes) if batch < 0 else 0
    require(
        0 <= batch <= min(axis, len(indexes)) and shape[:batch] == indexes[:batch],
        f"{shape_text(shape)} and {shape_text(indexes)} do not share {batch} batch axes",
    )
    require(shape[axis] or 0 in indexes, f"axis {axis} is empty")
    return Inferred(((*shape[:axis], *indexes[batch:], *shape[axis + 1 :]),), Gather(axis, batch))


def _infer_gather_nd(call: Call) -> Inferred:
    shape, indexes = call.shape(), call.shape(1)
    require(
        indexes and 0 < indexes[-1] <= len(shape) and (0 not in shape or 0 in indexes),
        f"indexes of {shape_text(indexes)} do not fit a shape of {shape_text(shape)}",
    )
    return Inferred(((*indexes[:-1], *shape[indexes[-1] :]),))


def _infer_lookup(call: Call) -> Inferred:
    lookups, values = call.shape(), call.shape(-1)
    require(values and (values[0] or (call.extended and 0 in lookups)), "it has no values")
    shape = (*lookups, *values[1:])
    if len(call.outputs) == 1:
        return Inferred((shape,))
    require(call.shape(1) == values[:1], "there must be one key for each row of the values")
    return Inferred((shape, lookups))


def _infer_set_row(call: Call) -> Inferred:
    shape, row, index = (call.shape(position) for position in range(3))
    require(
        shape and shape[0] and row == (1, *shape[1:]),
        f"{shape_text(row)} is no row of {shape_text(shape)}",
    )
    require(math.prod(index) == 1, f"it needs one index, not {shape_text(index)}")
    return Inferred((shape,))


_AXIS, _AXIS_TENSOR = integer("axis")
_COUNT = Parameter("count", minimum=1)
_STRIDED: Signature = (
    INPUT,
    *map(index_tensor, ("begin", "end", "strides")),
    *(Parameter(f"{name}_mask") for name in ("begin", "end", "shrink_axis")),
)
_MORE_MASKS = (Parameter("ellipsis_mask", default=0), Parameter("new_axis_mask", default=0))
_GATHER = (INPUT, _AXIS, Data("indexes"))
_INDEXED = tuple((kind, index, kind) for kind in EVERY_TENSOR for index in (I32, I64))
_LOOKUPS = Data("lookups", rank=1)

OPERATORS = (
    mover("SLICE", _infer_slice, (INPUT, *map(index_tensor, ("begin", "size"))), kinds=WITH_INT32),
    mover(
        "STRIDED_SLICE",
        _infer_strided_slice,
        _STRIDED,
        extended=(*_STRIDED, *_MORE_MASKS, flag("offset")),
        max_rank=4,
        lowers_to="SLICE",
    ),
    mover(
        "REVERSE",
        _infer_reverse,
        (INPUT, index_tensor("axes", rank=None)),
        kinds=WITH_INT32,
        max_rank=8,
        lowers_to="SLICE",
    ),
    *(
        replace(operator, output_counts=None, lowers_to="SPLIT")
        for operator in (
            mover(
                "SPLIT",
                _infer_split,
                (INPUT, _AXIS, _COUNT),
                extended=(INPUT, _AXIS_TENSOR, _COUNT),
                kinds=WITH_INT32,
            ),
            mover(
                "SPLIT_V",
                _infer_split_by_sizes,
                (INPUT, index_tensor("sizes"), _AXIS_TENSOR),
                kinds=(),
            ),
            mover("UNPACK", _infer_unpack, (INPUT, _AXIS), kinds=()),
        )
    ),
    Operator(
        name="GATHER",
        signatures=(_GATHER,),
        extended_signatures=((*_GATHER, Parameter("batch_axes", default=0)),),
        types=tuple((kind, I32, kind) for kind in WITH_INT32),
        extended_types=_INDEXED,
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_gather,
    ),
    Operator(
        name="GATHER_ND",
        signatures=((INPUT, Data("indexes")),),
        types=(),
        extended_types=_INDEXED,
        infer=_infer_gather_nd,
    ),
    Operator(
        name="EMBEDDING_LOOKUP",
        signatures=((_LOOKUPS, Data("values")),),
        types=tuple((I32, kind, kind) for kind in WITH_INT32),
        extended_types=(
            *((I32, kind, F32) for kind in (QI8, PER_CHANNEL)),
            *((I32, kind, kind) for kind in EVERY_TENSOR),
        ),
        check_quantization=keeps_quantization_in_hal,
        infer=_infer_lookup,
    ),
    Operator(
        name="HASHTABLE_LOOKUP",
        signatures=((_LOOKUPS, Data("keys", rank=1), Data("values")),),
        types=tuple((I32, I32, kind, kind, QU8) for kind in (F32, I32, QU8)),
        extended_types=tuple(
            (I32, I32, kind, kind, OperandType.TENSOR_UINT8) for kind in EVERY_TENSOR
        ),
        output_counts=(2,),
        check_quantization=lambda call: keeps_quantization_in_hal(
            replace(call, outputs=call.outputs[:1])
        ),
        infer=_infer_lookup,
    ),
    Operator(
        name="SET_ROW",
        signatures=((INPUT, Data("row"), Data("index")),),
        types=(),
        extended_types=tuple((kind, kind, I32, kind) for kind in EVERY_TENSOR),
        check_quantization=keeps_quantization,
        infer=_infer_set_row,
    ),
)
