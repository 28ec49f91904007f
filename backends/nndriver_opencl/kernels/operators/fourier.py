"""RFFT2D, as a fast Fourier transform along each axis.

FOURIER takes [outer, samples, inner], real or complex, and gives the first bins of each line's
transform. A work group computes a few lines in local memory. A longer line is folded into a
matrix, whose columns and then rows are transformed.
"""

import math

import numpy as np

from nndriver.graph.builder import constant
from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import Extents
from nndriver_opencl.kernels.operators.routines import Expansion
from nndriver_opencl.kernels.syntax import ceil_div, power_of_two_at_most
from nndriver_opencl.kernels.writer import Kernel, KernelWriter
from nndriver_opencl.targets.hardware import Hardware

WHOLE, OPERATOR = "RFFT2D", "FOURIER"

_COMPLEX = constant(0, np.complex64)
_MOST_LOCAL_VALUES = 2048


def _capacity(hardware: Hardware) -> int:
    """How many complex numbers a group holds. Half of local memory is left for its frame."""
    return power_of_two_at_most(min(hardware.local_bytes // 16, _MOST_LOCAL_VALUES))


def _transformed(build: Expansion, data: Tensor, length: int, bins: int, most: int) -> Tensor:
    outer, samples, inner = data.shape
    if length <= most:
        return build.add(OPERATOR, [data], _COMPLEX, (outer, bins, inner), Extents((length,)))
    rows = min(power_of_two_at_most(math.isqrt(length)), most)
    columns = length // rows
    if samples > length:
        data = build.take(data, 1, range(length))
    elif samples < length:
        data = build.pad(data, [(0, 0), (0, length - samples), (0, 0)])
    down = _transformed(build, build.reshape(data, (outer, rows, -1)), rows, rows, most)
    factors = np.arange(rows).reshape(-1, 1, 1), np.arange(columns).reshape(-1, 1) * 2 / length
    angles = build.apply("MUL", *(constant(each, np.float32) for each in factors))
    turned = build.apply("TWIDDLE", build.reshape(down, (outer, rows, columns, inner)), angles)
    kept = ceil_div(bins, rows)
    across = _transformed(build, build.reshape(turned, (-1, columns, inner)), columns, kept, most)
    ordered = build.transpose(build.reshape(across, (outer, rows, kept, inner)), (0, 2, 1, 3))
    return build.take(build.reshape(ordered, (outer, -1, inner)), 1, range(bins))


def expanded(node: Node, hardware: Hardware) -> list[Node]:
    build, data, most = Expansion(node), node.inputs[0], _capacity(hardware)
    (height, width), bins = node.attributes_as(Extents).values, node.output.shape[-1]
    rows = min(data.shape[-2], height)
    if rows < data.shape[-2]:
        data = build.take(data, -2, range(rows))
    lines = _transformed(build, build.reshape(data, (-1, data.shape[-1], 1)), width, bins, most)
    spectra = build.reshape(lines, (-1, rows, bins))
    if height > 1:
        spectra = _transformed(build, spectra, height, height, most)
    is_real = np.zeros((height, bins), bool)
    is_real[:: max(height // 2, 1), :: max(bins - 1, 1)] = True
    return build.finish(build.apply("DROP_IMAG", spectra, constant(is_real, bool)))


def fourier_kernel(writer: KernelWriter, node: Node) -> Kernel:
    source, (length,) = node.inputs[0], node.attributes_as(Extents).values
    size, (outer, samples, inner) = writer.hardware.reducing_group_size, source.shape
    held = max(min(2 * size, _capacity(writer.hardware)), length)
    angles = np.arange(ceil_div(length, 2)) * (2 * np.pi / length)
    factors = writer.constant(node, "factors", lambda: np.exp(-1j * angles).astype(np.complex64))
    # A table, since some drivers lack the instruction that compilers make of a loop over bits.
    by_bit = np.arange(length, dtype=np.int16).reshape((2,) * (length.bit_length() - 1))
    return writer.finish(
        "fourier",
        ceil_div(outer * inner, held // length),
        size,
        {"values": ("float2", held)},
        source=source,
        factors=factors,
        reversal=writer.constant(node, "reversal", by_bit.T.flatten),
        held=held,
        length=length,
        lines=outer * inner,
        samples=samples,
        inner=inner,
        bins=node.output.shape[1],
    )
