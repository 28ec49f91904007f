"""Box selection, whose results are worked out by hand."""

import math

import numpy as np
import pytest

from tests.operators.single import COORDINATES, FLOAT, HALF, INT, Given, assert_close, run, single
from tests.support.models import F32, I32, QU8, Builder, refused

HARD, LINEAR, GAUSSIAN = range(3)
# The first two share half of their union.
BOXES = np.array([[0, 0, 3, 1], [1, 0, 4, 1], [9, 9, 10, 10]])
SELECTED = [FLOAT, FLOAT, INT, INT]


def suppression(scores, batches=(0, 0, 0), limit=-1, kernel=HARD, overlap=0.5, sigma=0.5, **given):
    """`scores` has a row for each class after the background, which always scores best."""
    table = np.transpose([[1] * 3, *scores])
    tensors = {"scores_": Given(table), "boxes": Given(np.tile(BOXES, table.shape[1]))} | given
    options = 0.25, limit, kernel, overlap, sigma, 0.125
    return "BOX_WITH_NMS_LIMIT", *tensors.values(), Given(batches, INT), *options


@pytest.mark.parametrize(
    ("options", "scores", "boxes"),
    [
        ({}, [0.9, 0.25], [1, 2]),
        ({"overlap": 0.51}, [0.9, 0.8, 0.25], [1, 0, 2]),
        ({"kernel": LINEAR}, [0.9, 0.4, 0.25], [1, 0, 2]),
        ({"kernel": GAUSSIAN, "sigma": 0.2}, [0.9, 0.25, 0.8 * math.exp(-1.25)], [1, 2, 0]),
        ({"kernel": GAUSSIAN, "sigma": 0.1}, [0.9, 0.25], [1, 2]),
        ({"limit": 1}, [0.9], [1]),
        ({"limit": 0}, [], []),
    ],
)
def test_the_three_kernels(reference, options, scores, boxes):
    outputs = run(reference, *suppression([[0.8, 0.9, 0.25]], **options), to=SELECTED)
    assert_close(outputs, scores, BOXES[boxes], [1] * len(boxes), [0] * len(boxes))


def test_the_limit_is_for_each_image_and_classes_do_not_meet(reference):
    operands = suppression([[0.5, 0.1, 0.3], [0.1, 0.7, 0.6], [0.4, 0.1, 0.9]], (4, 4, 7), limit=2)
    outputs = run(reference, *operands, to=SELECTED)
    assert_close(outputs, [0.5, 0.7, 0.6, 0.9], BOXES[[0, 1, 2, 2]], [1, 2, 2, 3], [4, 4, 7, 7])


def test_quantized_scores_are_lowered_in_their_own_scale(reference):
    kind = (QU8, 0.01, 100)
    scores, boxes = [[0, 180], [0, 190], [0, 110]], np.tile(BOXES * 8, 2)
    given = {"scores_": Given(scores, kind), "boxes": Given(boxes, COORDINATES)}
    operands = suppression([], kernel=LINEAR, **given)
    outputs = run(reference, *operands, to=[kind, COORDINATES, INT, INT])
    assert_close(outputs, [190, 140], BOXES[[1, 0]] * 8, [1, 1], [0, 0])


def test_a_declared_count_must_come_true(reference):
    shapes = [(2,), (2, 4), (2,), (2,)]
    model, arrays = single(*suppression([[0.8, 0.9, 0.3]]), to=SELECTED, shapes=shapes)
    prepared = reference.prepare(model)
    assert [each.shape for each in prepared.execute(arrays)] == shapes
    arrays[0][2, 1] = 0
    with refused("it selects 1 boxes, but its outputs declare 2"):
        prepared.execute(arrays)


def test_what_follows_takes_as_many_boxes_as_each_run_selects(exact):
    builder = Builder()
    options = (0.5, "FLOAT32"), (-1, "INT32"), (HARD, "INT32"), *[(0.5, "FLOAT32")] * 3
    inputs = [builder.input((3, 2)), builder.constant(np.tile(BOXES, 2))]
    inputs += [builder.constant([0] * 3, I32), *(builder.constant(*each) for each in options)]
    outputs = [builder.operand(kind, [], "TEMPORARY_VARIABLE") for kind in (F32, F32, I32, I32)]
    builder.operations.append({"type": "BOX_WITH_NMS_LIMIT", "inputs": inputs, "outputs": outputs})
    image = builder.constant(np.arange(121).reshape(1, 11, 11, 1))
    pooled = builder.op("ROI_POOLING", image, outputs[1], outputs[3], 1, 1, 1.0, 1.0, False)
    prepared = exact.prepare(builder.model(builder.op("NEG", pooled)))
    for scores, expected in (([1, 0, 0.6], [-14, -120]), ([0, 0, 0], []), ([0, 1, 0], [-15])):
        outputs = prepared.execute([np.float32([[0, each] for each in scores])])
        assert_close(outputs, np.reshape(expected, (-1, 1, 1, 1)))


def proposals(
    candidates=0, limit=0, min_size=2.0, nchw=False, anchors=((0, 0, 4, 4), (0, 0, 1, 4))
):
    """Two images of one row and two columns. Only one box moves: down, and to twice its height."""
    scores = np.reshape([[0.5, 0.9, 0.6, 0.1], [0.3, 0.2, 0.4, 0.1]], (2, 1, 2, 2))
    deltas = np.zeros((2, 1, 2, 8))
    deltas[1, 0, 1, :4] = 0, 2, 0, math.log(2)
    maps = (Given(each.transpose(0, 3, 1, 2) if nchw else each) for each in (scores, deltas))
    tensors = *maps, Given(anchors), Given([[20, 20], [12, 20]])
    return "GENERATE_PROPOSALS", *tensors, 7.0, 1.0, candidates, limit, 0.55, min_size, nchw


@pytest.mark.parametrize(
    ("options", "scores", "boxes", "batches"),
    [
        ({}, [0.6, 0.4, 0.3], [[1, 0, 5, 4], [1, 6, 5, 12], [0, 0, 4, 4]], [0, 1, 1]),
        ({"nchw": True, "limit": 1}, [0.6, 0.4], [[1, 0, 5, 4], [1, 6, 5, 12]], [0, 1]),
        ({"candidates": 1}, [0.4], [[1, 6, 5, 12]], [1]),
        ({"candidates": 1, "min_size": 1.0}, [0.9, 0.4], [[0, 0, 1, 4], [1, 6, 5, 12]], [0, 1]),
        ({"min_size": 9.0}, [], np.zeros((0, 4)), []),
    ],
)
def test_proposals(reference, options, scores, boxes, batches):
    outputs = run(reference, *proposals(**options), to=[FLOAT, FLOAT, INT])
    assert_close(outputs, scores, boxes, batches)


def postprocessing(kind=FLOAT, per_class=False, classes=1, background=False, scale=2.0):
    """The boxes come out as BOXES. The second image has no score that is high enough."""
    scores = [[[1, 0.75, 0.25], [1, 0.5, 0.875], [1, 0.375, 0]], np.zeros((3, 3))]
    deltas = np.zeros((2, 3, 5))
    deltas[:, 2] = 2, 0, 0, 4 * math.log(0.5), 99
    anchors = [[1.5, 0.5, 3, 1], [2.5, 0.5, 3, 1], [8.5, 9.5, 1, 2]]
    tensors = (Given(each, kind) for each in (scores, deltas, anchors))
    options = per_class, 3, classes, 5, 0.125, 0.4, background
    return "DETECTION_POSTPROCESSING", *tensors, scale, 1.0, 1.0, 4.0, *options


@pytest.mark.parametrize("kind", [FLOAT, HALF])
@pytest.mark.parametrize(
    ("options", "rows", "found"),
    [
        ({}, 3, [(0.875, 1, 1), (0.375, 2, 0)]),
        ({"per_class": True, "background": True}, 3, [(0.875, 1, 2), (0.75, 0, 1), (0.375, 2, 1)]),
        ({"classes": 2}, 3, [(0.875, 1, 1), (0.5, 1, 0), (0.375, 2, 0)]),
        ({"classes": 2}, 6, [(0.875, 1, 1), (0.5, 1, 0), (0.375, 2, 0), (0, 2, 1)]),
    ],
)
def test_postprocessing(reference, kind, options, rows, found):
    shapes = [(2, rows), (2, rows, 4), (2, rows), (2,)]
    scores, boxes, labels, counts = expected = list(map(np.zeros, shapes))
    for slot, (score, box, label) in enumerate(found):
        scores[0, slot], boxes[0, slot], labels[0, slot] = score, BOXES[box], label
    counts[0] = len(found)
    operands = postprocessing(kind, **options)
    outputs = run(reference, *operands, to=[kind, kind, INT, INT], shapes=shapes)
    assert_close(outputs, *expected, tolerance=1e-3)


SCORES = [[0.5] * 3]


@pytest.mark.parametrize(
    ("message", "operands", "options"),
    [
        ("beside the background", suppression([]), {}),
        (r"boxes must be \[3, 8\]", suppression(SCORES, boxes=Given(BOXES)), {}),
        ("must be one of", suppression(SCORES, kernel=3), {}),
        ("sigma", suppression(SCORES, kernel=GAUSSIAN, sigma=0.0), {}),
        ("output 1 must be", suppression(SCORES), {"shapes": [(0,), (0, 5), (0,), (0,)]}),
        ("declared as", suppression(SCORES), {"shapes": [(2,), (3, 4), (0,), (0,)]}),
        ("wrong way round", suppression(SCORES, boxes=Given(-np.tile(BOXES, 2))), {}),
        ("batch index", suppression(SCORES, batches=(-1, 0, 0)), {}),
        ("anchors must be", proposals(anchors=[[0, 0, 1, 1]]), {"to": SELECTED[:3]}),
        ("wrong way round", proposals(anchors=[[2, 0, 1, 1]] * 2), {"to": SELECTED[:3]}),
        ("scales must be above 0", postprocessing(scale=0.0), {}),
        ("classes_per_detection", postprocessing(classes=0), {}),
    ],
)
def test_refused(reference, message, operands, options):
    with refused(message):
        run(reference, *operands, **{"to": SELECTED, **options})
