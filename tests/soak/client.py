"""One client. Each kind of work gives the number of requests that it made and checked."""

from contextlib import contextmanager
from functools import cached_property

import grpc
import numpy as np

import nndriver
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.driver_pb2_grpc import DriverStub
from tests.soak import cases

MODEL_NAME = "dense"
PATIENCE = 120
_IN_FLIGHT = 8
KINDS = {
    "execute_by_grpc": 30,
    "execute_by_shared_memory": 30,
    "burst": 4,
    "asynchronous": 4,
    "stream": 3,
    "fresh_model": 3,
    "support_query": 4,
    "reconnect": 1,
    "tritonclient": 15,
    "bad_request": 8,
}
"""How often each is drawn."""


def check(outputs, wanted):
    (output,) = outputs
    if output.dtype != wanted.dtype or not np.array_equal(output, wanted):
        raise AssertionError(f"got {output!r} for {wanted!r}")


@contextmanager
def must_be_invalid():
    try:
        yield
    except nndriver.DriverError as error:
        if error.status is not nndriver.ErrorStatus.INVALID_ARGUMENT:
            raise
    except grpc.RpcError as error:
        if dict(error.trailing_metadata()).get("nndriver-status") != "INVALID_ARGUMENT":
            raise
    else:
        raise AssertionError("a bad request was answered")


class Client:
    """Its two sessions last to the end, so that what they gather shows as growth."""

    def __init__(self, address, seed):
        self.random, self._address = np.random.default_rng(seed), address
        self._cases, self._total, self._named = cases.common(), cases.running_total(), cases.named()
        self._near, self._far = self._devices = [self._connect(each) for each in (True, False)]
        self._prepared = {
            (device, case.draw): device.prepare(case.model)
            for device in self._devices
            for case in (*self._cases, self._total)
        }
        self._stub = DriverStub(grpc.insecure_channel(address))

    def execute_by_grpc(self):
        case, prepared = self._any_model(self._far)
        return self._run(case, prepared.execute)

    def execute_by_shared_memory(self):
        case, prepared = self._any_model(self._near)
        return self._run(case, prepared.execute)

    def burst(self):
        case, prepared = self._any_model(self._any(self._devices))
        with prepared.burst() as burst:
            return sum(self._run(case, burst.execute) for _ in range(self._several()))

    def asynchronous(self):
        case, prepared = self._any_model(self._any(self._devices))
        inputs = [case.draw(self.random) for _ in range(_IN_FLIGHT)]
        for each, future in [(each, prepared.execute_async(each)) for each in inputs]:
            check(future.result(PATIENCE), case.expect(*each))
        return len(inputs)

    def stream(self):
        case, count, so_far = self._total, self._several(), []
        with self._prepared[self._any(self._devices), case.draw].stream() as stream:
            for _ in range(count):
                if self.random.random() < 0.1:
                    stream.reset()
                    so_far.clear()
                so_far += (inputs := case.draw(self.random))
                check(stream.execute(inputs), case.expect(*so_far))
        return count

    def fresh_model(self):
        """Half are released, and half only dropped."""
        case = cases.dense(self.random, self._coin())
        prepared = self._any(self._devices).prepare(case.model)
        self._run(case, prepared.execute)
        if self._coin():
            prepared.release()
        return 2

    def support_query(self):
        model = cases.dense(self.random, self._coin()).model
        answer = self._any(self._devices).get_supported_operations(model)
        if answer != [True, True]:
            raise AssertionError(f"two dense layers are supported as {answer}")
        return 1

    def reconnect(self):
        """It leaves a model and a burst for the end of its session to free."""
        case = self._any(self._cases)
        with self._connect(self._coin()) as device:
            prepared = device.prepare(case.model)
            burst = prepared.burst()
            return 1 + self._run(case, prepared.execute) + self._run(case, burst.execute)

    def tritonclient(self):
        from tritonclient.grpc import InferInput

        def infer(inputs):
            tensor = InferInput("x", inputs[0].shape, "FP32").set_data_from_numpy(inputs[0])
            result = self._triton.infer(MODEL_NAME, [tensor], client_timeout=PATIENCE)
            return [result.as_numpy(each.name) for each in result.get_response().outputs]

        return self._run(self._named, infer)

    def bad_request(self):
        case = self._cases[3]
        prepared, stub = self._prepared[self._any(self._devices), case.draw], self._stub
        values, indexes = case.draw(self.random)
        junk = self.random.bytes(32)
        mistakes = [
            lambda: prepared.execute([values, indexes + len(values)]),
            lambda: prepared.execute([values[1:], indexes]),
            lambda: prepared.execute_async([values.astype(np.int32), indexes]).result(PATIENCE),
            lambda: stub.Execute(pb.ExecuteRequest(handle=junk.hex())),
            lambda: stub.Prepare(pb.PrepareRequest(model=pb.Model(tflite=junk), portable=True)),
        ]
        with must_be_invalid():
            self._any(mistakes)()
        return 1

    @cached_property
    def _triton(self):
        from tritonclient.grpc import InferenceServerClient

        return InferenceServerClient(self._address)

    def _connect(self, shared_memory):
        return nndriver.connect(self._address, PATIENCE, shared_memory=shared_memory)

    def _run(self, case, execute):
        inputs = case.draw(self.random)
        check(execute(inputs), case.expect(*inputs))
        return 1

    def _any_model(self, device):
        case = self._any(self._cases)
        return case, self._prepared[device, case.draw]

    def _any(self, choices):
        return choices[self.random.integers(len(choices))]

    def _several(self):
        return int(self.random.integers(2, 12))

    def _coin(self):
        return bool(self.random.integers(2))
