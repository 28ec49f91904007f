"""The operators that work on each of a list of boxes."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.operators.single import COORDINATES, FLOAT, HALF, INT, Given, assert_close, run, single
from tests.support.models import QI8, QU8, Builder, assert_matches_reference, noise, refused

# Pixel (y, x) of image b is 100 b + 10 y + x, so bilinear samples are exact.
RAMP = np.fromfunction(lambda b, y, x, c: 100 * b + 10 * y + x, (2, 4, 6, 1))
BYTES, SIGNED = (QU8, 0.5, 3), (QI8, 0.25, -7)


def align(image, boxes, batches, size=(2, 2), strides=(1.0, 1.0), samples=(0, 0), nchw=False):
    return "ROI_ALIGN", image, boxes, Given(batches, INT), *size, *strides, *samples, nchw


def pool(image, boxes, batches, size=(2, 2), strides=(1.0, 1.0), nchw=False):
    return "ROI_POOLING", image, boxes, Given(batches, INT), *size, *strides, nchw


def transform(boxes, deltas, batches, sizes):
    return "AXIS_ALIGNED_BBOX_TRANSFORM", boxes, deltas, Given(batches, INT), sizes


def random_boxes(count, height, width):
    """In eighths of a pixel, with the whole image and a point at its far corner among them."""
    ends = np.random.default_rng(count).integers(0, [8 * width, 8 * height], (count, 2, 2))
    edges = [[0, 0, 8 * width, 8 * height], [8 * width, 8 * height] * 2]
    return np.vstack([np.sort(ends, axis=1).reshape(count, 4), edges])


@pytest.mark.parametrize("kind", [FLOAT, HALF])
def test_align_averages_around_the_middle_of_each_bin(exact, kind):
    """The second box is a point, which grows to a pixel. The third runs past the last pixel."""
    boxes = Given([[0, 0, 16, 4], [4, 2, 4, 2], [16, 4, 24, 8]], kind)
    outputs = run(exact, *align(Given(RAMP, kind), boxes, [1, 0, 0], strides=(2.0, 4.0)), to=[kind])
    expected = [
        [[106, 108], [116, 118]],
        [[13.75, 14.25], [18.75, 19.25]],
        [[29.5, 30], [34.5, 35]],
    ]
    assert_close(outputs, np.expand_dims(expected, 3))


def test_align_takes_as_many_samples_as_it_is_told(reference):
    image = Given(np.reshape([0, 0, 8, 0, 0], (1, 1, 1, 5)))
    box = Given([[0, 0, 4, 1]])
    for across, mean in ((1, 8), (2, 0), (0, 2), (3, 8 / 3)):
        outputs = run(reference, *align(image, box, [0], (1, 1), samples=(1, across), nchw=True))
        assert_close(outputs, [[[[mean]]]])


@pytest.mark.parametrize(("kind", "to"), [(BYTES, (QU8, 0.3, 20)), (SIGNED, (QI8, 0.4, 5))])
def test_quantized_align_is_the_rounded_real_result(reference, kind, to):
    image = Given(noise((2, 9, 7, 3), Given(0, kind).array.dtype), kind)
    boxes, batches = random_boxes(20, 27, 14), np.arange(22) % 2
    options = {"size": (3, 2), "strides": (3.0, 2.0)}
    (stored,) = run(
        reference, *align(image, Given(boxes, COORDINATES), batches, **options), to=[to]
    )
    real = Given((image.array.astype(float) - kind[2]) * kind[1])
    (wanted,) = run(reference, *align(real, Given(boxes / 8), batches, **options))
    limits = np.iinfo(stored.dtype)
    assert np.abs(stored - np.clip(wanted / to[1] + to[2], limits.min, limits.max)).max() < 0.53


def test_pooling_rounds_the_corners_and_includes_both(exact):
    """The second box starts past the last column. A NaN passes through."""
    image = -RAMP - 1
    image[1, 3, 5] = np.nan
    boxes = Given([[1, 0, 9, 2.4], [12, 0, 12, 1], [8, 2, 10, 3]])
    outputs = run(exact, *pool(Given(image), boxes, [0, 0, 1], strides=(1.0, 2.0)))
    expected = [[[-2, -4], [-12, -14]], [[0, 0], [0, 0]], [[-125, -126], [-135, np.nan]]]
    assert_close(outputs, np.expand_dims(expected, 3))


def test_quantized_pooling_against_fractions(exact):
    image, boxes = noise((1, 9, 7, 4), np.int8), random_boxes(12, 9, 7)
    operands = pool(Given(image, SIGNED), Given(boxes, COORDINATES), [0] * 14, (3, 2))
    (output,) = run(exact, *operands, to=[SIGNED])

    def span(first, last, number, count):
        step = Fraction(last - first + 1, count)
        return slice(math.floor(first + step * number), math.ceil(first + step * (number + 1)))

    for number, y, x in np.ndindex(output.shape[:3]):
        left, top, right, bottom = ((boxes[number] + 4) // 8).tolist()
        pixels = image[0, span(top, bottom, y, 3), span(left, right, x, 2)]
        assert np.all(output[number, y, x] == (pixels.max((0, 1)) if pixels.size else SIGNED[2]))


def test_transform_moves_scales_and_clips(exact):
    boxes, sizes = Given([[10, 20, 30, 60], [0, 0, 8, 8]]), Given([[70, 100], [6, 5]])
    deltas = [[0.5, -0.25, 0, 0, 0, 0, math.log(2), math.log(4)], [0] * 4 + [np.nan, 0, 0, -200]]
    assert_close(
        run(exact, *transform(boxes, Given(deltas), [0, 1], sizes)),
        [[20, 10, 40, 50, 0, 0, 40, 70], [0, 0, 5, 6, np.nan, 4, np.nan, 4]],
    )


@pytest.mark.parametrize("kind", [(QU8, 0.02, 128), (QI8, 0.2, 5)])
def test_quantized_transform_is_the_rounded_real_result(exact, kind):
    boxes, sizes = random_boxes(30, 8000, 500), np.array([[65535, 3000]])
    deltas, batches = Given(noise((32, 12), Given(0, kind).array.dtype), kind), [0] * 32
    operands = transform(Given(boxes, COORDINATES), deltas, batches, Given(sizes, COORDINATES))
    (stored,) = run(exact, *operands, to=[COORDINATES])
    real = (deltas.array.reshape(32, 3, 4) - float(kind[2])) * np.float32(kind[1]).item()
    sides = (boxes[:, 2:] - boxes[:, :2])[:, None]
    centres = boxes[:, None, :2] + sides * (0.5 + real[..., :2])
    corners = [centres + sign * sides * np.exp(real[..., 2:]) / 2 for sign in (-1, 1)]
    wanted = np.clip(np.concatenate(corners, 2), 0, [3000, 65535] * 2)
    assert np.abs(stored - wanted.reshape(32, 12)).max() < 0.51


def chained(kind, coordinates, depth):
    """Boxes are computed, feed both kinds of pooling, and are also read a lane at a time."""
    builder, dtype = Builder(), Given(0, kind).array.dtype
    eighths = 1 if coordinates is COORDINATES else 1 / 8
    given = [
        Given(noise((2, 9, 7, depth), dtype), kind),
        Given(random_boxes(5, 27, 14) * eighths, coordinates),
        Given(noise((7, 4), dtype), kind if coordinates is FLOAT else (kind[0], 0.004, kind[2])),
        Given(np.arange(7) % 2, INT),
        Given(np.array([[27, 14], [20, 10]]) * 8 * eighths, coordinates),
    ]
    image, boxes, deltas, batches, sizes = (builder.input(g.array.shape, *g.kind) for g in given)

    def moved():
        return builder.op("AXIS_ALIGNED_BBOX_TRANSFORM", boxes, deltas, batches, sizes)

    aligned = builder.op("ROI_ALIGN", image, moved(), batches, 3, 2, 3.0, 2.0, 0, 3, False)
    pooled = builder.op("ROI_POOLING", image, boxes, batches, 2, 3, 3.0, 2.0, False)
    outputs = [builder.op("RELU", aligned), builder.op("RELU", pooled)]
    if coordinates is FLOAT:
        outputs.append(builder.op("TRANSPOSE", moved(), [1, 0]))
    return builder.model(*outputs), [each.array for each in given]


CHAINS = [(FLOAT, FLOAT, 6), (BYTES, COORDINATES, 4), (SIGNED, COORDINATES, 3)]


@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: chain[0][0])
def test_opencl_fuses_them_and_agrees(opencl, reference, chain):
    model, arrays = chained(*chain)
    assert assert_matches_reference(opencl, reference, model, arrays) <= len(model.main.outputs) + 1


BAD_BOXES = [
    ([0, 0, 1, 1], -1),
    ([0, 0, 1, 1], 2),
    ([2, 0, 1, 1], 0),
    ([0, 2, 1, 1], 0),
    ([0, 0, np.nan, 1], 0),
]
BAD_REGIONS = [*BAD_BOXES, ([-1, 0, 1, 1], 0), ([0, 0, 6.1, 1], 0), ([0, 0, 1, np.inf], 0)]
ILLEGAL = {
    "align": (lambda box, batch: align(Given(RAMP), box, batch), BAD_REGIONS),
    "pool": (lambda box, batch: pool(Given(RAMP), box, batch), BAD_REGIONS),
    "transform": (
        lambda box, batch: transform(box, Given([[0] * 4]), batch, Given([[5, 5]] * 2)),
        BAD_BOXES,
    ),
}


@pytest.mark.parametrize("name", ILLEGAL)
def test_an_illegal_box_fails_only_its_own_run(exact, name):
    operands, faults = ILLEGAL[name]
    model, legal = single(*operands(Given([[0, 0, 6, 4]]), [1]))
    prepared = exact.prepare(model)
    before = prepared.execute(legal)
    for box, batch in faults:
        with refused("operation 0 .* wrong way round.* batch index is out of range"):
            prepared.execute(single(*operands(Given([box]), [batch]))[1])
    assert_close(prepared.execute(legal), *before)


def test_no_boxes_give_an_empty_result(exact):
    (output,) = run(exact, *align(Given(RAMP), Given(np.zeros((0, 4))), []))
    assert output.shape == (0, 2, 2, 1)


@pytest.mark.parametrize("nchw", [False, True])
def test_a_keypoint_is_the_peak_of_its_quadratic(reference, nchw):
    """The second heatmap is flat, and the third peaks in a corner, where it is mirrored."""
    y, x = np.indices((4, 4))
    tilted = 9 - (x - 1.25) ** 2 - 2 * (y - 1.75) ** 2 + (x - 1.25) * (y - 1.75) / 2
    heatmaps = np.stack([tilted, x * 0 + 3, x - y], 0 if nchw else 2)[None]
    operands = Given(heatmaps), Given([[10, 20, 18, 36]]), nchw
    outputs = run(reference, "HEATMAP_MAX_KEYPOINT", *operands, to=[FLOAT, FLOAT])
    assert_close(outputs, [[9, 3, 3]], [[[13.5, 29], [11, 22], [17, 22]]])


IMAGE, BOX = Given(RAMP), Given([[0, 0, 1, 1]])
STORED_IMAGE, STORED_BOX = Given(RAMP, BYTES), Given([[0, 0, 1, 1]], COORDINATES)
KEYPOINT = "HEATMAP_MAX_KEYPOINT"


@pytest.mark.parametrize(
    ("message", "operands", "to"),
    [
        (r"boxes must be \[1, 4\]", align(IMAGE, Given([[0] * 5]), [0]), [FLOAT]),
        (r"indexes must be \[1\]", pool(IMAGE, BOX, [0, 0]), [FLOAT]),
        ("at least 1", pool(IMAGE, BOX, [0], size=(0, 1)), [FLOAT]),
        ("strides must be above 0", align(IMAGE, BOX, [0], strides=(1.0, 0.0)), [FLOAT]),
        ("at least 0", align(IMAGE, BOX, [0], samples=(-1, 1)), [FLOAT]),
        ("sampling points", align(IMAGE, BOX, [0], samples=(2**31 - 1, 1)), [FLOAT]),
        ("does not take", align(STORED_IMAGE, BOX, [0]), [BYTES]),
        ("scale 1/8", align(STORED_IMAGE, Given([[0] * 4], (COORDINATES[0], 1.0)), [0]), [BYTES]),
        ("must be the input's", pool(STORED_IMAGE, STORED_BOX, [0]), [(QU8, 1.0)]),
        ("deltas must be", transform(BOX, Given([[0] * 6]), [0], Given([[1, 1]])), [FLOAT]),
        ("sizes must be", transform(BOX, BOX, [0], Given([[1, 1, 1]])), [FLOAT]),
        ("must be a square", (KEYPOINT, Given(RAMP[:1]), BOX, False), [FLOAT] * 2),
        (
            "wrong way",
            (KEYPOINT, Given(RAMP[:1, :, :4]), Given([[1, 0, 0, 0]]), False),
            [FLOAT] * 2,
        ),
    ],
)
def test_refused(reference, message, operands, to):
    with refused(message):
        run(reference, *operands, to=to)
