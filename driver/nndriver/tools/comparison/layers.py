"""Matches the layers of two .tflite files, and measures how their difference grows."""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np

from nndriver.decoding.values import dequantized
from nndriver.errors import invalid, require
from nndriver.formats.model import Model, TfliteSource
from nndriver.formats.tflite.reader import TfliteFile
from nndriver.interface import Device
from nndriver.interpreter.intermediates import with_all_outputs
from nndriver.model.types import Array, Shape
from nndriver.tools.comparison.outputs import Difference, finite

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


class _Layer(NamedTuple):
    operation: int
    output: int
    """Its position among the outputs of the model that gives every tensor."""
    name: str
    form: tuple[str, Shape, Shape | None]
    """Its type, and the shapes of its result and of its first input."""


class _Exposed:
    """A model that gives every tensor."""

    def __init__(self, device: Device, original: Model, half: bool) -> None:
        source = original.source
        if not isinstance(source, TfliteSource):
            raise invalid("only those of .tflite files can be matched")
        content = with_all_outputs(TfliteFile(source.content, shared=True))
        self.model = Model.from_tflite(content, signature=source.signature)
        self.prepared = device.prepare(self.model, half=half)
        main = original.main
        # The numbers that `inspect` shows. An importer joins fewer operations in the exposed file.
        self._numbers = {
            main.operands[index].name: position
            for position, each in enumerate(main.operations)
            for index in each.outputs
        }

    def layers(self, inputs: list[Array], values: list[Array]) -> list[_Layer]:
        """Those that compute on the input, and do not only convert."""
        main, layers = self.model.main, []
        shapes = {index: x.shape for index, x in zip(self.model.inputs, inputs, strict=True)}
        known = dict(zip(self.model.outputs, values, strict=True))
        varying = {*main.inputs}
        for position, operation in enumerate(main.operations):
            first = next((index for index in operation.inputs if index in varying), None)
            if first is None:
                continue
            varying.update(operation.outputs)
            shapes |= {index: known[index].shape for index in operation.outputs if index in known}
            index, kind = operation.outputs[0], operation.type.removeprefix("WEIGHT_ONLY_")
            if index in known and known[index].dtype.kind in "fiu" and kind not in _CONVERSIONS:
                name, form = main.operands[index].name, (kind, shapes[index], shapes.get(first))
                number = self._numbers.get(name, position) if name else position
                layers.append(_Layer(number, main.output_positions[index], name, form))
        return layers

    def real(self, values: list[Array], layer: _Layer) -> Array:
        return dequantized(values[layer.output], self.prepared.outputs[layer.output], np.float64)


def _matched(first: list[_Layer], second: list[_Layer]) -> list[tuple[_Layer, _Layer]]:
    """By name and form, and the rest by form and order, since converters rename tensors."""
    named = {(each.name, each.form): each for each in second if each.name}
    pairs = {x: y for x in first if (y := named.pop((x.name, x.form), None))}
    taken = {*pairs.values()}
    rest = [x for x in first if x not in pairs], [y for y in second if y not in taken]
    forms = [[each.form for each in layers] for layers in rest]
    for a, b, size in SequenceMatcher(None, forms[0], forms[1], False).get_matching_blocks():
        pairs |= zip(rest[0][a : a + size], rest[1][b : b + size], strict=True)
    require(
        pairs and 2 * len(pairs) >= max(len(first), len(second)),
        f"the models are different networks: {len(pairs)} of {len(first)} layers match",
    )
    return [(each, pairs[each]) for each in first if each in pairs]


def layer_errors(
    device: Device, models: Sequence[Model], inputs: Iterable[Sequence[list[Array]]], half: bool
) -> list[dict[str, Any]]:
    """`inputs` has, for each item, those of both models. Errors add up along the model."""
    a, b = (_Exposed(device, each, half) for each in models)
    differences: dict[tuple[_Layer, _Layer], Difference] = {}
    for for_a, for_b in inputs:
        of_a, of_b = a.prepared.execute(for_a), b.prepared.execute(for_b)
        if not differences:
            pairs = _matched(a.layers(for_a, of_a), b.layers(for_b, of_b))
            differences = {pair: Difference() for pair in pairs}
        for (first, second), difference in differences.items():
            if of_a[first.output].shape == of_b[second.output].shape:
                difference.add(a.real(of_a, first), b.real(of_b, second))

    errors = {a.model.outputs[x.output]: each.relative for (x, _), each in differences.items()}
    inherited: dict[int, float] = {}
    for operation in a.model.main.operations:
        before = (errors.get(index, inherited.get(index, 0.0)) for index in operation.inputs)
        inherited |= dict.fromkeys(operation.outputs, max(before, default=0.0))
    return [
        {
            "a": first.operation,
            "b": second.operation,
            "type": first.form[0],
            "name": first.name,
            "relative_error": finite(each.relative),
            "growth": finite(each.relative - inherited[a.model.outputs[first.output]]),
        }
        for (first, second), each in differences.items()
    ]


def fastest_growing(layers: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """The layer at which values stop being finite comes first."""
    broken = [each for each in layers if each["relative_error"] is None][:1]
    growing = [each for each in layers if (each["growth"] or 0) > 0]
    return [*broken, *sorted(growing, key=lambda each: -each["growth"])][:count]
