"""A client that opens a service's model by its name, and has no file."""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

import nndriver
from nndriver.server.models import named
from nndriver.server.settings import Settings
from nndriver.v1 import driver_pb2 as pb
from tests.client.test_recovery import WAYS
from tests.formats.tflite.stateful import accumulator
from tests.support.balancer import balancing, plain
from tests.support.inference import adding
from tests.support.models import noise, refused
from tests.support.nets import built
from tests.support.replica import ONE, Replica
from tests.support.service import NNDRIVER, eventually

X = noise((10_000,))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models/add/3").mkdir(parents=True)
    (tmp_path / "models/add/3/model.json").write_text(adding(1, X.shape))
    (tmp_path / "models/counter.tflite").write_bytes(built(accumulator)[0])
    return tmp_path / "models"


@pytest.fixture
def replica(folder, monkeypatch):
    monkeypatch.setattr(named, "POLL_SECONDS", 0.02)
    with Replica(Settings(model_folder=folder)) as replica:
        replica.server.load_models(strict=True)
        yield replica


@pytest.fixture(params=[True, False], ids=["near", "far"])
def device(request, replica):
    with nndriver.connect(str(replica.address), shared_memory=request.param, reconnect=60) as found:
        yield found


def restart(replica):
    replica.vanish()
    replica.start()
    replica.server.load_models(strict=False)


def assert_adds(run, amount=1):
    np.testing.assert_array_equal(run([X])[0], X + amount)


def test_every_way_to_run_works_and_outlives_a_restart(device, replica):
    prepared = device.open_model("add", version=3, priority=nndriver.Priority.HIGH)
    assert (prepared.inputs[0].name, prepared.placement) == ("x", ["watched"])
    runs = [way(prepared) for way in WAYS.values()]
    for run in runs:
        assert_adds(run)
    restart(replica)
    for run in reversed(runs):
        assert_adds(run)


def test_streams_have_their_own_state(device):
    prepared = device.open_model("counter")
    first, second = prepared.stream(), prepared.stream()
    assert [each.execute([ONE])[0].flat[0] for each in (first, first, second)] == [0, 1, 0]


def test_what_is_not_there_is_refused_with_what_is(device, local):
    with refused("unknown model 'sub'; the service has 'add', 'counter'"):
        device.open_model("sub")
    with refused("version"):
        device.open_model("add", version=2)
    for name in ("", None, "\udc80"):
        with refused("is not a model's name"):
            device.open_model(name)
    with refused("is not a version's number"):
        device.open_model("add", version="")
    with refused("only a service has named models"):
        local.open_model("add")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "add", "model": pb.Model(tflite=b"")}, "more than one"),
        ({"name": "add", "half": True}, "half"),
        ({"name": "add", "cache_token": bytes(32)}, "not from its key or name"),
        ({"version": "3"}, "needs a name"),
    ],
)
def test_a_name_goes_with_no_other_source(replica, fields, message):
    with nndriver.connect(str(replica.address)) as device, refused(message):
        device._connection.grpc.call("Prepare", pb.PrepareRequest(portable=True, **fields))


def test_an_open_model_never_changes_its_content(device, replica, folder):
    old = device.open_model("add")
    (folder / "add/3/model.json").write_text(adding(2, X.shape))
    assert eventually(lambda: device.open_model("add").execute([X * 0])[0][0] == 2)
    assert_adds(old.execute)
    restart(replica)
    with refused("'add' has been replaced: open it again", "DEVICE_UNAVAILABLE"):
        old.execute([X])
    assert_adds(device.open_model("add").execute, 2)


def test_asyncio(replica):
    async def main():
        async with await nndriver.connect_async(str(replica.address)) as device:
            return await (await device.open_model("add")).execute([X])

    np.testing.assert_array_equal(asyncio.run(main())[0], X + 1)


def test_behind_a_round_robin(replica):
    with ExitStack() as stack:
        other = stack.enter_context(Replica(replica.settings))
        other.server.load_models(strict=True)
        balancer = stack.enter_context(
            balancing(plain("roundrobin", 2), [replica.address, other.address])
        )
        device = stack.enter_context(nndriver.connect(balancer.address, 60, shared_memory=False))
        prepared = device.open_model("add")
        for _ in range(8):
            assert_adds(prepared.execute)
        assert min(len(each.backend.seen) for each in (replica, other)) > 2


FORKING = """
import os, sys, numpy as np, nndriver
prepared = nndriver.connect(sys.argv[1]).open_model("add")
def works():
    return bool((prepared.execute([np.ones(10_000, np.float32)])[0] == 2).all())
assert works()
if os.fork() == 0:
    os._exit(not works())
assert os.wait()[1] == 0 and works()
"""


def test_a_forked_child_can_run_it(replica):
    done = subprocess.run([sys.executable, "-c", FORKING, str(replica.address)], timeout=60)
    assert done.returncode == 0


def test_run_and_bench_take_a_name(replica, tmp_path):
    def cli(*arguments):
        command = [*NNDRIVER, *arguments, "add", "--server", str(replica.address), "--json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    np.save(tmp_path / "x.npy", X)
    cli("run", "--input", "x.npy", "--output", "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), X + 1)
    assert cli("bench", "--runs", "2", "--trace", "trace.json")["placement"] == ["watched"]
