"""Binaries and plans on disk, and builds in other processes."""

import linecache
import os
import stat

import numpy as np
import pytest

import nndriver
from nndriver_opencl import backend
from nndriver_opencl.building import workers
from nndriver_opencl.building.cache import Cache
from nndriver_opencl.building.compiler import Compiler
from nndriver_opencl.tuning import plan_cache
from tests.support.disks import DAMAGES
from tests.support.models import I32, NONE, Builder, refused


def scaled_pick(factor):
    b = Builder()
    picked = b.op("GATHER", b.input([3]), 0, b.input([2], I32))
    return b.model(b.op("MUL", picked, b.constant(np.float32([factor])), NONE))


def run(model, indexes=(2, 0)):
    """As a new process would."""
    with nndriver.open("opencl") as device:
        return device.prepare(model).execute([np.float32([1, 2, 3]), np.int32(indexes)])[0].tolist()


@pytest.fixture
def made(opencl, tmp_path, monkeypatch):
    """What has had to be made anew, with the cache in `tmp_path`."""
    monkeypatch.setenv("NNDRIVER_CACHE_DIR", str(tmp_path))
    log, build, schedule = [], Compiler._build, backend.schedule
    monkeypatch.setattr(Compiler, "_build", lambda *a: log.append("binary") or build(*a))
    monkeypatch.setattr(backend, "schedule", lambda *a: log.append("plan") or schedule(*a))
    assert run(scaled_pick(2)) == [6, 2]
    log.clear()
    return log


def test_a_warm_start_makes_nothing_and_keeps_its_messages(made, tmp_path):
    assert run(scaled_pick(2)) == [6, 2]
    with refused("operation 0 .GATHER.: an index is out of range"):
        run(scaled_pick(2), (3, 0))
    assert made == []
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


def test_other_weights_get_another_plan_and_the_same_binary(made):
    assert run(scaled_pick(5)) == [15, 5]
    assert made == ["plan"]


def test_other_code_gets_another_plan(made, monkeypatch):
    monkeypatch.setattr(plan_cache, "_code_digest", lambda: b"a later release")
    assert run(scaled_pick(2)) == [6, 2]
    assert made == ["plan"]


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_entries_are_made_again(made, tmp_path, damage):
    for path in [*(tmp_path / "opencl").iterdir()]:
        damage(path)
    assert run(scaled_pick(2)) == [6, 2]
    assert {*made} == {"plan", "binary"}
    made.clear()
    assert run(scaled_pick(2)) == [6, 2]
    assert made == []


def test_a_folder_that_cannot_be_written_costs_only_time(opencl, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NNDRIVER_CACHE_DIR", str(tmp_path / "file"))
    assert run(scaled_pick(2)) == [6, 2]


def test_the_least_used_entries_go_first(tmp_path):
    cache = Cache(tmp_path, most_bytes=4 * 4096)
    for number in range(7):
        cache.put(bytes([number]), bytes(1000))
        os.utime(tmp_path / f"0{number}.entry", (number, number))
        assert cache.get(b"\0") == bytes(1000)
    assert sorted(path.stem for path in tmp_path.glob("*.entry")) == ["00", "05", "06"]


def test_kernels_leave_no_generated_python_behind(opencl):
    run(scaled_pick(2))
    before = len(linecache.cache)
    assert run(scaled_pick(3)) == [9, 3]
    assert len(linecache.cache) <= before


def test_a_worker_builds_and_a_bad_source_ends_only_its_job(opencl_backend, monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 60)
    compiler = Compiler(opencl_backend.opencl.context, Cache(None))
    compiler.workers.most = 1
    compiler.workers.expect(programs=2, characters=10**6)
    good = compiler.workers.offer("__kernel void one(__global int* x) { *x = 1; }")
    bad = compiler.workers.offer("not OpenCL")
    assert compiler._load(good.result()).kernel_names == "one"
    assert bad.result() is None
    sources = [f"__kernel void k{n}(__global int* x) {{ *x = 1; }}" for n in range(2)]
    built = compiler.programs(sources)
    assert [built[source].kernel_names for source in sources] == ["k0", "k1"]
