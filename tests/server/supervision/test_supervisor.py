"""Several workers behind one address."""

import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import negation
from tests.support.service import NNDRIVER, eventually

X = np.float32([1, 2, 3, 4])
CLIENTS = 8


@pytest.mark.parametrize("where", [{}, {"listen": "127.0.0.1:0"}], ids=["socket", "port"])
def test_clients_are_spread_and_one_loss_leaves_the_rest(start, where):
    service = start("--workers", 2, **where)
    if not where:
        assert stat.S_IMODE(Path(service.address.removeprefix("unix:")).stat().st_mode) == 0o600
    with ExitStack() as cleanup:
        for _ in range(CLIENTS):
            prepared = cleanup.enter_context(service.connect()).prepare(negation())
            with prepared.burst() as burst:
                assert burst.execute([X])[0].tolist() == prepared.execute([X])[0].tolist()
        sessions = [service.metric("nndriver_sessions", worker=each) for each in "01"]
        assert sum(sessions) == CLIENTS and min(sessions) >= CLIENTS // 2 - 1
        service.workers()[0].kill()
        assert eventually(service.restarts)
        assert service.get("/readyz")[0] == 200
        assert service.outcome(negation()) == -1
        assert service.metric("nndriver_sessions") >= min(sessions)
    assert eventually(lambda: service.metric("nndriver_worker_ready") == 2)
    second = [*NNDRIVER, "serve", "-c", "reference", "--workers", "2", "--listen", service.address]
    assert "cannot listen" in subprocess.run(second, capture_output=True, text=True).stderr
    service.process.terminate()
    assert service.process.wait(60) == 0


def test_each_device_gets_a_worker(start, opencl_backend):
    if not opencl_backend.opencl.context.devices[0].platform.name.startswith("Portable"):
        pytest.skip("only PoCL can show two devices in place of one")
    service = start(compute="opencl", POCL_DEVICES="pthread basic")
    chosen = [each.environ().get("NNDRIVER_DEVICE") for each in service.workers()]
    assert sorted(chosen, key=str) == ["1", None]
    with service.connect() as first, service.connect() as second:
        names = {each.get_capabilities().backends[0].device for each in (first, second)}
        assert len(names) == 2
        for device in (first, second):
            assert device.prepare(negation()).execute([X])[0].tolist() == (-X).tolist()
