"""Box selection on a shortlist gives what it gives on every box."""

import numpy as np
import pytest

from nndriver.runtime.local import LocalDevice
from nndriver_litert import LiteRTBackend
from nndriver_litert.shortlist import shortlisted
from tests.support.models import F32, Builder, assert_agree, noise

BOXES, CLASSES, DETECTIONS = 300, 3, 4


class Counting(LiteRTBackend):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def compile(self, graph):
        return shortlisted(graph, self._counted)

    def _counted(self, graph):
        workload = super().compile(graph)
        run = workload.run
        workload.run = lambda inputs: self.sizes.append(inputs[0].shape[1]) or run(inputs)
        return workload


def selection(spread, threshold, background):
    b = Builder(extended=True)
    anchors = np.hstack([spread * noise((BOXES, 2)), np.ones((BOXES, 2))])
    inputs = b.input([1, BOXES, 4]), b.input([1, BOXES, CLASSES + background]), b.constant(anchors)
    options = DETECTIONS, 1, 1, CLASSES, False, threshold, 0.3, *[50.0] * 4
    outputs = [b.op("TFLITE_DETECTION_POSTPROCESS", *inputs, *options)]
    outputs += [b.operand(F32, [], "TEMPORARY_VARIABLE") for _ in range(3)]
    b.operations[-1]["outputs"] = outputs
    return b.model(*outputs)


@pytest.mark.parametrize("background", [0, 1])
@pytest.mark.parametrize(
    ("spread", "threshold", "step", "needs_every_box"),
    [
        pytest.param(3, 0.0, 0.25, False, id="apart, with ties"),
        pytest.param(0, 0.0, 0.25, True, id="all overlap"),
        pytest.param(0, 2.0, 0.25, False, id="few pass the threshold"),
        pytest.param(3, 0.0, 100, True, id="all tie"),
    ],
)
def test_it_matches_the_reference(reference, spread, threshold, step, needs_every_box, background):
    model, backend = selection(spread, threshold, background), Counting()
    scores = np.round(noise((1, BOXES, CLASSES + background)) / step) * step
    scores[..., :background] = 9
    inputs = [noise((1, BOXES, 4)), scores]
    outputs = LocalDevice({"litert": backend}).prepare(model).execute(inputs)
    assert_agree(outputs, reference.prepare(model).execute(inputs))
    assert (BOXES in backend.sizes) == needs_every_box
