"""The paths of the C libraries, whether or not they were built."""

import json

import pytest

import nndriver
from nndriver import libraries
from nndriver.cli.devices import devices


def test_a_library_is_found_or_explained(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(libraries, "_FOLDER", tmp_path)
    (built := tmp_path / "libneuralnetworks.so").touch()
    assert nndriver.nnapi_path() == str(built)
    with pytest.raises(nndriver.DriverError, match="was not built. Get a C compiler") as raised:
        nndriver.delegate_path()
    devices(as_json=True)
    assert json.loads(capsys.readouterr().out)["libraries"] == [
        {"name": "delegate", "path": None, "reason": raised.value.message},
        {"name": "nnapi", "path": str(built), "reason": None},
    ]
