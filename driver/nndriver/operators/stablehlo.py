"""The operators that LiteRT has from StableHLO, as that specification defines them.

They work on stored values, whatever a tensor's quantization is.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nndriver.errors import require
from nndriver.model.types import OperandType, Shape, shape_text
from nndriver.operators.attributes import IndexedWindows, SlidingFold, Spacing
from nndriver.operators.declaration import (
    EVERY_TENSOR,
    F32,
    I32,
    I64,
    PLAIN_INTEGERS,
    QI16,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    index_tensor,
    uniform,
)
from nndriver.operators.elementwise import TWO_INPUTS, infer_pairs
from nndriver.operators.generators import BYTES, NUMBERS

FOLDS = ("ADD", "MUL", "MINIMUM", "MAXIMUM", "REPLACE")
"""By the value of a `fold` parameter. Only a scatter replaces."""

_FILLED = (Data("input"), Data("value"))
_WINDOW = ("sizes", "strides", "dilations")
_MARGINS = ("before", "after", "between")
_MAPPING = ("window_axes", "dropped_axes", "index_map")
_VECTOR_AXIS = Parameter("vector_axis", minimum=0)
_SLIDING_FOLD = Parameter("fold", choices=(0, 1, 2, 3))
_ANY_FOLD = Parameter("fold", choices=(*range(len(FOLDS)),))
_INDEXING = (Data("input"), Data("indexes"))
_INDEXED = tuple((kind, index, kind) for kind in EVERY_TENSOR for index in (I32, I64))
_SHIFTED = (OperandType.TENSOR_INT8, OperandType.TENSOR_INT16, I32)
_FOLDED = uniform((*NUMBERS, *BYTES, QI16, OperandType.TENSOR_INT16), 1)


def _for_each_axis(call: Call, name: str, least: float = -math.inf) -> tuple[int, ...]:
    values, rank = tuple(call.parameters[name]), len(call.shape())
    require(len(values) == rank, f"{name} must have {rank} numbers, not {list(values)}")
    require(min(values, default=least) >= least, f"{name} must be at least {least}")
    return values


def spaced_shape(shape: Shape, spacing: Spacing) -> Shape:
    margins = zip(shape, spacing.before, spacing.after, spacing.between, strict=True)
    return tuple(before + n + max(n - 1, 0) * gap + after for n, before, after, gap in margins)


def _spaced(call: Call, spacing: Spacing) -> Shape:
    require(math.prod(call.shape(1)) == 1, "its value must be a single element")
    shape = spaced_shape(call.shape(), spacing)
    require(min(shape, default=0) >= 0, f"it crops more than {shape_text(call.shape())} has")
    return shape


def _spacing(call: Call) -> Spacing:
    before, after = (_for_each_axis(call, name) for name in _MARGINS[:2])
    return Spacing(before, after, _for_each_axis(call, "between", 0))


def _infer_pad(call: Call) -> Inferred:
    """If it crops an axis away, LiteRT empties them all."""
    shape = spaced_shape(call.shape(), spacing := _spacing(call))
    is_empty = min(shape, default=1) <= 0
    return Inferred(((0,) * len(shape) if is_empty else _spaced(call, spacing),), spacing)


def _infer_dilate(call: Call) -> Inferred:
    gaps = tuple(each - 1 for each in _for_each_axis(call, "dilations", 1))
    spacing = Spacing((0,) * len(gaps), (0,) * len(gaps), gaps)
    return Inferred((_spaced(call, spacing),), spacing)


def _infer_sliding_fold(call: Call) -> Inferred:
    require(call.shape(), "its input must not be a scalar")
    zeros = (0,) * len(call.shape())
    spacing = _spacing(call) if "before" in call.parameters else Spacing(zeros, zeros, zeros)
    sizes, strides, dilations = (_for_each_axis(call, name, 1) for name in _WINDOW)
    axes = zip(_spaced(call, spacing), sizes, strides, dilations, strict=True)
    shape = tuple(max((n - (size - 1) * gap - 1) // step + 1, 0) for n, size, step, gap in axes)
    fold = FOLDS[call.parameters["fold"]]
    return Inferred((shape,), SlidingFold(fold, sizes, strides, dilations, spacing))


def _are_axes(axes: Sequence[int], rank: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)


def _windows(call: Call) -> tuple[IndexedWindows, Shape]:
    """Also gives the shape of the indexes, without the axis of their vectors."""
    window_axes, dropped, index_map = (tuple(call.parameters[name]) for name in _MAPPING)
    shape, indexes, axis = call.shape(), call.shape(1), call.parameters["vector_axis"]
    batch = (*indexes[:axis], *indexes[axis + 1 :])
    require(
        (*indexes, 1)[axis : axis + 1] == (len(index_map),)
        and _are_axes(index_map, len(shape))
        and _are_axes(dropped, len(shape))
        and _are_axes(window_axes, len(batch) + len(window_axes))
        and list(window_axes) == sorted(window_axes)
        and len(window_axes) + len(dropped) == len(shape),
        f"its axes do not fit {shape_text(shape)} with indexes of {shape_text(indexes)}",
    )
    return IndexedWindows(window_axes, dropped, index_map, axis), batch


def _infer_gather(call: Call) -> Inferred:
    (windows, batch), sizes = _windows(call), _for_each_axis(call, "sizes", 0)
    require(
        all(size <= extent for size, extent in zip(sizes, call.shape(), strict=True))
        and all(sizes[axis] == 1 for axis in windows.dropped_axes),
        f"slices of {list(sizes)} do not fit {shape_text(call.shape())}",
    )
    shape, kept = list(batch), (n for a, n in enumerate(sizes) if a not in windows.dropped_axes)
    for axis, size in zip(windows.window_axes, kept, strict=True):
        shape.insert(axis, size)
    return Inferred((tuple(shape),), windows)


def _infer_scatter(call: Call) -> Inferred:
    (windows, batch), updates = _windows(call), call.shape(2)
    require(
        len(updates) == len(batch) + len(windows.window_axes)
        and batch == tuple(n for axis, n in enumerate(updates) if axis not in windows.window_axes),
        f"updates of {shape_text(updates)} do not fit indexes of {shape_text(call.shape(1))}",
    )
    fold = FOLDS[call.parameters["fold"]]
    require(fold == "REPLACE" or call.outputs[0].type in (F32, I32), f"it cannot {fold} this type")
    return Inferred((call.shape(),), replace(windows, fold=fold))


def _vectors(*names: str) -> Signature:
    return tuple(map(index_tensor, names))


OPERATORS = tuple(
    Operator(name=name, signatures=(signature,), types=(), extended_types=types, infer=infer)
    for name, signature, types, infer in (
        ("STABLEHLO_AND", TWO_INPUTS, uniform(PLAIN_INTEGERS, 1), infer_pairs),
        ("STABLEHLO_SHIFT_LEFT", TWO_INPUTS, uniform(_SHIFTED, 1), infer_pairs),
        ("STABLEHLO_PAD", (*_FILLED, *_vectors(*_MARGINS)), uniform(EVERY_TENSOR, 1), _infer_pad),
        ("DILATE", (*_FILLED, *_vectors("dilations")), uniform(EVERY_TENSOR, 1), _infer_dilate),
        (
            "REDUCE_WINDOW",
            (*_FILLED, *_vectors(*_WINDOW), _SLIDING_FOLD),
            _FOLDED,
            _infer_sliding_fold,
        ),
        (
            "STABLEHLO_REDUCE_WINDOW",
            (*_FILLED, *_vectors(*_WINDOW, *_MARGINS), _SLIDING_FOLD),
            _FOLDED,
            _infer_sliding_fold,
        ),
        (
            "STABLEHLO_GATHER",
            (*_INDEXING, *_vectors(*_MAPPING, "sizes"), _VECTOR_AXIS),
            _INDEXED,
            _infer_gather,
        ),
        (
            "STABLEHLO_SCATTER",
            (*_INDEXING, Data("updates"), *_vectors(*_MAPPING), _VECTOR_AXIS, _ANY_FOLD),
            _INDEXED,
            _infer_scatter,
        ),
    )
)
