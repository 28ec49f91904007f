"""Files that the released version wrote open whole today."""

import json

import numpy as np
import pytest

KEY_PREFIX = "sha256:"


@pytest.fixture(scope="module")
def stored(released, models, tmp_path_factory):
    """A folder with the released service's store and HAL cache, and what is in that store."""
    folder = tmp_path_factory.mktemp("stored")
    with released.serving("-c", "reference", "--store", folder) as service:
        uploaded = released.run("stored.py", "upload", service.address, models, folder)
        assert released.run("stored.py", "write_hal_cache", service.address, folder) == [5, 2]
    return folder, uploaded


def assert_same_output(output, expected):
    """To within the order of a float sum."""
    np.testing.assert_allclose(output, expected, rtol=1e-5, atol=1e-5)


def test_stored_models_run_by_their_keys_and_the_hal_s_cache_prepares(released, today, stored):
    folder, uploaded = stored
    keys = {name: KEY_PREFIX + each["file"] for name, each in uploaded.items()}
    with today.serving("-c", "reference", "--store", folder) as service:
        outputs = released.run("stored.py", "run_by_key", service.address, folder, json.dumps(keys))
        for client in (released, today):
            assert client.run("stored.py", "read_hal_cache", service.address, folder) == [5, 2]
    for name, each in uploaded.items():
        assert_same_output(outputs[name], each["output"])


@pytest.mark.parametrize("client", ["released", "today"])
def test_a_model_has_the_same_key_and_file(request, today, models, stored, tmp_path, client):
    """It also loads each released operation list and `.tflite` file."""
    folder, then = stored
    with today.serving("-c", "reference", "--store", tmp_path) as service:
        now = request.getfixturevalue(client).run(
            "stored.py", "upload", service.address, models, tmp_path
        )
    for name, each in then.items():
        assert now[name]["file"] == each["file"], name
        old, new = (path / "v1" / each["file"] for path in (folder, tmp_path))
        assert new.read_bytes() == old.read_bytes(), name
        assert_same_output(now[name]["output"], each["output"])


@pytest.mark.usefixtures("opencl_backend")
def test_a_tuning_file_is_used_and_kept(released, today, models, tmp_path):
    """A layer that counts as tuned is not timed again, so its entry stays as it was."""
    file = tmp_path / "tuning.json"
    tune = ["-m", "nndriver", "tune", "-c", "opencl", "--level", "rapid", models / "dense.json"]
    released.python(*tune, NNDRIVER_TUNING_FILE=file)
    content = file.read_bytes()
    (product,) = json.loads(content)["products"]
    written = file.stat().st_mtime_ns
    today.python("-W", "error::UserWarning", *tune, NNDRIVER_TUNING_FILE=file)
    assert (file.read_bytes(), file.stat().st_mtime_ns) == (content, written)
    today.python(*tune, "--batch", 2, NNDRIVER_TUNING_FILE=file)
    products = json.loads(file.read_bytes())["products"]
    assert len(products) == 2 and product in products
