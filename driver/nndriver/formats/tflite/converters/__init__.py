"""One converter for each .tflite operator that the driver models."""

from nndriver.formats.tflite.converters import custom, layers, recurrent, simple
from nndriver.formats.tflite.converters.registry import CONVERTERS

__all__ = ["CONVERTERS", "custom", "layers", "recurrent", "simple"]
