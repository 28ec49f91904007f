"""Turns Frigate's frame into a model's input."""

from collections.abc import Sequence

import numpy as np

from nndriver.decoding.values import quantized
from nndriver.errors import invalid, require
from nndriver.interface import TensorInfo
from nndriver.model.types import Array, fits, shape_text


def takes_shape(inputs: Sequence[TensorInfo], pixels: Array) -> bool:
    return len(inputs) == 1 and fits(pixels.shape, inputs[0].shape)


def model_input(inputs: Sequence[TensorInfo], pixels: Array) -> Array:
    """It converts only where the meaning is certain. Each refusal names Frigate's setting."""
    require(len(inputs) == 1, f"a detector has one input, and this model has {len(inputs)}")
    (wanted,) = inputs
    if not takes_shape(inputs, pixels):
        raise invalid(
            f"the model takes {shape_text(wanted.shape)}, not {shape_text(pixels.shape)}: "
            "check width, height and input_tensor in Frigate's config"
        )
    if pixels.dtype == wanted.dtype:
        return pixels
    if pixels.dtype == np.uint8 and wanted.dtype == np.int8:
        return (pixels ^ np.uint8(128)).view(np.int8)  # Less 128, as Frigate does for a Coral.
    if pixels.dtype.kind == "f" and wanted.dtype.kind in "iu" and wanted.scale:
        require(np.isfinite(pixels).all(), "the frame holds values that are not finite")
        return quantized(pixels, wanted)
    raise invalid(
        f"the model takes {wanted.dtype}, not {pixels.dtype}: check input_dtype in Frigate's config"
    )


def height_and_width(pixels: Array) -> tuple[int, int]:
    """For each of Frigate's layouts: nhwc, nchw, and hwnc or hwcn."""
    first, second, third, last = pixels.shape
    if first != 1:
        return first, second
    return (second, third) if last <= 3 else (third, last)
