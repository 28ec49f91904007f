"""`run`, `eval` and `compare` on real models."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.shared.data import DATA
from tests.support.jobs import command, write_wav

__all__ = ["command"]

MODELS = (DATA / "models").resolve()
CAT, COFFEE = MODELS / "photo_cat.png", MODELS / "photo_coffee.png"


def model(name):
    return MODELS / f"{name}.tflite"


@pytest.fixture
def drawn(command):
    def run(name, photo, *options):
        report = command(
            "run", model(name), "-i", photo, "-o", "out.png", "--json", *options
        ).json()
        picture, original = Image.open("out.png"), Image.open(photo).convert("RGB")
        assert picture.size == original.size and picture.tobytes() != original.tobytes()
        return report

    return run


def test_the_detector_names_its_boxes(drawn):
    found = drawn("ssd_mobilenet_v1_coco_uint8", COFFEE)["detections"]
    assert [each["label"] for each in found] == ["cup", "dining table"]
    np.testing.assert_allclose(found[0]["box"], [165, 17, 426, 314], atol=10)


@pytest.mark.parametrize("name", ["face_detection_short_range", "face_detection_full_range_sparse"])
def test_face_detectors_find_their_anchors(drawn, name):
    report = drawn(name, CAT, "--threshold", 0.01)
    assert report["kind"] == "anchors" and "-1 to 1 (from the model's" in report["preprocessing"]
    assert len(report["detections"][0]["keypoints"]) == 6


@pytest.mark.parametrize(("name", "count"), [("face_landmark", 468), ("hand_landmark_lite", 21)])
def test_landmarks_in_coffee_are_plotted_but_not_believed(drawn, name, count):
    report = drawn(name, COFFEE)
    assert len(report["landmarks"]) == count and report["presence"] < 0.5
    assert all(0 < each["x"] < 600 and 0 < each["y"] < 400 for each in report["landmarks"])


def test_masks(drawn):
    largest = drawn("deeplabv3_mnv2_dm05_uint8", CAT)["segments"][0]
    assert largest["index"] == 8 and 0.7 < largest["share"] < 0.85  # PASCAL's cat.
    segments = drawn("selfie_segmentation", CAT)["segments"]
    assert {each["label"] for each in segments} == {"background", "selfie"}


def test_eval_with_the_model_s_own_labels(command):
    for name, photo in (("Egyptian_cat", CAT), ("espresso", COFFEE), ("tabby", COFFEE)):
        Path("set", name).mkdir(parents=True)
        shutil.copy(photo, Path("set", name))
    report = command("eval", model("mobilenet_v2_224_int8"), "-i", "set", "--json").json()
    assert [each["accuracy"] for each in report["classes"]] == [1, 1, 0]


@pytest.mark.parametrize(("name", "layers"), [("mlperf_resnet8", 16), ("mlperf_vww", 31)])
def test_a_quantized_model_agrees_with_its_original(command, name, layers):
    pair = model(f"{name}_float32"), model(f"{name}_int8")
    report = command("compare", *pair, "-i", CAT, "--json").json()
    assert report["agreement"]["same_top_class"] == 1 and len(report["layers"]) == layers
    assert 0 < report["layers"][0]["relative_error"] < 0.05
    assert report["b"]["bytes"] < report["a"]["bytes"] / 2


@pytest.mark.parametrize(
    ("name", "key", "silence"),
    [
        ("mlperf_kws_int8", "classes", None),
        ("kws_ds_cnn_int16x8", "classes", 0),
        ("wakeword_okay_nabu_int8", "classes", None),
        ("mlperf_ad_int8", "mean_squared_error", None),
        ("dtln_denoise_1_hybrid", "values", None),
    ],
)
def test_models_of_sound_take_a_wav(command, tmp_path, name, key, silence):
    write_wav(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0, 1e-3, 44100), 44100)
    lines = command("run", model(name), "-i", "hiss.wav", "--json").lines()
    assert lines and all(key in each and 0 <= each["time"] < 1 for each in lines)
    assert silence is None or lines[0]["classes"][0]["index"] == silence
