"""Small files that break the HAL's rules or lack its types, against LiteRT's stored answers."""

import numpy as np
import pytest

import nndriver
from tests.shared.data import DATA
from tests.support.models import assert_agree

FILES = DATA / "failing"
NAMES = sorted(path.stem for path in FILES.glob("*.npz"))
assert NAMES, f"{FILES} has no stored answers"


def numbered(arrays, prefix):
    return [arrays[f"{prefix}_{n}"] for n in range(sum(x.startswith(prefix) for x in arrays))]


@pytest.mark.parametrize("compute", ["reference", "opencl", "litert", "opencl,litert"])
@pytest.mark.parametrize("name", NAMES)
def test_the_answer_is_litert_s(name, compute):
    arrays = dict(np.load(FILES / f"{name}.npz"))
    with nndriver.open(compute=compute.split(",")) as device:
        prepared = device.prepare(nndriver.Model.load(FILES / f"{name}.tflite"))
        assert_agree(prepared.execute(numbered(arrays, "input")), numbered(arrays, "output"))


def test_a_table_in_the_second_signature():
    interpreter = nndriver.Interpreter(str(FILES / "table_in_second_signature.tflite"))
    outputs = interpreter.get_signature_runner("s1")(x0=np.arange(8, dtype=np.float32)[None])
    assert outputs["y0"].tolist() == [[b"?", b"one", b"two", *[b"?"] * 5]]
