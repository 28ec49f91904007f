"""`serve --frigate`, in a real service."""

import tempfile
from pathlib import Path

import pytest

from nndriver.cli.serve.protocol_options import frigate_address
from nndriver.server.access.tokens import Access
from tests.support.frigate import Detector, echoing, found, frame
from tests.support.models import refused
from tests.support.service import eventually


def test_a_detector_goes_on_after_the_worker_restarts(start, tmp_path):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "detector")
        options = "--frigate", f"ipc://{file}", "--socket-mode", "660", "--store", tmp_path / "s"
        service = start(*options, listen="127.0.0.1:0")
        assert file.stat().st_mode & 0o777 == 0o660
        with Detector(f"ipc://{file}") as detector:
            assert detector.announce("a.tflite", echoing(1))
            assert detector.detect(frame()).tolist() == found(1)
            for each in service.workers():
                each.kill()
            assert eventually(service.restarts)
            assert detector.detect(frame()).tolist() == found(1)
            assert detector.ask(b"?") == bytes(480)
        assert service.metric("nndriver_frigate_failures_total") == 1
        service.process.terminate()
        assert service.process.wait(60) == 0 and not file.exists()


def test_beyond_loopback_takes_consent():
    guarded, notes = Access(token_in_environment=True), []
    with refused("neither TLS nor a token"):
        frigate_address("tcp://*:5555", None, guarded, False, notes)
    assert str(frigate_address("tcp://*:5555", None, guarded, True, notes)) == "0.0.0.0:5555"
    assert "needs no token" in notes[0]


@pytest.mark.parametrize(
    "text", ["127.0.0.1:5555", "ipc://", "ipc://@a", "tcp://a", "tcp://unix:5"]
)
def test_a_malformed_endpoint(text):
    with refused("ipc://PATH or tcp://HOST:PORT"):
        frigate_address(text, None, Access(), True, [])
