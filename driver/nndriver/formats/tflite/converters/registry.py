"""The table of converters, and the helpers that they share."""

from collections.abc import Callable
from typing import Any

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import NotModelled, integers
from nndriver.formats.tflite.scope import SourceOperator

Converter = Callable[[SourceOperator], None]
"""Emits operations. On NotModelled they are undone, and the operator stays opaque."""

CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def activation(options: Any) -> int:
    """NONE, RELU, RELU_N1_TO_1 and RELU6 have the HAL's codes."""
    code: int = options.fusedActivationFunction
    if code > schema.ActivationFunctionType.RELU6:
        raise NotModelled(f"it has the fused activation {code}")
    return code


def without_activation(options: Any) -> None:
    if options.fusedActivationFunction:
        raise NotModelled("it has a fused activation")


def check_standard_quantization(options: Any) -> None:
    if integers(getattr(options, "quantSpec", None)):
        raise NotModelled("it has a quantization scheme of its own")
