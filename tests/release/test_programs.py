"""A user's program and a third party's backends, under both versions."""

import json

import numpy as np

import nndriver


def test_a_program_sees_the_same(released, today, models, tmp_path):
    then, now = (
        tree.run("application.py", models, NNDRIVER_SERVICE_DIR=tmp_path)
        for tree in (released, today)
    )
    assert now == then
    assert now["hooks"] == ["device_tensor", "pinned_bytes", "profile", "run_on_device"]
    for name in ("negation", "hooked"):
        assert now[name]["placement"] == ["reference", name]
        assert now[name]["runs"] == [[[-1, -0.5, -0.25, -0.125]]] * 3
        assert now[name]["state"] == [[32767, 32771], [-32765, -32763], [32767, 32771]]
    assert now["hooked"]["kernels"] == [[[1], 1234, 32, 4]]


def test_a_backend_is_asked_to_tune(released, today, models):
    command = ["-m", "nndriver", "tune", models / "dense.json", "--json"]
    for tree in (released, today):
        report = json.loads(tree.python(*command, "--level", "rapid", "-c", "hooked,reference"))
        assert report["models"][0]["kept_in"] == ["1 nodes at RAPID"]


def test_a_service_runs_a_released_backend(today, models):
    x = np.float32([1, 4])
    with (
        today.serving("-c", "hooked,reference") as service,
        nndriver.connect(service.address) as device,
    ):
        prepared = device.prepare(nndriver.Model.load(models / "negated_rsqrt.json"))
        assert prepared.placement == ["reference", "hooked"]
        assert [prepared.execute([x])[0].tolist() for _ in range(6)] == [[-1, -0.5]] * 6
        stream = device.prepare(nndriver.Model.load(models / "large_state.tflite")).stream()
        assert [stream.execute([x])[0][1] for _ in range(3)] == [32771, -32763, 32771]
