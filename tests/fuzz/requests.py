"""Sends mutated requests, as raw bytes, to a service of this process's own."""

import json
from contextlib import contextmanager
from functools import cache

import grpc
import numpy as np

import nndriver
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport import wire
from nndriver.transport.address import Address
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import inference_pb2 as oip
from nndriver.v1.driver_pb2_grpc import DriverStub
from tests.fuzz import mutations, seeds
from tests.fuzz.models import device_of
from tests.support.inference import adding
from tests.support.messages import encode_model
from tests.support.models import I32, Builder, negation

X = np.float32([1, 4, 2, 3])
STREAMED = {"ExecuteBurst", "ExecuteFenced", "PrepareInBackground", "ModelStreamInfer"}


class Undecodable(Exception):
    """gRPC has refused it, since it is no message at all."""


class Service:
    def __init__(self, folder):
        b = Builder()
        gather = b.op("GATHER", b.input([0], name="x"), 0, b.input([0], I32, name="i"))
        files = {"add": adding(1, [0]), "gather": json.dumps(b.document(gather))}
        for name, text in files.items():
            (folder / name).write_text(text)
        settings = Settings(model_files={name: folder / name for name in files})
        address = Address.parse(f"unix:{folder}/nn.sock")
        self.server = Server(device_of("litert,reference"), address, settings)
        self.server.load_models(strict=True)
        self.channel = grpc.insecure_channel(str(address))
        self.stub = DriverStub(self.channel)
        stateful = nndriver.Model.from_tflite(seeds.tflite("accumulator")[0])
        self.models = [*map(encode_model, (negation(), negation([0]), stateful))]

    @contextmanager
    def session(self):
        call = self.stub.OpenSession(pb.OpenSessionRequest())
        try:
            yield next(call).session
        finally:
            call.cancel()

    def send(self, service, method, contents):
        path = f"/{service}/{method}"
        try:
            if method in STREAMED:
                return [*self.channel.stream_stream(path)(iter(contents))]
            return [self.channel.unary_unary(path)(contents[0])]
        except grpc.RpcError as error:
            status = dict(error.trailing_metadata() or ()).get(wire.STATUS_KEY)
            if error.details() == "Exception deserializing request!":
                raise Undecodable from None
            if status is None and error.code() in (
                grpc.StatusCode.UNKNOWN,
                grpc.StatusCode.INTERNAL,
            ):
                raise
            raise nndriver.DriverError(
                nndriver.ErrorStatus[status or "INVALID_ARGUMENT"], error.details()
            ) from None

    def check_still_works(self):
        request = pb.ExecuteRequest(upload=pb.Upload(model=self.models[0]), inputs=[_tensor(X)])
        assert self.stub.Execute(request).outputs[0].data == (-X).tobytes()


service_in = cache(Service)


def _tensor(array):
    wire.fill_tensor(message := pb.Tensor(), array)
    return message


def _driver_calls(random, service, session):
    """Valid ones, by name: (method, its messages)."""
    stub, number = service.stub, random.randrange(3)
    model, x = service.models[number], X[:2] if number == 2 else X
    prepare = pb.PrepareRequest(session=session, model=model, cache_token=bytes(32), priority=1)
    prepared = stub.Prepare(prepare)
    handle, role = prepared.handle, pb.BufferRole(model=prepared.handle, probability=1)
    allocate = pb.AllocateRequest(
        session=session, dimensions=x.shape, input_roles=[role], output_roles=[role]
    )
    buffer = stub.Allocate(allocate)
    write = pb.WriteBufferRequest(handle=buffer.handle, data=x.tobytes(), dimensions=x.shape)
    stub.WriteBuffer(write)
    stream = stub.OpenStream(pb.OpenStreamRequest(session=session)).handle

    def execute(**fields):
        return pb.ExecuteRequest(session=session, **{"handle": handle, **fields})

    def pooled(source, contents):
        given = pb.Argument(pool=source, length=x.nbytes * (not source), dimensions=x.shape)
        result = pb.Argument(offset=32, length=x.nbytes, dimensions=x.shape)
        pools = [pb.Pool(size=64), pb.Pool(token=buffer.token)]
        request = pb.Request(inputs=[given], outputs=[result], pools=pools)
        return execute(request=request, contents=contents)

    inputs, contents = [_tensor(x)], [x.tobytes()]
    plain = execute(inputs=inputs, output_sizes=[x.nbytes], measure_timing=True, timeout_ns=10**10)
    execution = stub.CreateExecution(pooled(0, [])).handle
    cached = pb.PrepareRequest(session=session, cache=prepared.cache, cache_token=bytes(32))
    start = pb.FencedStep(start=pb.FencedStart(contents=contents, duration_ns=10**10))
    return {
        "support": ("GetSupportedOperations", [pb.GetSupportedOperationsRequest(model=model)]),
        "prepare": ("Prepare", [prepare]),
        "prepare from a cache": ("Prepare", [cached]),
        "prepare by key": ("Prepare", [pb.PrepareRequest(session=session, key=prepared.key)]),
        "prepare in background": ("PrepareInBackground", [prepare]),
        "execute": ("Execute", [plain]),
        "execute in a stream": ("Execute", [execute(inputs=inputs, stream=stream)]),
        "execute by key": ("Execute", [execute(inputs=inputs, handle=prepared.key)]),
        "upload": ("Execute", [execute(inputs=inputs, upload=pb.Upload(model=model))]),
        "pools": ("Execute", [pooled(0, contents)]),
        "buffers": ("Execute", [pooled(1, [])]),
        "execution": ("Execute", [execute(execution=execution, contents=contents)]),
        "burst": ("ExecuteBurst", [plain, pooled(0, contents)]),
        "fenced": ("ExecuteFenced", [pb.FencedStep(launch=pooled(0, [])), start]),
        "create execution": ("CreateExecution", [pooled(1, [])]),
        "allocate": ("Allocate", [allocate]),
        "write": ("WriteBuffer", [write]),
        "read": ("ReadBuffer", [pb.ReadBufferRequest(handle=buffer.handle, size=x.nbytes)]),
        "reset": ("ResetStream", [pb.ResetStreamRequest(handle=stream)]),
        "release": ("Release", [pb.ReleaseRequest(handle=execution)]),
    }


def _inference_calls():
    raw = oip.ModelInferRequest(model_name="add", id="7", raw_input_contents=[X.tobytes()])
    raw.inputs.add(name="x", datatype="FP32", shape=[4])
    raw.outputs.add(name="y").parameters["classification"].int64_param = 2
    typed = oip.ModelInferRequest(model_name="gather")
    typed.inputs.add(name="x", datatype="FP32", shape=[4]).contents.fp32_contents.extend(X)
    typed.inputs.add(name="i", datatype="INT32", shape=[2]).contents.int_contents.extend([3, 0])
    return {
        "raw": ("ModelInfer", [raw]),
        "typed": ("ModelInfer", [typed]),
        "streamed": ("ModelStreamInfer", [raw, typed]),
    } | {
        method: (method, [getattr(oip, f"{method}Request")(name="add")])
        for method in ("ModelMetadata", "ModelConfig", "ModelReady")
    }


def _mutated(random, messages):
    position = random.randrange(len(messages))
    contents = [each.SerializeToString() for each in messages]
    for _ in range(random.choice((1, 1, 2, 3))):
        mutations.in_message(random, messages[position])
    is_raw = random.random() < 0.25
    contents[position] = (
        mutations.in_bytes(random, contents[position])
        if is_raw
        else messages[position].SerializeToString()
    )
    return contents


def driver_request(random, case):
    service = service_in(case.folder)
    with service.session() as session:
        case.seed, (method, messages) = random.choice(
            [*_driver_calls(random, service, session).items()]
        )
        case.stage = "request"
        try:
            replies = service.send("nndriver.v1.Driver", method, _mutated(random, messages))
        finally:
            service.check_still_works()
        if method == "ExecuteBurst":
            for reply in map(pb.ExecuteResponse.FromString, replies):
                if reply.HasField("failure"):
                    raise wire.decode_failure(reply.failure)


def inference_request(random, case):
    service, calls = service_in(case.folder), _inference_calls()
    case.seed = random.choice([*calls, *["raw", "typed"] * 3])
    method, messages = calls[case.seed]
    case.stage = "request"
    try:
        replies = service.send("inference.GRPCInferenceService", method, _mutated(random, messages))
    finally:
        service.check_still_works()
    if method == "ModelStreamInfer":
        for reply in map(oip.ModelStreamInferResponse.FromString, replies):
            if reply.error_message:
                raise nndriver.DriverError(
                    nndriver.ErrorStatus.GENERAL_FAILURE, reply.error_message
                )
