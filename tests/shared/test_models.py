"""Real models, over gRPC, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nndriver
from nndriver.cli.files import random_inputs, read_inputs
from tests.shared.data import DATA
from tests.support.litert import run_litert

MODELS = DATA / "models"
MOBILENETS = ["mobilenet_v2_224_uint8", "mobilenet_v2_224_int8"]
FLOAT_MODELS = ["face_detection_short_range", "face_landmark", "hand_landmark_lite"]
EGYPTIAN_CAT, ESPRESSO = 286, 968


@pytest.mark.parametrize("name", MOBILENETS + FLOAT_MODELS)
def test_model(service, name):
    path = MODELS / f"{name}.tflite"
    prepared = {c: service(c).prepare(nndriver.Model.load(path)) for c in ("reference", "opencl")}
    wanted = prepared["reference"].inputs
    photos = [read_inputs([MODELS / f"photo_{p}.png"], wanted, (0, 1)) for p in ("cat", "coffee")]
    for inputs, label in zip(
        [*photos, random_inputs(wanted)], [EGYPTIAN_CAT, ESPRESSO, None], strict=True
    ):
        expected = run_litert(path.read_bytes(), inputs)
        results = {compute: model.execute(inputs) for compute, model in prepared.items()}
        for compute, outputs in results.items():
            assert set(prepared[compute].placement) == {compute}
            for output, target in zip(outputs, expected, strict=True):
                assert (output.dtype, output.shape) == (target.dtype, target.shape)
                gap = output.astype(np.float64) - target
                if name in MOBILENETS:
                    assert np.abs(gap).max() <= 3
                    assert label in (None, output.argmax())
                else:
                    assert np.linalg.norm(gap) <= 1e-4 * np.linalg.norm(target)
        if name in MOBILENETS:
            np.testing.assert_array_equal(results["opencl"][0], results["reference"][0])
