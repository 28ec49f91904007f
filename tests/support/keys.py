"""Uploads models and runs them by key, in plain gRPC: our client would hide a loss by uploading."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np

from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub
from tests.support.messages import encode_model
from tests.support.models import NONE, Builder

SIZE = 2**14
MODEL_BYTES = 4 * SIZE + 4096
"""On the disk."""
X = np.arange(SIZE, dtype=np.float32)


def adding(number):
    b = Builder()
    return b.model(b.op("ADD", b.input([SIZE]), b.constant(np.full(SIZE, number)), NONE))


class Keys:
    def __init__(self, channel):
        self._stub = DriverStub(channel)

    def upload(self, number):
        request = pb.PrepareRequest(model=encode_model(adding(number)), portable=True)
        key = self._stub.Prepare(request, timeout=120).key
        assert self.knows(key, number)
        return key

    def knows(self, key, number):
        """A wrong result fails the test."""
        tensor = pb.Tensor(dtype="float32", shape=X.shape, data=X.tobytes())
        try:
            reply = self._stub.Execute(pb.ExecuteRequest(handle=key, inputs=[tensor]), timeout=120)
        except grpc.RpcError as error:
            assert "nndriver-unknown" in dict(error.trailing_metadata()), error
            return False
        np.testing.assert_array_equal(np.frombuffer(reply.outputs[0].data, np.float32), X + number)
        return True

    def known(self, keys):
        return {number for number, key in keys.items() if self.knows(key, number)}


@contextmanager
def keys_at(address):
    with grpc.insecure_channel(str(address)) as channel:
        yield Keys(channel)


@contextmanager
def child(module, *arguments):
    """A module of these tests, which first prints its address."""
    command = [sys.executable, "-m", module.__name__, *map(str, arguments)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process
        finally:
            process.kill()


def check_a_product(service, rows):
    """Of a kind that can be tuned. `rows` makes it another."""
    b, weights = Builder(), X[:16].reshape(4, 4)
    product = b.op("FULLY_CONNECTED", b.input([rows, 4]), *map(b.constant, (weights, X[:4])), NONE)
    x = X[: 4 * rows].reshape(rows, 4)
    with service.connect() as device:
        (output,) = device.prepare(b.model(product)).execute([x])
    np.testing.assert_array_equal(output, x @ weights.T + X[:4])
