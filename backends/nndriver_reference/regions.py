"""Operators that work on each of a list of boxes. A box is a row of (x1, y1, x2, y2)."""

import math

import numpy as np

from nndriver.backend.contract import illegal_value
from nndriver.graph import boxes as agreed
from nndriver.graph.ir import Node
from nndriver.model.types import Array
from nndriver.operators.attributes import Keypoints, Regions
from nndriver.operators.binding import TO_NHWC
from nndriver_reference.codecs import (
    Body,
    decode,
    decode_real,
    divide_half_away,
    encode,
    encode_real,
    rescale,
    round_half_away,
)

_PIXEL = 2**agreed.POSITION_BITS


def check_boxes(node: Node, boxes: Array, batches_fit: bool = True) -> None:
    if not (batches_fit and np.all(boxes[..., :2] <= boxes[..., 2:])):
        raise illegal_value(node, agreed.BAD_BOX)


def moved_boxes(boxes: Array, deltas: Array, sizes: Array) -> Array:
    """Boxes after deltas of (dx, dy, dw, dh), clipped to images of (height, width)."""
    sides = boxes[..., 2:] - boxes[..., :2]
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2 + deltas[..., :2] * sides
    halves = np.exp(deltas[..., 2:]) * sides / 2
    return _clipped(centres - halves, centres + halves, sizes)


def _clipped(starts: Array, ends: Array, sizes: Array) -> Array:
    corners = np.concatenate([starts, ends], -1)
    return np.asarray(np.minimum(np.maximum(corners, 0), sizes[..., [1, 0, 1, 0]]))


def transform(node: Node, boxes: Array, deltas: Array, batches: Array, sizes: Array) -> Array:
    check_boxes(node, boxes, bool(np.all((batches >= 0) & (batches < len(sizes)))))
    boxes, sizes = decode(node.inputs[0], boxes)[:, None], decode(node.inputs[3], sizes)
    deltas, sizes = deltas.reshape(len(boxes), -1, 4), sizes[batches, None]
    if node.output.is_float:
        moved = moved_boxes(boxes, deltas.astype(np.float64), sizes)
    else:
        shifts, growths = agreed.delta_table(node.inputs[1])
        codes, one = deltas.astype(np.int64) - np.iinfo(deltas.dtype).min, 2**agreed.DELTA_BITS
        sides = boxes[..., 2:] - boxes[..., :2]
        doubled = (boxes[..., :2] + boxes[..., 2:]) * one + 2 * shifts[codes[..., :2]] * sides
        grown = growths[codes[..., 2:]] * sides
        starts, ends = (divide_half_away(doubled + each, 2 * one) for each in (-grown, grown))
        moved = _clipped(starts, ends, sizes)
    return encode(node.output, moved.reshape(node.output.shape))


def _regions(node: Node, boxes: Array, batches: Array) -> Array:
    """For each box and for y and x: where it starts and ends in the feature map, as float32."""
    batch, *image, _ = node.inputs[0].shape
    real = decode_real(node.inputs[1], boxes).astype(np.float32)[:, [[1, 3], [0, 2]]]
    spans = real * np.array(node.attributes_as(Regions).scale, np.float32)[:, None]
    if not (
        np.all((batches >= 0) & (batches < batch))
        and np.all((real[..., 0] >= 0) & (real[..., 0] <= real[..., 1]))
        and np.all(spans[..., 1] <= [agreed.furthest_corner(extent) for extent in image])
    ):
        raise illegal_value(node, agreed.BAD_REGION)
    return np.asarray(spans)


def _sampled(image: Array, span: Array, bins: int, samples: int) -> tuple[Array, int]:
    """For each bin along the first axis, the sum of its samples; and how many a bin has."""
    start, end = (int(float(each) * _PIXEL) for each in span)
    length = max(int(np.float32(end - start)), _PIXEL)
    samples = samples or math.ceil(length / (bins * _PIXEL))
    count = bins * samples
    places = start + length // (2 * count) * (2 * np.arange(count) + 1)
    lower, fraction = np.divmod(np.minimum(places, (len(image) - 1) * _PIXEL), _PIXEL)
    upper = np.minimum(lower + 1, len(image) - 1)
    if image.dtype.kind == "f":
        one, weight = 1, fraction / _PIXEL
    else:
        one, weight = (
            2**agreed.WEIGHT_BITS,
            divide_half_away(fraction, _PIXEL >> agreed.WEIGHT_BITS),
        )
    weight = weight[:, None, None]
    values = image[lower] * (one - weight) + image[upper] * weight
    return values.reshape(bins, samples, *image.shape[1:]).sum(axis=1), samples


def align(node: Node, data: Array, boxes: Array, batches: Array) -> Array:
    output, samples = node.output, node.attributes_as(Regions).samples
    images, results = decode(node.inputs[0], data), []
    for batch, (down, across) in zip(batches, _regions(node, boxes, batches), strict=True):
        rows, row_samples = _sampled(images[batch], down, output.shape[1], samples[0])
        sums, column_samples = _sampled(rows.swapaxes(0, 1), across, output.shape[2], samples[1])
        sums, count = sums.swapaxes(0, 1), row_samples * column_samples
        if output.is_float:
            results.append(sums / count)
        else:
            mean = divide_half_away(sums, count << 2 * agreed.WEIGHT_BITS - agreed.MEAN_BITS)
            results.append(rescale(mean, agreed.mean_multiplier(node)))
    return encode(output, np.stack(results))


def _bins(span: Array, count: int) -> list[slice]:
    first, last = map(int, round_half_away(span))
    length = last - first + 1
    return [
        slice(first + number * length // count, first - (-(number + 1) * length // count))
        for number in range(count)
    ]


def pool(node: Node, data: Array, boxes: Array, batches: Array) -> Array:
    """ROI_POOLING. A bin that lies past the edge of the feature map gives zero."""
    output = node.output
    result = np.full(output.shape, output.zero_point, output.dtype)
    for number, (down, across) in enumerate(_regions(node, boxes, batches)):
        for y, rows in enumerate(_bins(down, output.shape[1])):
            for x, columns in enumerate(_bins(across, output.shape[2])):
                if (pixels := data[batches[number], rows, columns]).size:
                    result[number, y, x] = pixels.max(axis=(0, 1))
    return result


def _peak(patch: Array, tolerance: float) -> tuple[Array, float]:
    """Fits a quadratic to a 3 by 3 patch, and gives its peak's (x, y) offset and height."""
    slope = np.array([patch[1, 2] - patch[1, 0], patch[2, 1] - patch[0, 1]]) / 2
    xx, yy = np.diff(patch[1], 2)[0], np.diff(patch[:, 1], 2)[0]
    xy = (patch[2, 2] - patch[2, 0] - patch[0, 2] + patch[0, 0]) / 4
    determinant = xx * yy - xy * xy
    if not abs(determinant) >= tolerance * (1 + xx * yy) or not np.isfinite(determinant):
        return np.zeros(2), patch[1, 1]
    offset = -np.array([[yy, -xy], [-xy, xx]]) @ slope / determinant
    offset /= max(np.abs(offset).max() / agreed.FURTHEST_PEAK, 1)
    return offset, patch[1, 1] + slope @ offset + offset @ [[xx, xy], [xy, yy]] @ offset / 2


def keypoints(node: Node, heatmaps: Array, boxes: Array) -> list[Array]:
    check_boxes(node, boxes)
    tolerance = agreed.flat_peak(node.inputs[0])
    heatmaps, boxes = map(decode_real, node.inputs, (heatmaps, boxes))
    if node.attributes_as(Keypoints).channels_first:
        heatmaps = heatmaps.transpose(TO_NHWC)
    scores, places = (np.zeros(output.shape) for output in node.outputs)
    for box, keypoint in np.ndindex(scores.shape):
        heatmap, start, end = heatmaps[box, :, :, keypoint], boxes[box, :2], boxes[box, 2:]
        y, x = divmod(int(heatmap.argmax()), len(heatmap))
        patch = np.pad(heatmap, 1, "reflect")[y : y + 3, x : x + 3]
        offset, scores[box, keypoint] = _peak(patch, tolerance)
        places[box, keypoint] = start + (offset + (x, y) + 0.5) / len(heatmap) * (end - start)
    return list(map(encode_real, node.outputs, (scores, places)))


BODIES: dict[str, Body] = {
    "AXIS_ALIGNED_BBOX_TRANSFORM": transform,
    "ROI_ALIGN": align,
    "ROI_POOLING": pool,
    "HEATMAP_MAX_KEYPOINT": keypoints,
}
