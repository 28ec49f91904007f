"""One converter for each .tflite operator that the driver models."""

from nndriver.formats.tflite.converters import (
    custom,
    generators,
    layers,
    recurrent,
    simple,
    stablehlo,
    volumes,
)
from nndriver.formats.tflite.converters.registry import CONVERTERS

__all__ = [
    "CONVERTERS",
    "custom",
    "generators",
    "layers",
    "recurrent",
    "simple",
    "stablehlo",
    "volumes",
]
