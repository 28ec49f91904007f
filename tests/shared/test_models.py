"""Real models, over gRPC, against LiteRT's reference kernels.

The bound is 1e-4 for floats and 3 steps for quantized outputs, or twice the widest gap between
LiteRT's own kernel sets, as the manifest records it, where that is larger.
"""

import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nndriver
from nndriver.cli.files import read_inputs
from nndriver.formats.tflite.reader import TfliteFile
from nndriver.formats.tflite.writer import TfliteWriter
from tests.shared.data import DATA
from tests.support.litert import litert_stream, run_litert

MODELS = DATA / "models"
MANIFEST = {
    entry["file"].removesuffix(".tflite"): entry
    for entry in json.loads((MODELS / "manifest.json").read_text())["models"]
}
COMPUTES = ("reference", "opencl,reference", "litert")
BOX_SELECTION = "TFLITE_DETECTION_POSTPROCESS"
CLASSES = {"cat": 286, "coffee": 968}


def random_inputs(entry, seed, tensors=None):
    random, arrays = np.random.default_rng(seed), []
    for tensor in tensors or entry["inputs"]:
        dtype, shape = np.dtype(tensor["dtype"]), tensor["shape"]
        if dtype.kind == "f":
            values = random.uniform(*entry["float_input_range"], shape)
        elif dtype.itemsize <= 2:
            values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        else:
            values = random.integers(0, 100, shape)
        arrays.append(values.astype(dtype))
    return arrays


def samples(entry, wanted):
    found = {}
    if len(wanted[0].shape) == 4 and wanted[0].shape[3] == 3:
        for photo in CLASSES:
            pixel_range = entry.get("float_input_range", (0, 1))
            found[photo] = read_inputs([MODELS / f"photo_{photo}.png"], wanted, pixel_range)
    if not entry.get("constant_on_random_input"):  # Those would compare noise around a constant.
        found |= {seed: random_inputs(entry, seed) for seed in range(2)}
    return found


def assert_within_bounds(entry, outputs, expected):
    for position, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
        gaps = [runs[position] for pair in entry["disagreement"].values() for runs in pair.values()]

        def bound(measure, least, gaps=gaps):
            return max(least, 2 * max((gap[measure] for gap in gaps), default=0))

        error = output.astype(np.float64) - wanted
        if wanted.dtype.kind == "f":
            assert np.linalg.norm(error) <= bound("rel_l2", 1e-4) * np.linalg.norm(wanted)
        elif wanted.dtype.itemsize <= 2:
            assert np.abs(error).max() <= bound("max_steps", 3)
        else:
            assert np.mean(error != 0) <= bound("mismatch_fraction", 0)


def assert_same_strong_detections(outputs, expected):
    """The manifest's bound says nothing here, since weak detections swap places."""
    strong = expected[2] > 0.55
    np.testing.assert_array_equal(outputs[1][strong], expected[1][strong])
    for position in (0, 2):
        np.testing.assert_allclose(outputs[position][strong], expected[position][strong], atol=0.03)


def judge_for(entry):
    only_xnnpack = entry["resolvers"]["ref"] != "ok"
    return OpResolverType.AUTO if only_xnnpack else OpResolverType.BUILTIN_REF


@pytest.mark.parametrize("name", MANIFEST)
def test_model(service, name):
    entry, content = MANIFEST[name], (MODELS / f"{name}.tflite").read_bytes()
    model = nndriver.Model.from_tflite(content)
    prepared = {compute: service(compute).prepare(model) for compute in COMPUTES}
    types = [operation.type for operation in model.main.operations]
    assert prepared["opencl,reference"].placement == [
        "reference" if each == BOX_SELECTION else "opencl" for each in types
    ]
    for sample, inputs in samples(entry, prepared["reference"].inputs).items():
        expected = run_litert(content, inputs, judge_for(entry))
        results = {compute: each.execute(inputs) for compute, each in prepared.items()}
        for outputs in results.values():
            assert_within_bounds(entry, outputs, expected)
            if BOX_SELECTION in types:
                assert_same_strong_detections(outputs, expected)
            if "imagenet" in entry["tags"] and sample in CLASSES:
                assert outputs[0].argmax() == CLASSES[sample]
        if inputs[0].dtype.kind != "f":
            for pair in zip(results["opencl,reference"], results["reference"], strict=True):
                np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("compute", COMPUTES)
def test_a_second_signature(service, compute):
    entry = MANIFEST["toy_transformer_kv_cache"]
    path, key = MODELS / entry["file"], entry["signatures"][1]["key"]
    prepared = service(compute).prepare(nndriver.Model.load(path, signature=key))
    inputs = random_inputs(entry, 0, [vars(each) for each in prepared.inputs])
    runner = Interpreter(str(path)).get_signature_runner(key)
    keys = {
        each["name"]: key
        for key, each in (runner.get_input_details() | runner.get_output_details()).items()
    }
    expected = runner(
        **{keys[info.name]: x for info, x in zip(prepared.inputs, inputs, strict=True)}
    )
    for info, output in zip(prepared.outputs, prepared.execute(inputs), strict=True):
        wanted = expected[keys[info.name]]
        assert np.linalg.norm(output - wanted) <= 1e-4 * np.linalg.norm(wanted)


def with_inner_state_exposed(content):
    """The wake word's own output soon sits at 0, so the values that it stores are compared too."""
    writer = TfliteWriter()
    file = TfliteFile(content)
    writer.root, main = file.root, file.subgraph(0)
    stored = [op.inputs[1] for op in main.operators if file.operator_name(op) == "ASSIGN_VARIABLE"]
    main.outputs = [*main.outputs, *stored]
    return writer.to_bytes()


@pytest.mark.parametrize("compute", COMPUTES)
@pytest.mark.parametrize("name", ["mnist_lstm_float32", "wakeword_okay_nabu_int8"])
def test_100_steps_in_two_interleaved_streams(service, name, compute):
    entry, content = MANIFEST[name], (MODELS / f"{name}.tflite").read_bytes()
    exact = compute != "litert"  # XNNPACK's inner values drift from the reference kernels'.
    content = with_inner_state_exposed(content) if exact else content
    prepared = service(compute).prepare(nndriver.Model.from_tflite(content))
    pairs = [(prepared.stream(), litert_stream(content)) for _ in range(2)]
    for turn in range(200):
        (stream, judge), inputs = pairs[turn % 2], random_inputs(entry, turn)
        outputs, expected = stream.execute(inputs), judge(inputs)
        assert_within_bounds(entry, outputs[:1], expected[:1])
        for pair in zip(outputs[1:], expected[1:], strict=True):
            np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("compute", COMPUTES)
def test_100_steps_with_state_that_the_caller_carries(service, compute):
    entry = MANIFEST["dtln_denoise_1_hybrid"]
    content = (MODELS / entry["file"]).read_bytes()
    prepared, judge = (
        service(compute).prepare(nndriver.Model.from_tflite(content)),
        litert_stream(content),
    )
    states = [np.zeros(prepared.inputs[1].shape, np.float32)] * 2
    for turn in range(200):
        inputs = [random_inputs(entry, turn)[0], states[turn % 2]]
        outputs = prepared.execute(inputs)
        assert_within_bounds(entry, outputs, judge(inputs))
        states[turn % 2] = outputs[1]
