"""Imports a known StableHLO composite as one operator, if its body computes just that operator.

The name only says what to look for: converters differ in what they put under it.
"""

import math
import struct
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from flatbuffers import flexbuffers

from nndriver.formats.tflite.formulas import Evaluator, Term, UnknownFormula, Value, fingerprint
from nndriver.formats.tflite.reader import NotModelled, integers, text
from nndriver.formats.tflite.scope import Scope, SourceOperator
from nndriver.model.types import Shape

_Attributes = Mapping[str, float]
_MAX_ATTRIBUTE_BYTES = 1024
_UNREADABLE = (struct.error, LookupError, TypeError, ValueError, AttributeError, OverflowError)


class _Match(NamedTuple):
    """The operation that a composite is."""

    kind: str
    data_count: int
    parameters: tuple[float, ...]
    shape: Shape


class Composites:
    """Recognizes the composites of one file. Equal layers have equal bodies, and cost one look."""

    def __init__(self) -> None:
        self._matches: dict[Hashable, _Match | None] = {}

    def emit(self, source: SourceOperator, body: Scope) -> bool:
        """Emits the composite as one operation, if it is one. Its inputs must have fixed shapes."""
        match, builder = self._match(source, body), source.builder
        if match is None:
            return False
        try:
            with builder.attempt():
                inputs = source.inputs(match.data_count) + builder.floats(*match.parameters)
                (output,) = source.outputs()
                # The body may mean something else at another shape, so any other is refused.
                builder.operands[output] = replace(source.operand(output), shape=match.shape)
                builder.emit(match.kind, inputs, [output])
        except NotModelled:
            return False
        return True

    def _match(self, source: SourceOperator, body: Scope) -> _Match | None:
        options = source.options("StableHLOComposite")
        recognize = _KNOWN.get(text(options.name))
        if recognize is None or len(source.output_tensors) != 1 or -1 in source.input_tensors:
            return None
        shapes = [integers(source.scope.tensor(index).shape) for index in source.input_tensors]
        inner = [integers(body.tensor(index).shape) for index in integers(body.source.inputs)]
        if not shapes or shapes != inner or not all(shape and min(shape) > 0 for shape in shapes):
            return None
        stored = options.compositeAttributes
        attributes = b"" if stored is None or len(stored) > _MAX_ATTRIBUTE_BYTES else bytes(stored)
        try:
            key = recognize, attributes, fingerprint(body)
            if key not in self._matches:
                self._matches[key] = None
                self._matches[key] = recognize(body, shapes, _numbers(attributes))
        except NotModelled:
            return None
        return self._matches[key]


def _numbers(stored: bytes) -> _Attributes:
    """The numeric attributes. They are only trusted where the body agrees with them."""
    try:
        entries = flexbuffers.GetRoot(stored).AsMap
        pairs = zip(entries.Keys, entries.Values, strict=False)
        return {key.AsKey: float(value.AsFloat) for key, value in pairs if value.IsNumeric}
    except _UNREADABLE:
        return {}


def _require_equal(actual: Value, wanted: Value) -> None:
    is_arranged_alike = (actual.shape, actual.names) == (wanted.shape, wanted.names)
    if not is_arranged_alike or not actual.term.equals(wanted.term):
        raise UnknownFormula


def _rms_norm(body: Scope, shapes: list[Shape], attributes: _Attributes) -> _Match:
    epsilon, shape = attributes.get("epsilon", -1.0), shapes[0]
    if shapes[1:] not in ([], [shape[-1:]]) or not 0 <= epsilon < math.inf:
        raise UnknownFormula
    axes = [chr(ord("a") + axis) for axis in range(len(shape))]
    evaluator = Evaluator(body, dict(zip(axes, shape, strict=True)))
    data, gain = Term.of("data"), Term.of("gain")
    inputs = [evaluator.value(data, axes), evaluator.value(gain, axes[-1:])][: len(shapes)]
    power = (data * data).summed(axes[-1]) * (1 / shape[-1])
    result = data * (power + Term(coefficient=epsilon)).through("RSQRT")
    wanted = evaluator.value(result * gain if shapes[1:] else result, axes)
    _require_equal(evaluator.result(inputs), wanted)
    return _Match("RMS_NORM", 2, (epsilon,), shape)


def _attention(body: Scope, shapes: list[Shape], attributes: _Attributes) -> _Match:
    if len(shapes) not in (3, 4) or any(len(shape) != 4 for shape in shapes):
        raise UnknownFormula
    (batch, length, heads, depth), (_, span, groups, width) = shapes[0], shapes[2]
    scale, cap = attributes.get("scale", depth**-0.5), attributes.get("logit_cap", 0.0)
    if heads % groups or not (math.isfinite(scale) and 0 <= cap < math.inf):
        raise UnknownFormula
    # A head is repeat r of group g.
    extents = batch, length, span, groups, heads // groups, depth, width
    evaluator = Evaluator(body, dict(zip("btsgrde", extents, strict=True)), repeats="r")
    queries, keys, values, mask = map(Term.of, ("queries", "keys", "values", "mask"))
    masked = zip(("b", "gr", "t", "s"), shapes[-1], strict=True)
    inputs = [
        evaluator.value(queries, ["b", "t", "gr", "d"]),
        evaluator.value(keys, "bsgd"),
        evaluator.value(values, "bsge"),
        evaluator.value(mask, [names if extent > 1 else "" for names, extent in masked]),
    ][: len(shapes)]
    if [each.shape for each in inputs] != shapes:
        raise UnknownFormula
    scores = (queries * keys).summed("d") * scale
    if cap:
        scores = (scores * (1 / cap)).through("TANH") * cap
    shares = (scores + mask if shapes[3:] else scores).through("SOFTMAX", "s")
    wanted = evaluator.value((shares * values).summed("s"), ["b", "t", "gr", "e"])
    _require_equal(evaluator.result(inputs), wanted)
    return _Match("ATTENTION", 4, (scale, cap), wanted.shape)


_KNOWN: dict[str, Callable[[Scope, list[Shape], _Attributes], _Match]] = {
    "odml.rms_norm": _rms_norm,
    "odml.scaled_dot_product_attention": _attention,
}
