"""Starts the service as each file of deploy/ does. scripts/check_deploy.sh validates the files."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import trustme
import typer
import yaml

from nndriver.cli import app
from nndriver.cli.serve.access_options import checked_access
from nndriver.server.frontends.grpc_server import MOST_CALLS_OF_A_CONNECTION
from nndriver.server.settings import DRAIN_SECONDS
from nndriver.transport.address import Address
from nndriver.v1.driver_pb2 import OpenSessionRequest
from nndriver.v1.driver_pb2_grpc import DriverStub
from tests.server.supervision.conftest import Service
from tests.support.balancer import SHIPPED, balancing
from tests.support.replica import Replica
from tests.support.service import NNDRIVER

DEPLOY = Path(__file__).parents[2] / "deploy"


def joined(name):
    return (DEPLOY / name).read_text().replace("\\\n", "")


HEALTH_CHECK, IMAGE_COMMAND = map(json.loads, re.findall(r"CMD (\[.*\])", joined("Dockerfile")))
UNIT = dict(re.findall(r"^(\w+)=(.*)", joined("nndriver.service"), re.MULTILINE))
SERVICES = yaml.safe_load(joined("compose.yaml"))["services"]
POD = next(yaml.safe_load_all(joined("kubernetes/replicas.yaml")))["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
ARGUMENTS = {
    "Dockerfile": IMAGE_COMMAND,
    "compose": shlex.split(SERVICES["replica1"]["command"]),
    "systemd": shlex.split(UNIT["ExecStart"])[1:],
    "kubernetes": CONTAINER["args"],
}


def options_of(arguments):
    name, *rest = arguments
    return typer.main.get_command(app).commands[name].make_context(name, rest).params


@pytest.fixture
def at_hand(tmp_path):
    """Points each path of a command line at a file of the same name that is here."""
    certificate = trustme.CA().issue_cert("nndriver")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
    (tmp_path / "token").write_text("secret")
    (tmp_path / "models").mkdir()
    return lambda arguments: [re.sub("/.*/|/", f"{tmp_path}/", each) for each in arguments]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_service_takes_the_arguments_and_passes_the_probes(opencl, at_hand, tmp_path, name):
    arguments = at_hand(ARGUMENTS[name])
    given = options_of(arguments)
    files = (given[each] for each in ("tls_cert", "tls_key", "tls_client_ca", "token_file"))
    address = Address.parse(given["listen"])
    checked_access(address, *(each and Path(each) for each in files), given["allow_insecure"])

    on_loopback = [re.sub(r"[\d.]+:\d+$", "127.0.0.1:0", each) for each in arguments]
    environment = os.environ | {"NNDRIVER_SERVICE_DIR": str(tmp_path)}
    process = subprocess.Popen(
        [*NNDRIVER, *on_loopback], stderr=subprocess.PIPE, text=True, env=environment
    )
    try:
        service = Service(process, None)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert service.get(CONTAINER[probe]["httpGet"]["path"])[0] == 200
        scaler = yaml.safe_load(joined("kubernetes/autoscaler.yaml"))["spec"]["metrics"][0]
        assert f"\n{scaler['pods']['metric']['name']}{{" in service.get("/metrics")[1]
        port = next(each["port"] for each in service.log if "port" in each)
        script = HEALTH_CHECK[-1].replace(given["metrics"].rpartition(":")[2], str(port))
        assert script != HEALTH_CHECK[-1]
        assert subprocess.run([sys.executable, "-c", script]).returncode == 0
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()


def test_the_pod_mounts_and_probes_what_its_arguments_name():
    given = options_of(CONTAINER["args"])
    mounts = {Path(each["mountPath"]) for each in CONTAINER["volumeMounts"]}
    secrets = {Path(given[each]).parent for each in ("tls_cert", "tls_key", "token_file")}
    assert secrets | {Path(given["model_folder"])} <= mounts
    assert {each["name"]: each["containerPort"] for each in CONTAINER["ports"]} == {
        "grpc": Address.parse(given["listen"]).port,
        "metrics": Address.parse(given["metrics"]).port,
    }


def test_the_balancer_of_compose_knows_every_replica():
    replicas = [each for name, each in SERVICES.items() if name != "balancer"]
    port = Address.parse(options_of(ARGUMENTS["compose"])["listen"]).port
    addresses = [f"{each['networks']['default']['ipv4_address']}:{port}" for each in replicas]
    variables = re.findall(r"\$\{(NNDRIVER_REPLICA_\d)", joined("haproxy.cfg"))
    assert SERVICES["balancer"]["environment"] == dict(zip(variables, addresses, strict=True))


def test_nothing_kills_a_service_that_still_drains():
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["terminationGracePeriodSeconds"] - pause > DRAIN_SECONDS
    assert int(SERVICES["replica1"]["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS
    assert int(UNIT["TimeoutStopSec"]) > DRAIN_SECONDS and UNIT["KillMode"] == "mixed"


def test_one_connection_has_hundreds_of_calls_open_through_the_balancer():
    """Sessions, bursts and watches stay open, so a call past the balancer's limit never starts."""
    with (
        Replica() as replica,
        balancing(SHIPPED, [replica.address] * 3) as balancer,
        grpc.insecure_channel(balancer.address) as channel,
    ):
        stub = DriverStub(channel)
        calls = [stub.OpenSession(OpenSessionRequest(), timeout=60) for _ in range(300)]
        assert len({next(call).session for call in calls}) == len(calls)


@pytest.mark.parametrize("name", ["haproxy.cfg", "kubernetes/haproxy.cfg"])
def test_a_balancer_allows_as_many_open_calls_as_the_service(name):
    (most,) = re.findall(r"tune.h2.max-concurrent-streams (\d+)", joined(name))
    assert int(most) == MOST_CALLS_OF_A_CONNECTION
