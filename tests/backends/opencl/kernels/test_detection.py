"""Box selection against the reference."""

import numpy as np
import pytest

import nndriver
from tests.support.models import F32, Builder, assert_matches_reference, noise, refused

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


def test_selection_within_each_class_is_declined(opencl):
    with refused("only by their best class; add reference", "GENERAL_FAILURE"):
        opencl.prepare(selection(3, 0.0, 0, per_class=True))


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
