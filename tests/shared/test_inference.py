"""The stock tritonclient against a real service and real models."""

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image

import nndriver
from benchmarks.suite import random_inputs, read_manifest
from nndriver.model.types import fits
from tests.shared.data import DATA
from tests.support.inference import await_ready, tensors
from tests.support.service import running_service

MODELS = DATA / "models"
MANIFEST = read_manifest(MODELS)


@pytest.fixture(scope="module")
def address():
    options = ["--model", f"mobilenet={MODELS}/mobilenet_v2_224_uint8.tflite"]
    with running_service(*options, "--model-folder", MODELS) as (address, _):
        await_ready(address)
        yield address


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def test_mobilenet_sees_the_cat(client):
    metadata = client.get_model_metadata("mobilenet")
    ((image,), (scores,)) = metadata.inputs, metadata.outputs
    assert (image.datatype, image.shape, scores.shape) == ("UINT8", [-1, 224, 224, 3], [-1, 1001])
    with Image.open(MODELS / "photo_cat.png") as photo:
        pixels = np.asarray(photo.convert("RGB").resize(image.shape[1:3]))
    given = tensors(**{image.name: pixels[None]})
    assert client.infer("mobilenet", given).as_numpy(scores.name).argmax() == 286
    result = client.infer("mobilenet", given, outputs=[triton.InferRequestedOutput(scores.name, 3)])
    assert result.as_numpy(scores.name)[0].endswith(b":286")


@pytest.mark.parametrize("name", MANIFEST)
def test_both_protocols_give_the_same(client, address, name):
    metadata, inputs = client.get_model_metadata(name), random_inputs(MANIFEST[name], 0)
    named = {port.name: array for port, array in zip(metadata.inputs, inputs, strict=True)}
    result = client.infer(name, tensors(**named))
    with nndriver.connect(address) as device:
        expected = device.prepare(nndriver.Model.load(MODELS / f"{name}.tflite")).execute(inputs)
    for port, array in zip(metadata.outputs, expected, strict=True):
        assert fits(array.shape, tuple(port.shape))
        np.testing.assert_array_equal(result.as_numpy(port.name), array, strict=True)
