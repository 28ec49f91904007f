"""A real SSD through Frigate's protocol, against LiteRT on the same photos."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import nndriver
from tests.shared.data import DATA
from tests.support.frigate import Detector, serving_frigate

SSD = DATA / "models/ssd_mobilenet_v1_coco_uint8.tflite"


def litert_rows(pixels):
    interpreter = Interpreter(str(SSD))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels)
    interpreter.invoke()
    boxes, classes, scores, _ = (
        interpreter.get_tensor(each["index"])[0] for each in interpreter.get_output_details()
    )
    return np.column_stack([classes, scores, boxes.clip(0, 1)])[scores >= 0.4]


@pytest.mark.parametrize(("photo", "label"), [("cat", 16), ("coffee", 46)])  # COCO's cat and cup.
def test_ssd_finds_what_litert_finds(photo, label):
    with Image.open(DATA / f"models/photo_{photo}.png") as image:
        pixels = np.asarray(image.convert("RGB").resize((300, 300)))[None]
    with (
        nndriver.open(compute=["litert", "reference"]) as device,
        serving_frigate(device) as endpoint,
        Detector(endpoint) as detector,
    ):
        assert detector.announce(SSD.name, SSD.read_bytes())
        rows = detector.detect(pixels, "ssd")
    expected = litert_rows(pixels)
    assert label in rows[:, 0]
    np.testing.assert_allclose(rows[: len(expected)], expected, atol=1e-5)
    assert not rows[len(expected) :].any()
