"""The batch axis, and what goes with it: image formats, labels and statistics."""

import json
import zipfile

import numpy as np
import pytest
import tritonclient.grpc as triton

import nndriver
from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.server.calls.inference.signature import MAX_BATCH_SIZE
from nndriver.server.models import named
from tests.server.inference.test_protocol import negating
from tests.support.inference import adding, failing, serving, tensors
from tests.support.models import Builder, noise
from tests.support.service import eventually

SHAPES = {"row": [1, 4], "nhwc": [1, 5, 6, 3], "nchw": [1, 3, 5, 6], "features": [1, 5, 6, 7]}
SCORES = np.float32([[1, 4, 2, 3], [4, 1, 2, 3]])


def mixing_rows():
    """Its first axis is free, and each row's result depends on the others."""
    writer = TfliteWriter()
    x, y = writer.tensor([-1, 4], name="x"), writer.tensor([-1, 4], name="y")
    writer.operator("REVERSE_V2", [x, writer.constant(np.int32([0]))], [y])
    writer.set_boundary([x], [y])
    return writer.to_bytes()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, shape in SHAPES.items():
        (folder / f"{name}.json").write_text(adding(1, shape))
    (folder / "free.tflite").write_bytes(negating([-1, 4]))
    (folder / "mixing.tflite").write_bytes(mixing_rows())
    b = Builder()
    difference = b.op("SUB", b.input([1, 4], name="a"), b.input([1, 4], name="b"), 0)
    (folder / "pair.json").write_text(json.dumps(b.document(difference)))
    with nndriver.open(["reference"]) as device, serving(device, model_folder=folder) as pair:
        yield pair[1]


def best(client, model, x):
    output = triton.InferRequestedOutput("y", 1)
    return client.infer(model, tensors(x=x), outputs=[output]).as_numpy("y").tolist()


@pytest.mark.parametrize("model", ["row", "free"])
def test_independent_rows_make_a_batch_axis(client, model):
    config, metadata = client.get_model_config(model).config, client.get_model_metadata(model)
    assert config.max_batch_size == MAX_BATCH_SIZE
    assert config.input[0].dims == config.output[0].dims == [4]
    assert metadata.inputs[0].shape == metadata.outputs[0].shape == [-1, 4]


def test_rows_that_affect_each_other_make_none(client):
    config = client.get_model_config("mixing").config
    assert (config.max_batch_size, config.input[0].dims) == (0, [-1, 4])
    result = client.infer("mixing", tensors(x=SCORES))
    np.testing.assert_array_equal(result.as_numpy("y"), SCORES[::-1])


@pytest.mark.parametrize("rows", [1, 8, MAX_BATCH_SIZE])
def test_each_row_gets_its_own_result(client, rows):
    a, b = noise((2, rows, 4))
    result = client.infer("pair", tensors(b=b, a=a))
    np.testing.assert_array_equal(result.as_numpy("output_0"), a - b, strict=True)


@pytest.mark.parametrize("rows", [0, MAX_BATCH_SIZE + 1])
def test_only_a_free_first_axis_takes_any_number_of_rows(client, rows):
    x = noise((rows, 4))
    np.testing.assert_array_equal(client.infer("free", tensors(x=x)).as_numpy("y"), -x)
    with failing("INVALID_ARGUMENT", f"from 1 to {MAX_BATCH_SIZE}, not {rows}"):
        client.infer("row", tensors(x=x))


def test_wrong_shapes(client):
    with failing("INVALID_ARGUMENT", r"batch sizes differ: \[1, 2\]"):
        client.infer("pair", tensors(a=SCORES, b=SCORES[:1]))
    with failing("INVALID_ARGUMENT", "input 'x': it must have shape"):
        client.infer("row", tensors(x=SCORES[0]))


def test_image_formats(client):
    configs = [client.get_model_config(name, as_json=True)["config"] for name in SHAPES]
    formats = [each["input"][0].get("format") for each in configs]
    assert formats == [None, "FORMAT_NHWC", "FORMAT_NCHW", None]


def test_labels_from_beside_the_model_or_from_within_it(reference, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(named, "POLL_SECONDS", 0.02)
    for name, labels in {"beside": "a\nb\nc\nd", "short": "a\nb", "empty": ""}.items():
        (tmp_path / name / "1").mkdir(parents=True)
        (tmp_path / name / "1/model.json").write_text(adding(1, [1, 4]))
        (tmp_path / name / "labels.txt").write_text(labels)
    (tmp_path / "within.tflite").write_bytes(negating([-1, 4]))
    with zipfile.ZipFile(tmp_path / "within.tflite", "a") as archive:
        archive.writestr("classes.txt", "north\neast\nsouth\nwest")
    with serving(reference, model_folder=tmp_path) as (_, client):
        assert best(client, "beside", SCORES) == [[b"5.0:1:b"], [b"5.0:0:a"]]
        assert best(client, "beside", SCORES[:1]) == [[b"5.0:1:b"]]
        assert best(client, "short", SCORES[:1]) == best(client, "empty", SCORES[:1]) == [b"5.0:1"]
        assert "labels are ignored" in caplog.text
        assert best(client, "within", SCORES) == [[b"-1.0:0:north"], [b"-1.0:1:east"]]
        (tmp_path / "labels.txt").write_text("w\nx\ny\nz")
        assert eventually(lambda: best(client, "within", SCORES[:1]) == [[b"-1.0:0:w"]])


def test_statistics(local, tmp_path):
    for version in "12":
        (tmp_path / "row" / version).mkdir(parents=True)
        (tmp_path / "row" / version / "model.json").write_text(adding(1, [1, 4]))
    with serving(local, model_folder=tmp_path, max_batch=2) as (_, client):
        client.infer("row", tensors(x=SCORES))
        client.infer("row", tensors(x=SCORES[:1]))
        with failing("INVALID_ARGUMENT", "lacks the input"):
            client.infer("row", [])
        idle, used = client.get_inference_statistics().model_stats
        assert client.get_inference_statistics("row", "1").model_stats == [idle]
        with failing("NOT_FOUND", "unknown model"):
            client.get_inference_statistics("absent")
    assert (idle.version, idle.inference_count, idle.last_inference) == ("1", 0, 0)
    assert (used.version, used.inference_count, used.execution_count) == ("2", 3, 2)
    assert [(x.batch_size, x.compute_infer.count) for x in used.batch_stats] == [(1, 1), (2, 1)]
    stats = used.inference_stats
    assert (stats.success.count, stats.queue.count, stats.fail.count) == (2, 2, 1)
    parts = [stats.queue.ns, stats.compute_infer.ns, stats.compute_output.ns]
    assert all(parts) and sum(parts) == stats.success.ns and used.last_inference
