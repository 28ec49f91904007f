"""`serve --http`, in a real service."""

import subprocess

import pytest

from tests.server.http.test_requests import ADD, GOOD
from tests.support.http import Http
from tests.support.inference import adding
from tests.support.service import NNDRIVER, eventually


def test_connections_wait_while_the_worker_restarts(start, tmp_path):
    (tmp_path / "add.json").write_text(adding(1))
    service = start("--http", "127.0.0.1:0", "--model", f"add={tmp_path}/add.json")
    assert eventually(lambda: any(each["event"] == "HTTP is on" for each in service.log))
    address = next(each["address"] for each in service.log if each["event"] == "HTTP is on")
    http = Http(None, int(address.rpartition(":")[2]))
    first = http.ask(ADD, GOOD).json()
    assert first["outputs"][0]["data"] == [2, 5, 3, 4]
    for each in service.workers():
        each.kill()
    assert eventually(service.restarts)
    assert http.ask(ADD, GOOD).json() == first
    assert service.metric("nndriver_run_seconds_count", model="add", status="NONE") == 1
    service.process.terminate()
    assert service.process.wait(60) == 0


@pytest.mark.parametrize(
    ("address", "message"),
    [("0.0.0.0:0", "anyone who can reach 0.0.0.0:0"), ("8000", "--http takes HOST:PORT")],
)
def test_a_refused_address(address, message, tmp_path):
    command = [*NNDRIVER, "serve", "--listen", "127.0.0.1:0", "--http", address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and message in done.stderr
