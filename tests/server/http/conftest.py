import json

import numpy as np
import pytest

import nndriver
from nndriver.formats.tflite.writer import TfliteWriter
from tests.support.http import http_front
from tests.support.inference import adding, serving
from tests.support.models import Builder

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "object"]


def reshaping(dtype):
    """A .tflite file that turns x of [2] into y of [1, 2]."""
    writer = TfliteWriter()
    x, y = writer.tensor([2], dtype, name="x"), writer.tensor([1, 2], dtype, name="y")
    writer.operator("RESHAPE", [x, writer.constant(np.int32([1, 2]))], [y])
    writer.set_boundary([x], [y])
    return writer.to_bytes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, shape in {"add": [4], "a b": [4], "free": [0], "matrix": [2, 3]}.items():
        (folder / f"{name}.json").write_text(adding(1, shape))
    for dtype in DTYPES:
        (folder / f"{dtype}.tflite").write_bytes(reshaping(dtype))
    b = Builder()
    left, right = b.input([4], name="left"), b.input([4], name="right")
    outputs = [b.op("SUB", left, right, 0), b.op("MUL", left, right, 0)]
    for index, name in zip(outputs, ("difference", "product"), strict=True):
        b.operands[index]["name"] = name
    (folder / "pair.json").write_text(json.dumps(b.document(*outputs)))
    (folder / "broken.json").write_text("{")
    return folder


@pytest.fixture(scope="module")
def named(folder):
    """A server with those models."""
    with (
        nndriver.open(compute=["litert", "reference"]) as device,
        serving(device, model_folder=folder) as (server, _),
    ):
        yield server


@pytest.fixture(scope="module")
def http(named):
    with http_front(named) as http:
        yield http
