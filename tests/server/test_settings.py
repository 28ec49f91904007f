"""What the operator of a service can ask for."""

import json
import stat

import numpy as np

import nndriver
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from tests.support.inference import adding, serving, tensors
from tests.support.models import Builder, negation

X = np.float32([1, 2, 3, 4])


def test_unsupported_operations_change_only_the_answers(reference):
    b, settings = Builder(), Settings(unsupported_operations=frozenset({1, 7}))
    model = b.model(b.op("NEG", b.op("NEG", b.input([4]))))
    with Server(reference, Address.parse("127.0.0.1:0"), settings) as server:
        device = nndriver.connect(str(server.address))
        assert device.get_supported_operations(model) == [True, False]
        np.testing.assert_array_equal(device.prepare(model).execute([X])[0], X)


def test_dumps(reference, tmp_path):
    settings = Settings(dump_folder=tmp_path / "dumps", profile=True)
    with Server(reference, Address.parse("127.0.0.1:0"), settings) as server:
        prepared = nndriver.connect(str(server.address)).prepare(negation())
        prepared.execute([X])
        with prepared.burst() as burst:
            burst.execute([2 * X])
            burst.execute([3 * X])
    files = {path.name.partition("_")[2]: path for path in settings.dump_folder.iterdir()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in files.values()} == {0o600}
    for run in (1, 2, 3):
        np.testing.assert_array_equal(np.load(files[f"{run}_input_0.npy"]), run * X)
        np.testing.assert_array_equal(np.load(files[f"{run}_output_0.npy"]), -run * X)
        assert json.loads(files[f"{run}_profile.json"].read_text())[0]["name"] == "NEG"


def test_named_models_are_dumped_too(reference, tmp_path):
    (file := tmp_path / "m.json").write_text(adding(1))
    with serving(reference, model_files={"m": file}, dump_folder=tmp_path / "d") as (_, client):
        client.infer("m", tensors(x=X))
    assert [np.load(each).tolist() for each in sorted((tmp_path / "d").iterdir())] == [
        X.tolist(),
        (X + 1).tolist(),
    ]
