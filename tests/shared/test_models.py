"""Real models, over gRPC, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import nndriver
from benchmarks.suite import (
    BOX_SELECTION,
    assert_same_strong_detections,
    assert_within_bounds,
    judge_for,
    photo_inputs,
    random_inputs,
    read_manifest,
    takes_photos,
)
from nndriver.formats.tflite.reader import TfliteFile
from nndriver.formats.tflite.writer import TfliteWriter
from tests.formats.tflite.test_decoding import assert_decoded_alike
from tests.shared.data import DATA
from tests.support.litert import litert_stream, run_litert
from tests.support.models import assert_agree
from tests.support.widening import with_float_weights

MODELS = DATA / "models"
MANIFEST = read_manifest(MODELS)
COMPUTES = ("reference", "opencl,reference", "litert")
CLASSES = {"cat": 286, "coffee": 968}


def samples(entry, wanted):
    found = {}
    if takes_photos(wanted):
        for photo in CLASSES:
            found[photo] = photo_inputs(entry, MODELS / f"photo_{photo}.png", wanted)
    if not entry.get("constant_on_random_input"):  # Those would compare noise around a constant.
        found |= {seed: random_inputs(entry, seed) for seed in range(2)}
    return found


@pytest.mark.parametrize("name", MANIFEST)
def test_model(service, name):
    entry, content = MANIFEST[name], (MODELS / f"{name}.tflite").read_bytes()
    model = nndriver.Model.from_tflite(content)
    prepared = {compute: service(compute).prepare(model) for compute in COMPUTES}
    types = [operation.type for operation in model.main.operations]
    assert prepared["opencl,reference"].placement == ["opencl"] * len(types)
    for sample, inputs in samples(entry, prepared["reference"].inputs).items():
        expected = run_litert(content, inputs, judge_for(entry))
        results = {compute: each.execute(inputs) for compute, each in prepared.items()}
        for outputs in results.values():
            assert_within_bounds(entry, outputs, expected)
            if BOX_SELECTION in types:
                assert_same_strong_detections(outputs, expected)
            if "imagenet" in entry["tags"] and sample in CLASSES:
                assert outputs[0].argmax() == CLASSES[sample]
        if "hybrid" in entry["tags"]:
            in_float = run_litert(with_float_weights(content), inputs)
            for compute in COMPUTES[:2]:
                assert_within_bounds({}, results[compute], in_float)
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


@pytest.mark.parametrize("name", MANIFEST)
def test_two_rows_at_once(litert, name):
    """For three steps, so that each row's variables are seen to be its own."""
    entry, model = MANIFEST[name], nndriver.Model.load(MODELS / f"{name}.tflite")
    selects_boxes = any(each.type == BOX_SELECTION for each in model.main.operations)
    device = nndriver.open(["litert", "reference"]) if selects_boxes else litert
    alone, together = device.prepare(model), device.prepare(nndriver.with_batch(model, 2)).stream()
    streams, photos = [alone.stream(), alone.stream()], [*samples(entry, alone.inputs).values()]
    for step in range(3 if model.variables.written else 1):
        rows = [random_inputs(entry, 2 * step + row) for row in range(2)] if step else photos[:2]
        outputs = together.execute([*map(np.concatenate, zip(*rows, strict=True))])
        for row, (stream, inputs) in enumerate(zip(streams, rows, strict=True)):
            assert_agree([each[row : row + 1] for each in outputs], stream.execute(inputs))


@pytest.mark.parametrize("name", MANIFEST)
def test_the_quick_reader(name):
    assert_decoded_alike((MODELS / f"{name}.tflite").read_bytes())
