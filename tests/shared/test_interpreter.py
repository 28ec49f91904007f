"""LiteRT's interfaces on real models, beside LiteRT itself."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

from nndriver.interpreter import CompiledModel, Interpreter
from tests.interpreter.scripts import assert_same, invoke, run_compiled
from tests.shared.data import DATA
from tests.support.models import noise

PLAIN = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
MODELS = sorted((DATA / "models").glob("*.tflite"))


def inputs_for(interpreter):
    """Integers that are not quantized may be indexes."""
    return [
        noise(tuple(x["shape"]), x["dtype"]) * (x["dtype"] not in (np.int32, np.int64))
        for x in interpreter.get_input_details()
    ]


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_details_are_litert_s_and_both_interfaces_agree(path):
    ours, theirs = Interpreter(path, compute="litert"), litert.Interpreter(path)
    for name in ("_get_ops_details", "_get_full_signature_list", "get_tensor_details"):
        assert_same(getattr(ours, name)(), getattr(theirs, name)())
    ours.allocate_tensors()
    compiled, inputs = CompiledModel.from_file(path, compute="litert"), inputs_for(ours)
    assert_same(run_compiled(compiled, *inputs), invoke(ours, *inputs))


@pytest.mark.parametrize(
    "name", ["face_detection_full_range_sparse", "mlperf_resnet8_float32", "mnist_lstm_float32"]
)
def test_every_intermediate_tensor_is_litert_s(name):
    ours, theirs = pair = [
        make(DATA / f"models/{name}.tflite", None, None, None, PLAIN, True)
        for make in (Interpreter, litert.Interpreter)
    ]
    for each in pair:
        each.allocate_tensors()
        invoke(each, *inputs_for(each))
    for index in np.concatenate([each["outputs"] for each in ours._get_ops_details()]):
        found, expected = (np.float64(x.get_tensor(index)) for x in (ours, theirs))
        assert found.shape == expected.shape
        assert np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected)
