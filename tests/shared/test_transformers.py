"""A converter's real transformer graphs, against LiteRT in float on the same weights."""

import json
import runpy
from functools import cache

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from typer.testing import CliRunner

import nndriver
from nndriver.cli import app
from tests.shared.data import DATA
from tests.support.widening import with_float_weights

FOLDER = DATA / "transformers"
CASES = [
    *((f"tiny_encoder_{kind}", "serving_default") for kind in ("f32", "int8")),
    *(
        (f"tiny_decoder_{kind}", signature)
        for kind in ("f32", "int8", "int4")
        for signature in ("prefill_64", "decode")
    ),
]


@cache
def filled(name):
    return runpy.run_path(FOLDER / "fill.py")["fill"](FOLDER / f"{name}.npz")


def sample(key, detail, random):
    shape = detail["shape"]
    if detail["dtype"] == np.float32:
        return random.normal(size=shape).astype(np.float32)
    if key == "input_pos":
        return np.arange(37, 37 + shape[0], dtype=np.int32)
    if detail["index"] == 0:
        return random.integers(0, 1000, shape, np.int32)
    return np.int32(np.arange(shape[-1]) < 100).reshape(shape)  # An encoder's mask.


@cache
def judged(name, signature):
    """The inputs and the expected outputs, by tensor name."""
    interpreter = Interpreter(
        model_content=with_float_weights(filled(name)),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    runner, random = interpreter.get_signature_runner(signature), np.random.default_rng(0)
    given, made = runner.get_input_details(), runner.get_output_details()
    inputs = {key: sample(key, detail, random) for key, detail in given.items()}
    return (
        {given[key]["name"]: array for key, array in inputs.items()},
        {made[key]["name"]: array for key, array in runner(**inputs).items()},
    )


@pytest.mark.parametrize("compute", ["reference", "opencl"])
@pytest.mark.parametrize(("name", "signature"), CASES)
def test_graph(request, name, signature, compute):
    model = nndriver.Model.from_tflite(filled(name), signature=signature)
    prepared = request.getfixturevalue(compute).prepare(model)
    inputs, expected = judged(name, signature)
    outputs = prepared.execute([inputs[each.name] for each in prepared.inputs])
    assert {*prepared.placement} == {compute} and len(outputs) == len(expected)
    for info, output in zip(prepared.outputs, outputs, strict=True):
        wanted = expected[info.name]
        # Most of a cache is passed through, and would hide an error in the part that is new.
        kept = [x for x in inputs.values() if x.shape == wanted.shape]
        new = np.all([wanted != x for x in kept], axis=0) if kept else ...
        assert output.shape == wanted.shape and wanted[new].size
        assert np.linalg.norm(output - wanted) <= 1e-4 * np.linalg.norm(wanted[new]), info.name


@pytest.mark.parametrize(("name", "signature"), CASES)
def test_composites_and_narrow_weights_are_single_operations(name, signature):
    model = nndriver.Model.from_tflite(filled(name), signature=signature)
    types = {operation.type for operation in model.main.operations}
    assert ("WEIGHT_ONLY_FULLY_CONNECTED" in types) == ("FULLY_CONNECTED" not in types)
    assert ("FULLY_CONNECTED" in types) == name.endswith("f32")
    if "decoder" in name:
        assert types >= {"RMS_NORM", "ATTENTION", "DYNAMIC_UPDATE_SLICE"}
        assert not types & {"SOFTMAX", "RSQRT"}


@pytest.mark.parametrize(
    ("name", "signature"),
    [("tiny_decoder_int8", "decode"), ("tiny_encoder_f32", "serving_default")],
)
def test_verify(tmp_path, name, signature):
    (path := tmp_path / "model.tflite").write_bytes(filled(name))
    options = ["--signature", signature, "--compute", "litert", "--json"]
    result = CliRunner().invoke(app, ["verify", str(path), *options])
    assert result.exit_code == 0, result.output
    checks = json.loads(result.stdout)["checks"]
    assert len(checks) > 100 and checks[-1]["stage"] == "plan" and checks[-1]["error"] > 0
