"""A client in C that follows docs/shared-memory.md runs a model, with no gRPC connection."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import negation
from tests.support.service import NNDRIVER

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

RUNS = 500


@pytest.fixture(scope="module")
def run_client(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("client"), Path(__file__).with_name("slot_client.c")
    program, model = folder / "slot_client", folder / "negation.pb"
    flags = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, source, "-o", program], check=True)
    model.write_bytes(negation().source.SerializeToString())

    def run(socket, secret=""):
        command = [program, socket, secret, model, str(RUNS)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


@contextmanager
def serving(listen, *options):
    """Gives the address from the log, so that nothing has to connect to learn that it is ready."""
    command = [*NNDRIVER, "serve", "--listen", listen, "-c", "reference", "--log-format", "json"]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE) as service:
        try:
            yield json.loads(service.stderr.readline())["address"]
        finally:
            service.kill()


def assert_negates(result):
    assert result.returncode == 0, result.stderr
    lines = np.loadtxt(result.stdout.splitlines())
    lengths, outputs = lines[:, 0], lines[:, 1:]
    np.testing.assert_array_equal(outputs, -np.add.outer(range(RUNS), range(4)))
    assert lengths[0] > 0
    assert not lengths[1:].any(), "a repeated request gets a repeated answer"


def test_beside_a_unix_socket(run_client, tmp_path):
    with serving(f"unix:{tmp_path}/nn.sock"):
        assert_negates(run_client(f"{tmp_path}/nn.sock.shm"))


def test_by_the_name_of_a_port_and_with_a_token(run_client, tmp_path):
    (token := tmp_path / "token").write_text("sesame")
    with serving("127.0.0.1:0", "--token-file", token) as address:
        assert_negates(run_client(f"@nndriver-{address}", "sesame"))
        refused = run_client(f"@nndriver-{address}")
        assert refused.stderr.startswith("INVALID_ARGUMENT: the secret is wrong")
