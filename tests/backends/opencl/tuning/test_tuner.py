"""What the tuner keeps, and how it is used. A stand-in clock decides which tiling is fastest."""

import json
from dataclasses import replace

import pytest

import nndriver
from nndriver.backend.contract import TuningLevel
from nndriver.backend.discovery import start_backends
from nndriver.tools.tuning import tune_model
from nndriver_opencl import backend
from nndriver_opencl.kernels.packing import MatrixPacking
from nndriver_opencl.kernels.tiling.cost import default_tiling, estimated_time
from nndriver_opencl.kernels.tiling.layouts import Operands, Product, Tiling, legal_layouts
from nndriver_opencl.targets.hardware import Hardware
from nndriver_opencl.tuning import tuner
from nndriver_opencl.tuning.file import TuningFile, Winner, tuned_tiling
from tests.backends.opencl.layers import KINDS, conv
from tests.support.models import Builder, assert_matches_reference, refused

GPU = Hardware(True, 132, 1024, 49152)
VERSION_1 = """{"version": 1, "device": "a GPU", "products": [{"level": "NORMAL",
  "shape": {"pixels": 196, "depth_quads": 16, "channel_quads": 96, "operands": "byte",
    "loads_per_quad": 1, "stored_quads": 4, "packed": true, "batches": 1, "persistent": true,
    "longest_run": 0},
  "tiling": {"pixels_per_thread": 4, "pixel_threads": 4, "channel_threads": 16, "slices": 1,
    "quads_per_thread": 1, "tensor_cores": true}}]}"""


def layer():
    b = Builder()
    return b.model(conv(b, b.input([1, 6, 6, 8], *KINDS["int8"]), 8, 12))


def tune(progress=lambda *_: None):
    (place,) = tune_model(layer(), start_backends("opencl"), False, TuningLevel.RAPID, progress)
    return place


@pytest.fixture
def file(opencl, tmp_path, monkeypatch):
    monkeypatch.setenv("NNDRIVER_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.fixture
def tried(file, monkeypatch):
    """Two rounds really run, and the second is then called the faster."""
    monkeypatch.setitem(tuner._ROUNDS, TuningLevel.RAPID, 2)
    log, time_tilings = [], tuner.time_tilings

    def with_a_stand_in_clock(*arguments):
        ((shape, times),) = time_tilings(*arguments).items()
        log.extend(times)
        return {shape: dict(zip(times, (2, 1), strict=True))}

    monkeypatch.setattr(tuner, "time_tilings", with_a_stand_in_clock)
    return log


def test_the_winner_is_kept_and_used(file, tried, reference, monkeypatch):
    steps = []
    assert tune(lambda *step: steps.append(step)) == str(file)
    assert (steps[0], steps[-1]) == ((0, 2), (2, 2))
    used, plan_of = [], backend.plan_of
    monkeypatch.setattr(backend, "plan_of", lambda s, **k: used.append(s) or plan_of(s, **k))
    assert_matches_reference(nndriver.open("opencl"), reference, layer())
    assert used[0].kernels[0].layout.tiling == tried[1]
    tune()
    assert len(tried) == 2  # The layer is not timed again.


def test_tuning_as_a_model_is_prepared(file, tried, monkeypatch):
    monkeypatch.setenv("NNDRIVER_TUNE", "rapid")
    nndriver.open("opencl").prepare(layer())
    assert len(json.loads(file.read_text())["products"]) == 1
    monkeypatch.setenv("NNDRIVER_TUNE", "quick")
    with refused("rapid, normal or exhaustive", "DEVICE_UNAVAILABLE"):
        nndriver.open("opencl")


def test_a_winner_that_is_wrong_is_not_kept(file, tried, monkeypatch, caplog):
    pack, of = MatrixPacking.pack, MatrixPacking.of

    class Wrong(MatrixPacking):
        def pack(self, data):
            return (piece + 1 for piece in pack(self, data))

    def choose(weights, layout):
        right = of(weights, layout)
        return Wrong(**vars(right)) if layout.tiling in tried[1:] else right

    monkeypatch.setattr(MatrixPacking, "of", choose)
    tune()
    assert json.loads(file.read_text())["products"] == []
    assert "wrong result" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1[:99], "line 2"),
        ('{"version": 3}', "its version is 3"),
        (VERSION_1, "it is for 'a GPU'"),
        ("[]", "list indices"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_alone(file, reference, caplog, content, cause):
    file.write_text(content)
    assert_matches_reference(nndriver.open("opencl"), reference, layer())
    assert "running untuned" in caplog.text
    with refused(f"cannot read the tuning file .*{cause}"):
        tune()
    assert file.read_text() == content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_whole(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("NNDRIVER_TUNING_DIR", str(tmp_path))
    (tmp_path / "a-gpu.tuning.json").write_text(VERSION_1, encoding)
    shape = Product(196, 16, 96, Operands.BYTE, 1, 4, persistent=True)
    winner = Winner(Tiling(4, 4, 16, 1, 1, True), TuningLevel.NORMAL)
    assert TuningFile("a GPU").read() == {shape: winner}
    TuningFile("a GPU").add({replace(shape, pixels=49): winner})
    assert len(TuningFile("a GPU").read()) == 2


def test_only_a_tuning_that_a_plan_uses_makes_it_stale(file, tmp_path, monkeypatch):
    monkeypatch.setenv("NNDRIVER_CACHE_DIR", str(tmp_path))
    made, plan_of = [], backend.plan_of
    monkeypatch.setattr(backend, "plan_of", lambda s, **k: made.append(s) or plan_of(s, **k))
    nndriver.open("opencl").prepare(layer())
    device = start_backends("opencl")["opencl"].opencl
    own = made[0].kernels[0].layout.shape
    near, far = replace(own, pixels=40), replace(own, pixels=4000)
    first, second = (each.tiling for each in legal_layouts(own, device.hardware)[:2])

    def is_stale_after(shape, tiling, level=TuningLevel.RAPID):
        TuningFile(device.name).add({shape: Winner(tiling, level)})
        made.clear()
        nndriver.open("opencl").prepare(layer())
        return bool(made)

    assert not is_stale_after(far, first)
    assert is_stale_after(near, first)
    assert is_stale_after(near, second)
    assert is_stale_after(own, second)
    assert not is_stale_after(near, first)  # It no longer lends.
    assert not is_stale_after(own, second, TuningLevel.NORMAL)
    assert is_stale_after(own, first)


def test_a_near_shape_borrows_and_a_far_one_does_not():
    shape = Product(3136, 32, 32, Operands.FLOAT, 1, 1)
    near, far = replace(shape, pixels=3200), replace(shape, pixels=49)
    second = sorted(legal_layouts(near, GPU), key=lambda each: estimated_time(each, GPU))[1].tiling
    winners = {shape: Winner(second, TuningLevel.RAPID)}
    assert tuned_tiling(winners, near, GPU) == second != default_tiling(near, GPU)
    assert tuned_tiling(winners, far, GPU) == default_tiling(far, GPU)


def test_a_stored_tiling_that_is_not_legal_is_not_used():
    shape = Product(3136, 32, 32, Operands.FLOAT, 1, 1)
    winners = {shape: Winner(Tiling(64, 64, 64, 64), TuningLevel.RAPID)}
    assert tuned_tiling(winners, shape, GPU) == default_tiling(shape, GPU)
