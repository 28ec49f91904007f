"""What Frigate's detectors get from the service."""

import json

import numpy as np
import pytest
import zmq

import nndriver
from nndriver import limits
from nndriver.engine.device import LocalDevice
from nndriver.server.frontends.frigate.calls import FRAMES_WITHOUT_MODEL
from tests.support.frigate import Detector, echoing, found, frame, serving_frigate
from tests.support.service import eventually

HEADER = {"shape": [1, 7, 7, 1], "dtype": "float32", "model_type": "yolonas"}
PIXELS = frame().tobytes()


@pytest.fixture(scope="module")
def device():
    with nndriver.open(compute=["reference"]) as device:
        yield device


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "named.tflite").write_bytes(echoing(9))
    (folder / "broken.tflite").write_bytes(b"no model")
    return folder


def test_each_detector_has_the_model_that_it_announced(device, folder):
    with (
        serving_frigate(device, model_folder=folder) as endpoint,
        Detector(endpoint) as first,
        Detector(endpoint) as second,
        Detector(endpoint) as third,
    ):
        assert first.announce("model.tflite", echoing(1))
        assert second.announce("model.tflite", echoing(2))  # Another file of the same name.
        assert third.query("broken.tflite") == (True, False)
        assert third.query("named.tflite") == third.query("named") == (True, True)
        for detector, label in ((first, 1), (second, 2), (third, 9)):
            assert detector.detect(frame()).tolist() == found(label)


def test_frames_of_several_detectors_wait_in_the_one_queue(backend):
    with (
        LocalDevice({"watched": backend}, concurrent_runs=1) as device,
        serving_frigate(device) as endpoint,
        Detector(endpoint) as first,
        Detector(endpoint) as second,
        Detector(endpoint) as third,
    ):
        scores = {first: 0.5, second: 0.75, third: 1}
        assert all(each.announce("a.tflite", echoing(1)) for each in scores)
        backend.may_finish.clear()
        for each, score in scores.items():
            each.send_frame(frame(score))
        is_queued = eventually(lambda: device.scheduler.waiting == 2)
        backend.may_finish.set()
        assert is_queued
        assert [each.rows().tolist() for each in scores] == [found(1, x) for x in scores.values()]


def test_a_client_that_floods_is_answered_at_once(backend):
    with (
        LocalDevice({"watched": backend}) as device,
        serving_frigate(device) as endpoint,
        Detector(endpoint, zmq.DEALER) as flooding,
        limits.applied(limits.Limits(queue_length=2)),
    ):
        assert flooding.announce("a.tflite", echoing(1))
        backend.may_finish.clear()
        for _ in range(3):
            flooding.send_frame(frame())
        refused = flooding.rows()
        backend.may_finish.set()
        assert not refused.any()
        assert [flooding.rows().tolist() for _ in range(2)] == [found(1)] * 2


def test_the_operators_model_serves_everyone(device, folder):
    with (
        serving_frigate(device, model_folder=folder, frigate_model="named") as endpoint,
        Detector(endpoint) as detector,
    ):
        assert detector.detect(frame()).tolist() == found(9)
        assert detector.query("other.onnx") == (True, True)
        answer = detector.ask({"model_data": True, "model_name": "a"}, echoing(1))
        assert json.loads(answer) == {"model_saved": False, "model_loaded": False}
        assert detector.detect(frame()).tolist() == found(9)


def test_a_name_never_reaches_a_path(device, folder, tmp_path):
    store = tmp_path / "store"
    with serving_frigate(device, store_folder=store) as endpoint, Detector(endpoint) as detector:
        for name in (f"{folder}/named.tflite", "../escaped", "a\0b", ""):
            assert detector.query(name) == (False, False)
            assert detector.announce(name, echoing(1))
    assert {each.name for each in tmp_path.iterdir()} == {"models", "store"}
    assert all(len(each.name) == 64 for each in store.glob("*/[!.]*"))


def test_the_next_worker_remembers_the_models(device, tmp_path):
    with serving_frigate(device, store_folder=tmp_path) as endpoint:
        for label, height in ((1, 7), (2, 8)):
            with Detector(endpoint) as detector:
                assert detector.announce("a.tflite", echoing(label, height))
    with serving_frigate(device, store_folder=tmp_path) as endpoint:
        for label, height in ((1, 7), (2, 8)):
            with Detector(endpoint) as detector:
                assert detector.detect(frame(height=height)).tolist() == found(label)


@pytest.mark.parametrize("labels", [(), (1, 2)], ids=["none", "two"])
def test_a_model_is_never_guessed(device, labels, caplog):
    with serving_frigate(device) as endpoint, Detector(endpoint, zmq.DEALER) as stranger:
        for label in labels:
            with Detector(endpoint) as detector:
                assert detector.announce("a.tflite", echoing(label))
        for _ in range(FRAMES_WITHOUT_MODEL - 1):
            assert not stranger.detect(frame()).any()
        stranger.send_frame(frame())  # Its answer would come in place of the next one.
        assert stranger.announce("a.tflite", echoing(3))
        assert stranger.detect(frame()).tolist() == found(3)
    assert caplog.text.count("has announced no model") == 1


@pytest.mark.parametrize(
    ("parts", "logged"),
    [
        ([b""], "not valid JSON"),
        ([b"[]"], "must be an object"),
        ([b" " * 5000], "header is over"),
        ([HEADER], "takes 196 bytes, not 0"),
        ([HEADER, PIXELS, b"more"], "one or two parts"),
        ([HEADER | {"shape": [-1, 7, 7, -1]}, PIXELS], "four positive integers"),
        ([HEADER | {"dtype": "O"}, PIXELS], "'dtype' must be"),
        ([HEADER | {"shape": [1, 1, 7, 7]}, PIXELS], "input_tensor"),
        ([HEADER | {"dtype": "uint8"}, bytes(49)], "input_dtype"),
        ([HEADER | {"model_type": "dfine"}, PIXELS], "model_type must be one of"),
        ([HEADER | {"model_type": "ssd"}, PIXELS], "the model gives [7, 7]"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_frame_is_an_empty_scene_and_a_warning(device, parts, logged, caplog):
    with serving_frigate(device) as endpoint, Detector(endpoint) as detector:
        assert detector.announce("a.tflite", echoing(1))
        assert detector.ask(*parts) == bytes(480)
        assert detector.detect(frame()).tolist() == found(1)
    assert logged in caplog.text


def test_a_bad_model_harms_no_other_detector(device):
    with serving_frigate(device) as endpoint, Detector(endpoint) as good, Detector(endpoint) as bad:
        assert good.announce("a.tflite", echoing(1))
        for content in (b"", b"\x08\x07onnx model", echoing(2)[:100]):
            assert bad.announce("a.tflite", content) is False
        np.testing.assert_array_equal(good.detect(frame()), found(1))
