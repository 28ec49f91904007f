"""Sliding windows, one tap at a time."""

from collections.abc import Iterator

from nndriver.model.types import Array, Shape
from nndriver.operators.attributes import Window

Region = tuple[slice, slice, slice]


def taps(image: Array, window: Window, shape: Shape) -> Iterator[tuple[int, int, Region, Array]]:
    """For each (row, column) of the window: the outputs for which it falls inside the NHWC image,
    and the elements that it meets there. Padding thus needs no value and no memory.
    """
    rows = list(_spans(0, window, image.shape[1], shape[1]))
    columns = list(_spans(1, window, image.shape[2], shape[2]))
    for row, output_rows, image_rows in rows:
        for column, output_columns, image_columns in columns:
            region = (slice(None), output_rows, output_columns)
            yield row, column, region, image[:, image_rows, image_columns]


def _spans(
    axis: int, window: Window, extent: int, positions: int
) -> Iterator[tuple[int, slice, slice]]:
    stride, dilation, before = window.stride[axis], window.dilation[axis], window.before[axis]
    first_tap = max((before - (positions - 1) * stride) // dilation, 0)
    last_tap = min((before + extent - 1) // dilation, window.size[axis] - 1)
    for tap in range(first_tap, last_tap + 1):
        offset = tap * dilation - before
        first = max(-(offset // stride), 0)
        last = min((extent - 1 - offset) // stride, positions - 1)
        if first <= last:
            source = slice(offset + first * stride, offset + last * stride + 1, stride)
            yield tap, slice(first, last + 1), source
