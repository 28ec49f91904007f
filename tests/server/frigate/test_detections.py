"""Outputs of each layout, built so that they hold known boxes."""

import numpy as np
import pytest

from nndriver import DriverError
from nndriver.interface import TensorInfo
from nndriver.server.frontends.frigate.detections import detections, layout_of
from nndriver.server.frontends.frigate.pixels import height_and_width, model_input

HEIGHT, WIDTH = 64, 128
CELLS = 8 * 16 + 4 * 8 + 2 * 4
# In pixels: centre x and y, width, height; then the class and its score.
OBJECTS = [
    (40, 24, 32, 16, 1, 0.6),
    (42, 24, 32, 16, 1, 0.5),  # It overlaps the first.
    (112, 48, 64, 16, 2, 0.9),  # It leaves the frame.
    (10, 50, 8, 8, 0, 0.3),  # Its score is too low.
]
EXPECTED = [[2, 0.9, 40 / 64, 80 / 128, 56 / 64, 1], [1, 0.6, 16 / 64, 24 / 128, 32 / 64, 56 / 128]]


def info(dtype=np.float32, shape=None, scale=0.0, zero_point=0):
    return TensorInfo("", np.dtype(dtype), shape, scale, zero_point)


def decoded(model_type, *outputs, infos=None):
    infos = infos or [info()] * len(outputs)
    rows = detections(layout_of(model_type), [*map(np.asarray, outputs)], infos, HEIGHT, WIDTH)
    assert (rows.shape, rows.dtype) == ((20, 6), np.float32)
    return rows


def assert_rows(rows, expected=EXPECTED, step=1e-6):
    np.testing.assert_allclose(rows[: len(expected)], expected, atol=step, rtol=0)
    assert not rows[len(expected) :].any()


def yolo_table(rows=CELLS, classes=3):
    table = np.zeros((rows, 4 + classes), np.float32)
    for row, (*box, label, score) in enumerate(OBJECTS):
        table[row, :4], table[row, 4 + label] = box, score
    return table


def corner_table():
    """Of a model that suppresses overlaps itself: corners in pixels, score and class."""
    kept = [OBJECTS[0], *OBJECTS[2:]]
    return np.float32(
        [[x - w / 2, y - h / 2, x + w / 2, y + h / 2, s, c] for x, y, w, h, c, s in kept]
    )


@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3), (2, 0, 3, 1)], ids=["tensorflow 1", "tensorflow 2"]
)
def test_ssd(order):
    table = np.vstack([corner_table(), [1, 1, 9, 9, 1, 1]])  # The last is past the count.
    boxes = table[:, [1, 0, 3, 2]] / [HEIGHT, WIDTH, HEIGHT, WIDTH]
    outputs = [boxes[None], table[None, :, 5], table[None, :, 4], [3.0]]
    assert_rows(decoded("ssd", *(outputs[each] for each in order)))


@pytest.mark.parametrize("classes", [3, 200])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_yolo(is_normalized, is_transposed, classes):
    table = yolo_table(classes=classes)
    if is_normalized:
        table[:, :4] /= [WIDTH, HEIGHT, WIDTH, HEIGHT]
    assert_rows(decoded("yologeneric", (table.T if is_transposed else table)[None]))


def test_quantized_yolo():
    table = yolo_table() / [WIDTH, HEIGHT, WIDTH, HEIGHT, 1, 1, 1]
    steps = (np.rint(table * 256) - 128).astype(np.int8)
    rows = decoded("yologeneric", steps.T[None], infos=[info(np.int8, None, 1 / 256, -128)])
    assert_rows(rows, step=1 / 512)


def test_yolo_with_objectness():
    table = np.insert(yolo_table(3 * CELLS), 4, 0.9, axis=1)
    table[:, 5:] /= 0.9
    assert_rows(decoded("yologeneric", table[None]))


def test_end_to_end_yolo():
    assert_rows(decoded("yologeneric", np.pad(corner_table(), [(0, 297), (0, 0)])[None]))


def test_yolo_with_separate_heads():
    logits, sides = np.full((1, CELLS, 3), -9.0), np.full((1, CELLS, 4, 16), -99.0)
    cell = 8 * 16 + 1 * 8 + 2  # Row 1 and column 2 of the second grid: its centre is (40, 24).
    logits[0, cell, 1] = np.log(0.6 / 0.4)
    sides[0, cell, [0, 2], 1] = sides[0, cell, [1, 3], :2] = 0  # 1 cell, and half of one.
    outputs = logits.max(axis=2, keepdims=True), logits, sides.reshape(1, CELLS, 64)
    assert_rows(decoded("yologeneric", *outputs), EXPECTED[1:])


def test_yolox():
    table = np.zeros((1, CELLS, 8))
    table[0, 8 * 16 + 1 * 8 + 2] = [0.5, 0.5, np.log(2), 0, 0.75, 0, 0.8, 0]
    table[0, -1] = [0.5, 0.5, np.log(2), np.log(0.5), 1, 0, 0, 0.9]
    table[0, 0] = [0, 0, 1000, 0, 1, 1, 0, 0]  # Its width overflows.
    assert_rows(decoded("yolox", table))


def test_yolonas():
    table = np.vstack([corner_table(), [1, 1, 9, 9, 1, -1]])
    assert_rows(decoded("yolonas", np.insert(table, 0, 0, axis=1)))


def test_only_the_best_twenty_are_given():
    table = np.zeros((CELLS, 5))
    table[:30] = [[4 * at + 2, 8, 4, 4, 0.5 + at / 100] for at in range(30)]
    scores = decoded("yologeneric", table[None])[:, 1]
    np.testing.assert_array_equal(scores, np.float32(table[29:9:-1, 4]))


@pytest.mark.parametrize(
    ("model_type", "outputs"),
    [
        ("ssd", [np.ones((1, 2, 4)), [[0.9, 0.5]], [[1.0, 1.0]], [2.0]]),  # Scores before classes.
        ("ssd", [np.ones((1, 2, 4)), [[1.0, 1.0]], [[0.9, 0.5]], [3.0]]),
        ("yologeneric", [np.full((1, 7, CELLS), 3.0)]),  # Logits.
        ("yologeneric", [np.ones((1, 255, 8, 8))] * 3),
        ("yologeneric", [np.ones((1, 1000))]),
        ("yologeneric", [np.full((1, 7, CELLS), np.nan)]),
        ("yolox", [np.full((1, CELLS, 7), np.nan)]),
        ("yolox", [np.ones((1, CELLS + 1, 85))]),
    ],
)
def test_outputs_of_another_kind_are_refused(model_type, outputs):
    with pytest.raises(DriverError, match="model"):
        decoded(model_type, *outputs)


def test_frames_for_quantized_models():
    wanted = [info(np.int8, (1, 1, 1, 3), 1 / 255, -128)]
    pixels = np.uint8([[[[0, 100, 255]]]])
    for given in (pixels, np.float32(pixels / 255)):
        np.testing.assert_array_equal(
            model_input(wanted, given), np.int8([[[[-128, -28, 127]]]]), strict=True
        )


@pytest.mark.parametrize("shape", [(1, 8, 9, 3), (1, 3, 8, 9), (8, 9, 1, 3), (8, 9, 3, 1)])
def test_each_order_of_axes(shape):
    assert height_and_width(np.empty(shape)) == (8, 9)
