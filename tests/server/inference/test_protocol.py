"""The Open Inference Protocol, as the stock tritonclient and its stubs see it."""

import asyncio
import json
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

import nndriver
from nndriver import limits
from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.v1 import inference_pb2
from tests.support.inference import adding, failing, serving, tensors
from tests.support.models import F16, I32, Builder, noise
from tests.support.service import eventually

X = np.float32([1, 4, 2, 3])
TYPED = {
    "BOOL": ("bool", "bool_contents", [True, False]),
    "UINT8": ("uint8", "uint_contents", [0, 255]),
    "UINT16": ("uint16", "uint_contents", [0, 2**16 - 1]),
    "UINT32": ("uint32", "uint_contents", [0, 2**32 - 1]),
    "UINT64": ("uint64", "uint64_contents", [0, 2**64 - 1]),
    "INT8": ("int8", "int_contents", [-128, 127]),
    "INT16": ("int16", "int_contents", [-(2**15), 2**15 - 1]),
    "INT32": ("int32", "int_contents", [-(2**31), 2**31 - 1]),
    "INT64": ("int64", "int64_contents", [-(2**63), 2**63 - 1]),
    "FP32": ("float32", "fp32_contents", [0.1, -np.inf]),
    "FP64": ("float64", "fp64_contents", [0.1, 1e300]),
    "BYTES": ("object", "bytes_contents", [b"", b"\xff\0a\0"]),
}


def reshaping(dtype):
    """A .tflite file that turns x of [2] into y of [1, 2]."""
    writer = TfliteWriter()
    x, y = writer.tensor([2], dtype, name="x"), writer.tensor([1, 2], dtype, name="y")
    writer.operator("RESHAPE", [x, writer.constant(np.int32([1, 2]))], [y])
    writer.set_boundary([x], [y])
    return writer.to_bytes()


def negating(stated):
    """A .tflite file with a free batch, which states that shape for its output."""
    writer = TfliteWriter()
    x, y = writer.tensor([-1, 4], name="x"), writer.tensor(stated, name="y")
    writer.operator("NEG", [x], [y])
    writer.set_boundary([x], [y])
    return writer.to_bytes()


def documents():
    b = Builder()
    left, right = b.input([4], name="left"), b.input([4], name="right")
    outputs = [b.op("SUB", left, right, 0), b.op("MUL", left, right, 0)]
    for index, name in zip(outputs, ("difference", "product"), strict=True):
        b.operands[index]["name"] = name
    yield "pair", b.document(*outputs)

    b = Builder()
    given = [b.input([4], name=name) for name in ("", "same", "same", "input_0")]
    yield "nameless", b.document(b.op("SUB", *given[:2], 0), b.op("SUB", *given[2:], 0))

    b = Builder()
    yield "scalar", b.document(b.op("ARGMAX", b.input([2, 2]), b.input([], "INT32"), to=[I32]))

    b = Builder(extended=True)
    yield "rank0", b.document(b.op("NEG", b.input([], shape={"extents": []})))

    b = Builder()
    yield "half", b.document(b.op("NEG", b.input([2], F16)))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, document in documents():
        (folder / f"{name}.json").write_text(json.dumps(document))
    for name, dimensions in {"add": [4], "row": [1, 4], "free": [0, 0], "any": []}.items():
        (folder / f"{name}.json").write_text(adding(1, dimensions))
    for name, stated in {"stated": [-1, 4], "stale": [7], "unstated": []}.items():
        (folder / f"{name}.tflite").write_bytes(negating(stated))
    for datatype, (dtype, *_) in (TYPED | {"complex": ["complex64"]}).items():
        (folder / f"{datatype}.tflite").write_bytes(reshaping(dtype))
    with (
        nndriver.open(["reference", "litert"]) as device,
        serving(device, model_folder=folder) as pair,
    ):
        yield pair


@pytest.fixture
def client(served):
    return served[1]


@pytest.fixture
def stub(served):
    with grpc.insecure_channel(str(served[0].address)) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def described(ports):
    return [(each.name, each.datatype, list(each.shape)) for each in ports]


def request_for(model, datatype, shape, raw=None, **contents):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=raw)
    request.inputs.add(name="x", datatype=datatype, shape=shape, contents=contents or None)
    return request


def test_every_field_is_the_stock_clients():
    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            for facet in ("number", "type", "is_repeated"):
                assert getattr(field, facet) == getattr(other, facet), field.full_name
            if field.message_type:
                compare(field.message_type, other.message_type)

    (theirs,) = service_pb2.DESCRIPTOR.services_by_name.values()
    for method in inference_pb2.DESCRIPTOR.services_by_name[theirs.name].methods:
        compare(method.input_type, theirs.methods_by_name[method.name].input_type)
        compare(method.output_type, theirs.methods_by_name[method.name].output_type)
    assert set(inference_pb2.DataType.items()) <= set(model_config_pb2.DataType.items())


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    server = client.get_server_metadata()
    assert server.name == "nndriver" and server.version and "classification" in server.extensions
    assert client.is_model_ready("pair") and client.is_model_ready("pair", "1")
    assert not client.is_model_ready("pair", "2") and not client.is_model_ready("absent")
    model = client.get_model_metadata("pair")
    assert (model.name, model.versions, model.platform) == ("pair", ["1"], "nnapi")
    assert described(model.inputs) == [("left", "FP32", [4]), ("right", "FP32", [4])]
    assert described(model.outputs) == [("difference", "FP32", [4]), ("product", "FP32", [4])]
    assert client.get_model_config("BYTES", as_json=True)["config"] == {
        "name": "BYTES",
        "platform": "tflite",
        "input": [{"name": "x", "data_type": "TYPE_STRING", "dims": ["2"]}],
        "output": [{"name": "y", "data_type": "TYPE_STRING", "dims": ["1", "2"]}],
    }
    index = {each.name: each for each in client.get_model_repository_index().models}
    assert (index["pair"].version, index["pair"].state) == ("1", "READY")


def test_inputs_in_any_order_and_the_outputs_that_are_asked_for(client):
    given = tensors(right=2 * X, left=X)
    result = client.infer("pair", given, "1", request_id="r-7", priority=2, timeout=60_000_000)
    response = result.get_response()
    assert (response.id, response.model_name, response.model_version) == ("r-7", "pair", "1")
    np.testing.assert_array_equal(result.as_numpy("difference"), -X)
    np.testing.assert_array_equal(result.as_numpy("product"), 2 * X * X)
    for names in (["product"], ["product", "difference"]):
        result = client.infer("pair", given, outputs=[*map(triton.InferRequestedOutput, names)])
        assert [each.name for each in result.get_response().outputs] == names
        np.testing.assert_array_equal(result.as_numpy("product"), 2 * X * X)


@pytest.mark.parametrize("datatype", TYPED)
def test_each_type_raw_and_typed(client, stub, datatype):
    dtype, field, values = TYPED[datatype]
    array = np.array(values, dtype)
    typed = stub.ModelInfer(request_for(datatype, datatype, [2], **{field: values}))
    for result in (client.infer(datatype, tensors(x=array)), triton.InferResult(typed)):
        np.testing.assert_array_equal(result.as_numpy("y"), array[None], strict=True)


def test_like_requests_in_flight_together_each_have_their_own_inputs_and_id(stub):
    calls = []
    for number in range(50):
        request = request_for("add", "FP32", [4], [(X + number).tobytes()])
        request.id = str(number) * (number % 2)
        calls.append((request.id, stub.ModelInfer.future(request)))
    for number, (name, call) in enumerate(calls):
        assert call.result().id == name
        assert call.result().raw_output_contents == [(X + number + 1).tobytes()]
    with pytest.raises(grpc.RpcError, match="takes 16 bytes, not 12"):
        stub.ModelInfer(request_for("add", "FP32", [4], [X[:3].tobytes()]))


def test_a_request_that_cannot_be_split_is_parsed_whole(served):
    message = request_for("add", "FP32", [4], [X.tobytes()]).SerializeToString()
    unknown_group, bad_name = b"\x7b\x7c", b"\x0a\x01\xff"
    with grpc.insecure_channel(str(served[0].address)) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        assert call(message + unknown_group).endswith((X + 1).tobytes())
        for damaged in (message[:-1], message + bad_name):
            with pytest.raises(grpc.RpcError, match="Exception deserializing request"):
                call(damaged)


def test_half_precision(client):
    x = np.float16([0.1, 65504])
    result = client.infer("half", tensors(input_0=x), compression_algorithm="gzip")
    np.testing.assert_array_equal(result.as_numpy("output_0"), -x, strict=True)


def test_tensors_without_a_name_of_their_own_go_by_position(client):
    names = [each.name for each in client.get_model_metadata("nameless").inputs]
    assert names == ["input_0_", "input_1", "input_2", "input_0"]
    given = {name: X * 10**power for power, name in enumerate(names)}
    result = client.infer("nameless", tensors(**given)[::-1])
    np.testing.assert_array_equal(result.as_numpy("output_0"), -9 * X)
    np.testing.assert_array_equal(result.as_numpy("output_1"), -900 * X)


def test_scalars(client):
    assert described(client.get_model_metadata("scalar").inputs)[1] == ("input_1", "INT32", [])
    for axis, expected in ((np.array(0, np.int32), [1, 0]), (np.int32([1]), [1, 1])):
        result = client.infer("scalar", tensors(input_0=X.reshape(2, 2), input_1=axis))
        assert result.as_numpy("output_0").tolist() == expected
    result = client.infer("rank0", tensors(input_0=np.array(2, np.float32)))
    np.testing.assert_array_equal(result.as_numpy("output_0"), np.float32(-2), strict=True)


def test_free_extents(client):
    assert described(client.get_model_metadata("free").inputs) == [("x", "FP32", [-1, -1])]
    assert described(client.get_model_metadata("any").inputs) == [("x", "FP32", [-1])]
    for model, shape in {"stated": [-1, 4], "stale": [-1, -1], "unstated": [-1, -1]}.items():
        assert described(client.get_model_metadata(model).outputs) == [("y", "FP32", shape)]
    for model, shape in (("free", (2, 3)), ("free", (5, 1)), ("free", (0, 3)), ("any", (1, 2, 3))):
        x = noise(shape)
        np.testing.assert_array_equal(client.infer(model, tensors(x=x)).as_numpy("y"), x + 1)


@pytest.mark.parametrize(
    ("model", "x", "count", "expected"),
    [
        ("add", X, 2, [b"5.0:1", b"4.0:3"]),
        ("row", X[None], 1, [b"5.0:1"]),
        ("add", np.float32([np.nan, 0, 0.1, 0]), 9, [b"1.1:2", b"1.0:1", b"1.0:3", b"nan:0"]),
        ("free", np.float32([[1, 2], [4, 3]]), 1, [[b"3.0:1"], [b"5.0:0"]]),
        ("UINT8", np.uint8([0, 255]), 2, [b"255:1", b"0:0"]),
        ("INT8", np.int8([-128, 1]), 2, [b"1:1", b"-128:0"]),
    ],
)
def test_classification(client, model, x, count, expected):
    result = client.infer(model, tensors(x=x), outputs=[triton.InferRequestedOutput("y", count)])
    assert result.as_numpy("y").tolist() == expected


def test_a_stream_answers_in_order_and_outlives_a_failure(client):
    answers = SimpleQueue()
    client.start_stream(lambda result, error: answers.put(result or error))
    for number, model in enumerate(("add", "absent", "add")):
        client.async_stream_infer(model, tensors(x=X * number), request_id=str(number))
    client.stop_stream()
    first, failure, last = (answers.get_nowait() for _ in range(3))
    assert "unknown model 'absent'" in failure.message()
    assert (first.get_response().id, last.get_response().id) == ("0", "2")
    assert last.get_response().parameters["triton_final_response"].bool_param
    np.testing.assert_array_equal(last.as_numpy("y"), 2 * X + 1)


def test_the_asyncio_client(served):
    async def requests():
        yield {"model_name": "add", "inputs": tensors(x=X + 8)}

    async def talk():
        async with tritonclient.grpc.aio.InferenceServerClient(str(served[0].address)) as client:
            assert await client.is_model_ready("add")
            calls = (client.infer("add", tensors(x=X + each)) for each in range(8))
            results = await asyncio.gather(*calls)
            return results + [result async for result, _ in client.stream_infer(requests())]

    outputs = [each.as_numpy("y") for each in asyncio.run(talk())]
    np.testing.assert_array_equal(outputs, [X + 1 + each for each in range(9)])


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        ("add", {"z": X}, "no input 'z'; it has 'x'"),
        ("add", {}, r"lacks the input\(s\) 'x'"),
        ("pair", {"right": X}, r"lacks the input\(s\) 'left'"),
        ("add", {"x": X.astype(np.float64)}, "input 'x': it must be FP32, not 'FP64'"),
        ("add", {"x": X[None]}, r"input 'x': it must have shape \[4\], not \[1, 4\]"),
    ],
)
def test_wrong_inputs(client, model, given, message):
    with failing("INVALID_ARGUMENT", message):
        client.infer(model, tensors(**given))


def test_wrong_outputs(client):
    output = triton.InferRequestedOutput
    for model, x, outputs, message in [
        ("add", X, [output("z")], "no output 'z'; it has 'y'"),
        ("add", X, [output("y"), output("y", 1)], "asked for twice"),
        ("add", X, [output("y", -1)], "an integer of 0 or more"),
        ("BOOL", np.array([True, False]), [output("y", 1)], "BOOL, which has no classes"),
    ]:
        with failing("INVALID_ARGUMENT", message):
            client.infer(model, tensors(x=x), outputs=outputs)
    with failing("INVALID_ARGUMENT", "given twice"):
        client.infer("pair", tensors(left=X) * 2)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (request_for("add", "FP32", [4], [bytes(15)]), "takes 16 bytes, not 15"),
        (request_for("add", "FP32", [4], [bytes(16)] * 2), "came with 2 raw"),
        (request_for("add", "FP32", [4], [bytes(16)], fp32_contents=X), "cannot go with raw"),
        (request_for("add", "FP32", [4], fp32_contents=[1]), "takes 4 values, not 1"),
        (request_for("add", "FP32", [4]), "takes 4 values, not 0"),
        (request_for("add", "FP32", [4], fp64_contents=X), "belongs in fp32_contents"),
        (request_for("INT8", "INT8", [2], int_contents=[0, 128]), "outside the range of INT8"),
        (request_for("UINT8", "UINT8", [2], uint_contents=[256, 0]), "outside the range"),
        (request_for("free", "FP32", [-1, -1], [bytes(4)]), "negative extent"),
        (request_for("BYTES", "BYTES", [2], [bytes(4)]), "not 2 strings"),
        (request_for("BYTES", "BYTES", [2], [bytes(9)]), "not 2 strings"),
        (request_for("BYTES", "BYTES", [2], [bytes(4) + b"\xff" * 4]), "not 2 strings"),
        (request_for("any", "FP32", [1] * 100, [bytes(4)]), "rank 100"),
    ],
)
def test_malformed_tensors(stub, request_, message):
    with pytest.raises(grpc.RpcError, match=message) as caught:
        stub.ModelInfer(request_)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert ("nndriver-status", "INVALID_ARGUMENT") in caught.value.trailing_metadata()


@pytest.mark.parametrize("shape", [[2**40, 2**40], [0, 2**62]])
def test_a_huge_shape_is_refused_unallocated(stub, shape):
    with pytest.raises(grpc.RpcError, match="limit"):
        stub.ModelInfer(request_for("free", "FP32", shape, [b""]))


def test_what_is_not_there(client):
    for name in ("absent", "", "../add", "add.json", "x" * 100_000):
        with failing("NOT_FOUND", "unknown model .* 'add'"):
            client.infer(name, tensors(x=X))
    for describe in (client.get_model_metadata, client.get_model_config):
        with failing("NOT_FOUND", "at version 1, not '2'"):
            describe("add", "2")
        with failing("UNIMPLEMENTED", "'x' is complex64"):
            describe("complex")


def test_parameters_without_a_meaning_here_are_ignored(client):
    for options in [
        {"parameters": {"temperature": 0.5, "tenant": "a"}},
        {"sequence_id": 3},  # The model has no variables.
    ]:
        result = client.infer("add", tensors(x=X), **options)
        np.testing.assert_array_equal(result.as_numpy("y"), X + 1)


def test_what_is_not_offered(client):
    assert "system_shared_memory" not in client.get_server_metadata().extensions
    with failing("UNIMPLEMENTED", "no call RepositoryModelUnload; it has ServerLive"):
        client.unload_model("add")
    with failing("UNIMPLEMENTED", "needs `nndriver serve --allow-shared-memory`"):
        client.register_system_shared_memory("region", "/key", 16)
    with failing("UNIMPLEMENTED", "input 'x': shared memory needs"):
        client.infer("add", [triton.InferInput("x", [4], "FP32").set_shared_memory("region", 16)])


def test_request_bytes(client):
    strings = tensors(x=np.array([b"a", bytes(7)], object))  # With two lengths and two pointers.
    for model, given in (("pair", tensors(left=X, right=X)), ("BYTES", strings)):
        with limits.applied(limits.Limits(request_bytes=32)):
            assert client.infer(model, given).get_response().outputs
        with (
            limits.applied(limits.Limits(request_bytes=31)),
            failing("RESOURCE_EXHAUSTED", "request_bytes=31"),
        ):
            client.infer(model, given)


def test_a_request_that_waits_past_its_deadline_never_runs(local, backend, tmp_path):
    (tmp_path / "add.json").write_text(adding(1))
    with serving(local, model_folder=tmp_path) as (_, client):
        backend.seen.clear()
        backend.may_finish.clear()
        answers = SimpleQueue()
        client.async_infer("add", tensors(x=X), lambda result, error: answers.put(result))
        assert eventually(lambda: backend.seen)
        with failing("DEADLINE_EXCEEDED", "the deadline has passed"):
            client.infer("add", tensors(x=X), timeout=20_000)
        with failing("DEADLINE_EXCEEDED", "Deadline"):
            client.infer("add", tensors(x=X), client_timeout=0.2)
        assert eventually(lambda: not local.scheduler.waiting)
        backend.may_finish.set()
        np.testing.assert_array_equal(answers.get(timeout=60).as_numpy("y"), X + 1)
    assert len(backend.seen) == 1
