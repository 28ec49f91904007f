"""Operators that LiteRT accepts and then gets wrong. A file with one is taken apart.

For some of them LiteRT's shapes are not the validator's, so it could also write out of bounds.
"""

import math
from collections.abc import Callable
from typing import Any

from nndriver.errors import require
from nndriver.formats.tflite.reader import integers, type_name
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.operators.elementwise import COMPARISONS


def litert_misreads(source: SourceOperator) -> bool:
    test = _TESTS.get(source.name)
    if test is None:
        return False
    indexes = (*source.input_tensors, *source.output_tensors)
    tensors = [source.scope.tensor(index) for index in indexes if index != -1]
    return len(tensors) > 2 and test(source, tensors)


def check_opaque(source: SourceOperator) -> None:
    """Refuses what only LiteRT could run, if it would take the result's shape from stray memory."""
    given = source.input_tensors
    if source.name != "STRIDED_SLICE" or len(given) != 4 or -1 in given:
        return
    options = source.options("StridedSlice")
    data, _, end, _ = (integers(source.scope.tensor(index).shape) for index in given)
    entries = math.prod(end)
    added = options.newAxisMask & ~options.ellipsisMask & (1 << min(max(entries, 0), 32)) - 1
    require(
        not options.offset or entries >= len(data) + added.bit_count(),
        "only LiteRT slices this type, and with an offset it needs an end for every axis",
    )


def _quantization(tensor: Any) -> tuple[float, int]:
    """The first scale and zero point, or zeros."""
    given = tensor.quantization
    if given is None or given.scale is None or not len(given.scale):
        return 0.0, 0
    return float(given.scale[0]), next(iter(integers(given.zeroPoint)), 0)


def _has_wide_parameters(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT reads them as int32."""
    return any(type_name(each) == "INT64" for each in tensors[1:-1])


def _transposes_oddly(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT leaves the transpose of a scalar unwritten."""
    return _has_wide_parameters(source, tensors) or integers(tensors[1].shape) == (0,)


def _has_unequal_scales(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT copies the stored values, except when it joins uint8."""
    if (source.name, type_name(tensors[0])) == ("CONCATENATION", "UINT8"):
        return False
    scale, zero_point = _quantization(tensors[-1])
    others = (_quantization(each) for each in tensors if each.type == tensors[-1].type)
    return not all(math.isclose(s, scale, rel_tol=1e-5) and z == zero_point for s, z in others)


def _selects_oddly(source: SourceOperator, tensors: list[Any]) -> bool:
    """For one element, LiteRT keeps whatever shape the file states."""
    *given, stated = shapes = [integers(each.shape) for each in tensors]
    rank = len(given[1]) if source.name == "SELECT" else max(map(len, given))
    is_stale = all(math.prod(shape) == 1 for shape in shapes) and len(stated) != rank
    return is_stale or _has_unequal_scales(source, tensors)


def _has_no_scale(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT takes plain narrow integers for quantized ones with a scale of 0."""
    return type_name(tensors[0]) in ("INT8", "UINT8", "INT16") and not _quantization(tensors[0])[0]


def _compares_stored_values(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT ignores the scales of int16 operands."""
    is_wide = type_name(tensors[0]) == "INT16"
    return _has_no_scale(source, tensors) or (is_wide and _has_unequal_scales(source, tensors[:2]))


def _has_wide_slopes(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT reads an int16 PRELU's slopes as int8."""
    return type_name(tensors[1]) == "INT16"


def _is_quantized(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT's DIV gives any value for a quotient that is far under one step."""
    return bool(_quantization(tensors[0])[0])


def _has_asymmetric_weights(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT ignores the zero point of signed weights."""
    return type_name(tensors[1]) == "INT8" and bool(_quantization(tensors[1])[1])


def _reads_nothing(source: SourceOperator, tensors: list[Any]) -> bool:
    """XNNPACK's extreme of nothing is infinite, unlike that of LiteRT's own kernels."""
    return 0 in integers(tensors[0].shape)


def _may_transform_columns(source: SourceOperator, tensors: list[Any]) -> bool:
    """With a second length of 1, LiteRT transforms nothing and makes up imaginary parts."""
    return bytes(source.scope.file.stored_bytes(tensors[1])[4:8]) in (b"", b"\1\0\0\0")


def _slices_oddly(source: SourceOperator, tensors: list[Any]) -> bool:
    """LiteRT's shape and its copy disagree, or it gives an axis to an ellipsis of none."""
    options, scope, given = source.options("StridedSlice"), source.scope, source.input_tensors
    if len(given) != 4 or -1 in given:
        return False
    rank, entries = len(integers(tensors[0].shape)), math.prod(integers(tensors[1].shape))
    unusual = options.ellipsisMask | options.newAxisMask
    if options.ellipsisMask and entries - unusual.bit_count() >= rank:
        return True
    if options.offset and (unusual or options.endMask or entries != rank):
        return True
    if options.offset and scope.is_stored(given[1]):
        return True
    if not (options.shrinkAxisMask and scope.is_stored(given[3])):
        return False
    strides = scope.file.stored_bytes(tensors[3])[: 4 * entries].cast("i")
    return any(step < 0 and options.shrinkAxisMask >> at & 1 for at, step in enumerate(strides))


_TESTS: dict[str, Callable[[SourceOperator, list[Any]], bool]] = {
    **dict.fromkeys(("RESHAPE", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), _has_wide_parameters),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "CONCATENATION"), _has_unequal_scales),
    **dict.fromkeys(("SELECT", "SELECT_V2"), _selects_oddly),
    **dict.fromkeys(COMPARISONS, _compares_stored_values),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), _has_asymmetric_weights),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), _reads_nothing),
    "DIV": _is_quantized,
    "MUL": _has_no_scale,
    "PRELU": _has_wide_slopes,
    "RFFT2D": _may_transform_columns,
    "STRIDED_SLICE": _slices_oddly,
    "TRANSPOSE": _transposes_oddly,
}
