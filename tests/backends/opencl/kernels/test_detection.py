"""Box selection against the reference."""

import numpy as np
import pytest

import nndriver
from tests.operators.single import FLOAT, INT, Given, single
from tests.support.models import (
    F32,
    Builder,
    assert_agree,
    assert_matches_reference,
    noise,
    refused,
)

BOXES, CLASSES, DETECTIONS = 300, 3, 4


def selection(spread, threshold, background, per_class=False):
    b = Builder(extended=True)
    anchors = np.hstack([spread * noise((BOXES, 2)), np.ones((BOXES, 2))])
    inputs = b.input([1, BOXES, 4]), b.input([1, BOXES, CLASSES + background]), b.constant(anchors)
    options = DETECTIONS, 1, 1, CLASSES, per_class, threshold, 0.3, *[50.0] * 4
    outputs = [b.op("TFLITE_DETECTION_POSTPROCESS", *inputs, *options)]
    outputs += [b.operand(F32, [], "TEMPORARY_VARIABLE") for _ in range(3)]
    b.operations[-1]["outputs"] = outputs
    return b.model(*outputs)


@pytest.mark.parametrize(
    ("spread", "threshold", "step", "background"),
    [
        pytest.param(3, 0.0, 0.25, 0, id="apart, with ties"),
        pytest.param(0, 0.0, 0.25, 0, id="all overlap"),
        pytest.param(3, 0.0, 100, 0, id="all tie"),
        pytest.param(3, 3.0, 0.25, 1, id="few pass the threshold"),
    ],
)
def test_it_matches_the_reference(opencl, reference, spread, threshold, step, background):
    scores = np.round(noise((1, BOXES, CLASSES + background)) / step) * step
    scores[..., :background] = 9
    scores[0, 7, -1] = np.nan
    model = selection(spread, threshold, background)
    assert_matches_reference(opencl, reference, model, [noise((1, BOXES, 4)), scores])


def tied(shape):
    return np.round(noise(shape) * 4) / 4


def test_selection_within_each_class(opencl, reference):
    inputs = [noise((1, BOXES, 4)), tied((1, BOXES, CLASSES))]
    assert_matches_reference(opencl, reference, selection(3, 0.0, 0, per_class=True), inputs)


def corners(*shape):
    starts = np.abs(noise((*shape, 2))) * 3
    return np.concatenate([starts, starts + 1 + np.abs(noise((*shape, 2), seed=1))], -1)


def limited_boxes():
    boxes = Given(corners(BOXES, CLASSES).reshape(BOXES, -1))
    images = Given(noise((BOXES,), np.uint8) % 3 * 5, INT)
    options = 0.5, 20, 1, 0.3, 0.5, 0.4
    operands = Given(tied((BOXES, CLASSES))), boxes, images, *options
    return single("BOX_WITH_NMS_LIMIT", *operands, to=[FLOAT, FLOAT, INT, INT])


def proposals():
    maps = Given(tied((2, 3, 9, 11))), Given(noise((2, 12, 9, 11)) / 4)
    operands = *maps, Given(corners(3)), Given([[20, 30], [9, 9]]), 2.0, 3.0, 90, 70, 0.2, 1.0, True
    return single("GENERATE_PROPOSALS", *operands, to=[FLOAT, FLOAT, INT])


def several_classes():
    tensors = tied((2, BOXES, CLASSES + 1)), noise((2, BOXES, 4)), corners(BOXES)
    options = *[5.0] * 4, False, 9, 2, 1, 2.25, 0.3, True
    operands = *map(Given, tensors), *options
    return single("DETECTION_POSTPROCESSING", *operands, to=[FLOAT, FLOAT, INT, INT])


def keypoints():
    operands = Given(noise((3, 5, 5, 7))), Given(corners(3)), False
    return single("HEATMAP_MAX_KEYPOINT", *operands, to=[FLOAT, FLOAT])


OF_THE_HAL = [limited_boxes, proposals, several_classes, keypoints]


@pytest.mark.parametrize("build", OF_THE_HAL)
def test_the_hal_s_operators_match_the_reference(opencl, reference, build):
    model, arrays = build()
    prepared = opencl.prepare(model)
    outputs = prepared.execute(arrays)
    assert_agree(outputs, reference.prepare(model).execute(arrays))
    assert np.count_nonzero(outputs[0]) > 10
    if build is not several_classes:
        arrays[2 if build is proposals else 1][-1, -4] = 99
        with refused("wrong way round"):
            prepared.execute(arrays)


def images(count):
    """The first has no detection and the last has many, so that no two rows are alike."""
    scores = (
        noise((count, BOXES, CLASSES + 1)) + np.float32(np.linspace(-4, 0, count))[:, None, None]
    )
    return [noise((count, BOXES, 4)), scores]


@pytest.mark.parametrize(
    ("compute", "per_class"), [("opencl", False), ("reference", False), ("reference", True)]
)
def test_each_row_of_a_batch_is_exactly_its_own_run(request, compute, per_class):
    device, model = request.getfixturevalue(compute), selection(3, 1.0, 1, per_class)
    alone, inputs = device.prepare(model), images(5)
    together = device.prepare(nndriver.with_batch(model, 5)).execute(inputs)
    assert together[3][0] == 0 < together[3][-1]
    for row in range(5):
        expected = alone.execute([each[row : row + 1] for each in inputs])
        assert [x[row : row + 1].tobytes() for x in together] == [x.tobytes() for x in expected]


def test_litert_declines_a_batch(litert):
    with refused("one image at a time", "GENERAL_FAILURE"):
        litert.prepare(nndriver.with_batch(selection(3, 0.0, 0), 2))
