"""Feedback and a choice of outputs, over a service."""

import asyncio
from contextlib import ExitStack

import pytest

import nndriver
from nndriver.server.settings import Settings
from nndriver.transport.uploads import Upload
from tests.support.balancer import balancing, plain
from tests.support.decoders import ROW, summing, summing_file
from tests.support.models import assert_agree, refused
from tests.support.replica import Replica


@pytest.fixture
def replica(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/sum.tflite").write_bytes(summing_file())
    settings = Settings(model_folder=tmp_path / "models", store_folder=tmp_path / "store")
    with Replica(settings) as replica:
        replica.server.load_models(strict=True)
        yield replica


@pytest.fixture(params=[True, False], ids=["near", "far"])
def device(request, replica):
    with nndriver.connect(str(replica.address), shared_memory=request.param, reconnect=60) as found:
        yield found


@pytest.fixture(params=["uploaded", "named"])
def prepare(request, device):
    if request.param == "named":
        return lambda signature, **options: device.open_model("sum", signature=signature, **options)
    return lambda signature, **options: device.prepare(summing(signature), **options)


def test_signatures_share_their_state_until_a_restart(prepare, replica):
    step = prepare("step", feedback=True, outputs=["y"]).stream()
    fill = prepare("fill", feedback=True).stream(sharing=step)
    for _ in range(2):
        with refused("input"):
            fill.execute([ROW[0]])
        assert fill.execute([ROW]) == fill.execute([ROW]) == []
        assert_agree(step.execute([ROW]), [-21 * ROW])
        replica.vanish()
        replica.start()
        replica.server.load_models(strict=False)
        with refused("the stream's state is lost", "DEVICE_UNAVAILABLE"):
            step.execute([ROW])
        step.reset(keep_resources=True)


def test_each_choice_is_a_model_of_its_own(prepare):
    whole, y, z = prepare("step"), prepare("step", outputs=["y"]), prepare("step", outputs=["z"])
    assert len(whole.stream().execute([ROW] * 3)) == 4
    assert_agree(y.execute([ROW] * 3) + z.execute([ROW] * 3), [-2 * ROW, 3 * ROW + 1])
    with refused("there is no output 'w'"):
        prepare("step", outputs=["w"])


def test_a_replaced_named_model_is_not_rewired_in_silence(device, replica):
    old = device.open_model("sum", outputs=["y"])
    (replica.settings.model_folder / "sum.tflite").write_bytes(summing_file(last="ABS"))
    replica.vanish()
    replica.start()
    replica.server.load_models(strict=False)
    with refused("'sum' has been replaced", "DEVICE_UNAVAILABLE"):
        old.execute([ROW] * 3)


def test_the_store_keeps_the_wiring(device, replica, monkeypatch):
    prepared = device.prepare(summing(), outputs=["y"])
    replica.vanish()
    replica.start()
    monkeypatch.delattr(Upload, "message")
    assert_agree(prepared.execute([ROW] * 3), [-2 * ROW])


def test_a_file_is_sent_once_for_all_signatures(device, tmp_path, monkeypatch):
    (path := tmp_path / "large.tflite").write_bytes(summing_file(ballast=2**18))
    step = device.prepare(nndriver.Model.load(path, signature="step"), feedback=True).stream()
    monkeypatch.delattr(Upload, "message")
    fill = device.prepare(nndriver.Model.load(path, signature="fill"), feedback=True)
    fill.stream(sharing=step).execute([ROW])
    assert_agree(step.execute([ROW])[:1], [-11 * ROW])


def test_a_named_model_s_options_reach_every_replica_of_a_round_robin(replica):
    with ExitStack() as stack:
        other = stack.enter_context(Replica(replica.settings))
        other.server.load_models(strict=True)
        addresses = [replica.address, other.address]
        balancer = stack.enter_context(balancing(plain("roundrobin", 2), addresses))
        device = stack.enter_context(nndriver.connect(balancer.address, 60, shared_memory=False))
        prepared = device.open_model("sum", outputs=["y"])
        for _ in range(8):
            assert_agree(prepared.execute([ROW] * 3), [-2 * ROW])


def test_asyncio(replica):
    async def main():
        async with await nndriver.connect_async(str(replica.address)) as device:
            fill = await device.open_model("sum", signature="fill", feedback=True)
            step = await device.prepare(summing(), feedback=True, outputs=["y"])
            return await fill.execute([ROW]) + await step.execute([ROW])

    assert_agree(asyncio.run(main()), [-ROW])
