"""The HTTP front end, as `tritonclient.http` sees it."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

X = np.float32([1, 4, 2, 3])
VALUES = {
    "bool": [True, False],
    "uint8": [0, 255],
    "int8": [-128, 127],
    "int32": [-(2**31), 2**31 - 1],
    "int64": [-(2**63), 2**63 - 1],
    "uint64": [1, 2**64 - 1],
    "float16": [0.1, -65504],
    "float32": [0.1, np.nan],
    "object": [b"", 'a"\0é'.encode()],
}


@pytest.fixture
def client(http):
    with triton.InferenceServerClient(http.address) as client:
        yield client


def tensor(name, array, binary=True):
    given = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


def test_health_and_descriptions(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("a b") and client.is_model_ready("add", "1")
    assert not any(client.is_model_ready(*each) for each in (["no"], ["add", "2"], ["broken"]))
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("free", "1")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1]}]
    config = client.get_model_config("add")
    assert (config["name"], config["max_batch_size"]) == ("add", 0)
    assert (config["input"][0]["data_type"], config["input"][0]["dims"]) == ("TYPE_FP32", [4])
    states = {each["name"]: each["state"] for each in client.get_model_repository_index()}
    assert (states["add"], states["broken"]) == ("READY", "UNAVAILABLE")


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", VALUES)
def test_each_type_comes_back_exactly(client, dtype, binary):
    x = np.array(VALUES[dtype], dtype)
    outputs = [triton.InferRequestedOutput("y", binary)]
    y = client.infer(dtype, [tensor("x", x, binary)], outputs=outputs).as_numpy("y")
    if dtype == "object" and not binary:
        y = np.array([[each.encode() for each in y[0]]], object)
    np.testing.assert_array_equal(y, x[None], strict=True)


@pytest.mark.parametrize("first_is_binary", [True, False])
def test_json_and_binary_mix_in_any_order(client, first_is_binary):
    inputs = [tensor("right", X, first_is_binary), tensor("left", 3 * X, not first_is_binary)]
    outputs = [
        triton.InferRequestedOutput("product", first_is_binary),
        triton.InferRequestedOutput("difference", not first_is_binary),
    ]
    result = client.infer("pair", inputs, outputs=outputs)
    np.testing.assert_array_equal(result.as_numpy("difference"), 2 * X)
    np.testing.assert_array_equal(result.as_numpy("product"), 3 * X * X)


def test_requests_that_share_a_header_keep_their_own_ids_and_data(client):
    # The ids' lengths also put the tensor at each alignment.
    for number, request_id in enumerate(["1", "22", "", "333", "4444", 'q"\\', "é"]):
        result = client.infer("add", [tensor("x", X * number)], request_id=request_id)
        assert result.get_response().get("id", "") == request_id
        np.testing.assert_array_equal(result.as_numpy("y"), X * number + 1)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_large_tensors(client, compression, binary):
    x = np.random.default_rng(0).random(400_000 if binary else 70_000, np.float32)
    result = client.infer(
        "free",
        [tensor("x", x, binary)],
        outputs=[triton.InferRequestedOutput("y", binary)],
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    np.testing.assert_array_equal(result.as_numpy("y"), x + 1)


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    outputs = [triton.InferRequestedOutput("y", binary, class_count=2)]
    best = client.infer("add", [tensor("x", X)], outputs=outputs).as_numpy("y")
    assert best.astype(str).tolist() == ["5.0:1", "4.0:3"]


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        (lambda client: client.infer("no", [tensor("x", X)]), "404", "unknown model 'no'"),
        (lambda client: client.infer("add", [tensor("x", X)], "2"), "404", "version"),
        (lambda client: client.infer("broken", [tensor("x", X)]), "503", "not ready"),
        (lambda client: client.infer("add", [tensor("x", X[:3])]), "400", "shape"),
        (lambda client: client.load_model("add"), "501", "does not have"),
        (lambda client: client.get_cuda_shared_memory_status(), "501", "does not have"),
    ],
)
def test_errors(client, call, status, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        call(client)
    assert caught.value.status() == status
    assert client.is_server_live()
