"""The C client runs a model with no gRPC connection. client_program.c checks each output."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from native.build import SOURCES
from nndriver import ErrorStatus
from nndriver.server.frontends.shared_memory.slot import ServedSlot
from nndriver.server.server import Server
from nndriver.transport.address import DEFAULT_ADDRESS, Address
from tests.support import native
from tests.support.models import negation
from tests.support.service import NNDRIVER

pytestmark = native.needs_compiler


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    model = tmp_path_factory.mktemp("client") / "negation.pb"
    model.write_bytes(negation().source.SerializeToString())
    program = native.program(Path(__file__).with_name("client_program.c"))
    return lambda scenario, address: [program, scenario, str(address), model]


@pytest.fixture(scope="module")
def run(command):
    """Gives what the program printed, or its complaint."""

    def run(scenario, address, **variables):
        line, environment = command(scenario, address), os.environ | variables
        done = subprocess.run(line, capture_output=True, text=True, timeout=60, env=environment)
        return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"

    return run


@pytest.fixture(scope="module")
def address(reference):
    with Server(reference, Address.parse("127.0.0.1:0")) as server:
        yield server.address


@contextmanager
def serving(listen, *options):
    """Gives the address from the log, so that nothing has to connect to learn that it is ready."""
    command = [*NNDRIVER, "serve", "--listen", listen, "-c", "reference", "--log-format", "json"]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE) as service:
        try:
            yield json.loads(service.stderr.readline())["address"], service
        finally:
            service.kill()


@pytest.mark.parametrize("scenario", ["plain", "threads", "fork", "damaged"])
def test_it_gets_its_own_answers(run, address, scenario):
    assert run(scenario, address) == ""


def test_a_repeated_request_is_not_sent_again(run, address, monkeypatch):
    kinds, bind = [], ServedSlot._bind

    def noting(slot, message, kind):
        kinds.append(kind)
        return bind(slot, message, kind)

    monkeypatch.setattr(ServedSlot, "_bind", noting)
    assert run("plain", address) == ""
    assert kinds.count(0) == 1


def test_a_refusal_has_its_status_and_leaves_the_session_usable(run, address):
    assert run("refusal", address).startswith(f"{ErrorStatus.INVALID_ARGUMENT.value} a Call can be")


def test_the_address_may_come_from_the_environment_or_say_localhost(run, address):
    assert run("plain", "", NNDRIVER_SERVER=str(address)) == ""
    assert run("plain", f"localhost:{address.port}") == ""


def test_the_default_address_is_that_of_a_service_with_no_flags():
    assert f'DEFAULT_ADDRESS "{DEFAULT_ADDRESS}"' in (SOURCES / "client/socket.c").read_text()


def test_a_bad_address_is_named(run, tmp_path):
    assert "No such file or directory): start `nndriver serve`" in run(
        "plain", f"unix:{tmp_path}/s"
    )
    assert "expected unix:PATH or HOST:PORT" in run("plain", "nowhere")
    assert "too long" in run("plain", f"unix:{tmp_path}/{'s' * 200}")


def test_a_token_several_workers_and_then_their_death(run, command, tmp_path):
    (token := tmp_path / "token").write_text("sesame")
    options = "--token-file", token, "--workers", "2"
    with serving(f"unix:{tmp_path}/s", *options) as (address, service):
        assert "the secret is wrong" in run("plain", address)
        environment = os.environ | {"NNDRIVER_TOKEN": "sesame"}
        with subprocess.Popen(
            command("endless", address), stdout=subprocess.PIPE, text=True, env=environment
        ) as client:
            assert client.stdout.readline() == "running\n"
            workers = psutil.Process(service.pid).children()
            for each in (*workers, service):
                each.kill()
            lost = f"{ErrorStatus.DEVICE_UNAVAILABLE.value} the service has stopped\n"
            assert (client.communicate(timeout=30)[0], client.returncode) == (lost, 0)
