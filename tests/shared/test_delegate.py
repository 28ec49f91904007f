"""Real models in stock LiteRT with the delegate, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate

import nndriver
from benchmarks.suite import (
    assert_same_strong_detections,
    assert_within_bounds,
    judge_for,
    random_inputs,
)
from nndriver.compiler.executable import describe_model
from tests.shared.test_models import MANIFEST, MODELS, samples
from tests.shared.test_transformers import filled, judged
from tests.support import native
from tests.support.delegate import delegated, invoke, left_to_litert
from tests.support.litert import litert_stream

pytestmark = native.needs_compiler

RESOURCE_OPERATORS = {"CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}


@pytest.fixture(scope="module")
def delegate(service, service_address):
    """Gives a delegate to the service with that `compute`."""

    def load(compute):
        service(compute)
        return load_delegate(str(native.library("delegate")), {"server": service_address(compute)})

    return load


@pytest.mark.parametrize("name", MANIFEST)
def test_model(delegate, name):
    entry, content = MANIFEST[name], (MODELS / f"{name}.tflite").read_bytes()
    model = nndriver.Model.from_tflite(content)
    interpreter = delegated(content, delegate("litert"), OpResolverType.AUTO)
    assert set(left_to_litert(interpreter)) <= RESOURCE_OPERATORS
    steps = [next(iter(samples(entry, describe_model(model)[0]).values()))]
    if model.variables.written:
        steps += [random_inputs(entry, seed) for seed in range(20)]
    judge = litert_stream(content, judge_for(entry))
    for inputs in steps:
        outputs, expected = invoke(interpreter, inputs), judge(inputs)
        assert_within_bounds(entry, outputs, expected)
        if name.startswith("ssd"):
            assert_same_strong_detections(outputs, expected)


def test_a_second_signature(delegate):
    entry = MANIFEST["toy_transformer_kv_cache"]
    path, key = str(MODELS / entry["file"]), entry["signatures"][1]["key"]
    runner = Interpreter(path, experimental_delegates=[delegate("litert")]).get_signature_runner(
        key
    )
    details = runner.get_input_details()
    inputs = dict(zip(details, random_inputs(entry, 0, [*details.values()]), strict=True))
    outputs = runner(**inputs)
    for name, wanted in Interpreter(path).get_signature_runner(key)(**inputs).items():
        assert np.linalg.norm(outputs[name] - wanted) <= 1e-4 * np.linalg.norm(wanted)


def test_a_decoder_with_composites_and_blockwise_weights(delegate):
    interpreter = delegated(filled("tiny_decoder_int4"), delegate("reference"))
    assert set(left_to_litert(interpreter)) == {"STABLEHLO_COMPOSITE"}
    runner = interpreter.get_signature_runner("decode")
    inputs, expected = judged("tiny_decoder_int4", "decode")
    outputs = runner(**{key: inputs[x["name"]] for key, x in runner.get_input_details().items()})
    for key, detail in runner.get_output_details().items():
        wanted = expected[detail["name"]]
        assert np.linalg.norm(outputs[key] - wanted) <= 1e-4 * np.linalg.norm(wanted), key
