"""stored.py STEP ADDRESS FOLDER: makes or uses what a service stores. It runs under either tree."""

import json
import os
import sys
import time
from pathlib import Path

import grpc
import numpy as np

import nndriver
from nndriver import hal
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub

ADDRESS, FOLDER = sys.argv[2], Path(sys.argv[3])
UNLIMITED = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
TOKEN = bytes(range(32))


def variants():
    """Each model that is stored, with its `half`."""

    def load(name, **options):
        return nndriver.Model.load(FOLDER / name, **options)

    free = (FOLDER / "free.tflite").read_bytes()
    return {
        "tflite": (load("digits.tflite"), False),
        "half": (load("digits.tflite"), True),
        "signature": (load("two_signatures.tflite", signature="add_and_negate"), False),
        "input_shapes": (nndriver.Model.from_tflite(free, input_shapes=[(1, 7)]), False),
        "batch": (nndriver.with_batch(load("free.tflite"), 3), False),
        "4 MiB": (load("large.tflite"), False),
        "4 MiB, batch and half": (nndriver.with_batch(load("large.tflite"), 2), True),
        "operation list": (load("dense.json"), False),
        "operation list, batch and half": (nndriver.with_batch(load("dense.json"), 2), True),
    }


def inputs_for(shapes_and_types):
    random = np.random.default_rng(0)
    return [random.uniform(0, 9, np.abs(shape)).astype(dtype) for shape, dtype in shapes_and_types]


def run(prepared):
    return prepared.execute(inputs_for((each.shape, each.dtype) for each in prepared.inputs))


def run_once():
    with nndriver.connect(ADDRESS) as device:
        run(device.prepare(nndriver.Model.load(FOLDER / "dense.json")))


def upload():
    """Through this tree's own client. Gives each model's output and its file in the store."""
    store, stored = Path(sys.argv[4]) / "v1", {}
    with nndriver.connect(ADDRESS) as device:
        for name, (model, half) in variants().items():
            outputs = run(device.prepare(model, half=half))
            known = {each["file"] for each in stored.values()}
            stored[name] = {"file": new_file(store, known), "output": outputs[0].tolist()}
    return stored


def new_file(store, known):
    """A service may store a model after it has answered."""
    for _ in range(600):
        if added := {path.name for path in store.glob("[!.]*")} - known:
            (name,) = added
            return name
        time.sleep(0.05)
    raise AssertionError("the model was not stored")


def run_by_key():
    """In plain gRPC, since the Python client would hide a lost model by sending it again."""
    outputs = {}
    with grpc.insecure_channel(ADDRESS, UNLIMITED) as channel:
        stub = DriverStub(channel)
        for name, key in json.loads(sys.argv[4]).items():
            prepared = stub.Prepare(pb.PrepareRequest(key=key, portable=True), timeout=120)
            assert prepared.key == key
            inputs = inputs_for((each.shape.extents, each.dtype) for each in prepared.inputs)
            tensors = [
                pb.Tensor(dtype=x.dtype.name, shape=x.shape, data=x.tobytes()) for x in inputs
            ]
            y = stub.Execute(pb.ExecuteRequest(handle=key, inputs=tensors), timeout=120).outputs[0]
            outputs[name] = np.frombuffer(y.data, y.dtype).reshape(y.shape).tolist()
    return outputs


def hal_cache(prepare):
    descriptor = os.open(FOLDER / "hal.cache", os.O_RDWR | os.O_CREAT)
    memory, done = hal.Memory(16), hal.PreparedModelCallback()
    values = memory.array.view(np.float32)
    values[:2] = 1, 2
    x, y = (hal.RequestArgument(location=hal.DataLocation(0, offset, 8)) for offset in (0, 8))
    with hal.IDevice(ADDRESS) as device:
        prepare(device, descriptor, done)
        assert done.getStatus() is hal.ErrorStatus.NONE
        done.getPreparedModel().executeSynchronously(hal.Request([x], [y], [memory]))
    return values[2:].tolist()


def write_hal_cache():
    kind, life = hal.OperandType, hal.OperandLifeTime
    operands = [
        hal.Operand(kind.TENSOR_FLOAT32, [2], lifetime=life.SUBGRAPH_INPUT),
        hal.Operand(kind.TENSOR_FLOAT32, [2], 0, 0, life.CONSTANT_COPY, hal.DataLocation(0, 0, 8)),
        hal.Operand(kind.TENSOR_FLOAT32, [2], lifetime=life.SUBGRAPH_OUTPUT),
    ]
    graph = hal.Subgraph(
        operands, [hal.Operation(hal.OperationType.MAXIMUM, [0, 1], [2])], [0], [2]
    )
    model = hal.Model(graph, operandValues=np.float32([5, 0]).tobytes())
    return hal_cache(
        lambda device, file, done: device.prepareModel(model, 1, 1, -1, [file], [], TOKEN, done)
    )


def read_hal_cache():
    return hal_cache(
        lambda device, file, done: device.prepareModelFromCache(-1, [file], [], TOKEN, done)
    )


print(json.dumps(globals()[sys.argv[1]]()))
