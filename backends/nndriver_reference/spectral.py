"""The Fourier transform, and the parts of complex numbers."""

import numpy as np

from nndriver.graph.ir import Node
from nndriver.model.types import Array
from nndriver.operators.attributes import Extents
from nndriver_reference.codecs import Body


def transform(node: Node, data: Array) -> Array:
    height, width = node.attributes_as(Extents).values
    signals = data[..., :height, :width].astype(np.float64)
    spectra = np.fft.rfft2(signals, (height, width)).astype(np.complex64)
    # LiteRT's real bins have this zero, which puts the phase of a negative one at -pi.
    spectra.imag[..., :: max(height // 2, 1), :: max(width // 2, 1)] = -0.0
    return spectra


BODIES: dict[str, Body] = {
    "RFFT2D": transform,
    "REAL": lambda node, data: data.real,
    "IMAG": lambda node, data: data.imag,
    "COMPLEX_ABS": lambda node, data: np.abs(data),
}
