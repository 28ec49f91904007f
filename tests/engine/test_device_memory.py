"""Buffers and variables that stay on the device between runs."""

import numpy as np
import pytest

import nndriver
from nndriver.backend import residency
from nndriver.client.device import Role
from nndriver.client.hal_requests import Argument, Request
from nndriver.server.server import Server
from nndriver.transport.address import Address
from nndriver.transport.memory import SharedMemory
from nndriver_opencl.runtime.tensors import OpenCLTensor
from tests.formats.tflite import stateful
from tests.formats.tflite.stateful import add_to, handle, initialise
from tests.support.models import assert_agree, negation, refused
from tests.support.nets import FLOAT, INT32, built


@pytest.fixture
def crossings(monkeypatch):
    """Each copy between a device tensor and the host."""
    noted = []
    for name in ("read", "write"):

        def noting(*arguments, name=name, copy=getattr(OpenCLTensor, name)):  # noqa: B008
            noted.append(name)
            return copy(*arguments)

        monkeypatch.setattr(OpenCLTensor, name, noting)
    return noted


@pytest.mark.parametrize("dimensions", [[4], [0]])
def test_a_buffer_stays_on_the_device_between_models(opencl, crossings, dimensions):
    with Server(opencl, Address.parse("127.0.0.1:0")) as server:
        device, memory = nndriver.connect(str(server.address)), SharedMemory(32)
        first, second = (device.prepare(negation(dimensions)) for _ in range(2))
        buffer = device.allocate([], [Role(second, 0)], [Role(first, 0)])
        values, pools = memory.array.view(np.float32), [memory, buffer.token]
        values[:4] = [1, 2, 3, 4]
        first.execute_request(Request([Argument(0, 0, 16, 0, [4])], [Argument(1)], pools))
        second.execute_request(Request([Argument(1)], [Argument(0, 16, 16)], pools))
        assert values.tolist() == [1, 2, 3, 4] * 2
        assert crossings == []
        buffer.copy_to(copy := SharedMemory(16))
        assert (copy.array.view(np.float32).tolist(), crossings) == ([-1, -2, -3, -4], ["read"])


def test_large_variables_stay_on_the_device_and_outlive_a_failure(opencl, crossings, monkeypatch):
    def build(n):
        initialise(n)
        total = add_to(n, handle(n), n.input((2,)))
        return n.op("GATHER", total, n.input((2,), INT32), to=FLOAT, table="Gather")

    monkeypatch.setattr(residency, "DEVICE_VARIABLE_BYTES", 0)
    prepared = opencl.prepare(nndriver.Model.from_tflite(built(build)[0]))
    step, both = np.float32([1, 2]), np.int32([0, 1])
    (start,), stream = prepared.execute([0 * step, both]), prepared.stream()
    crossings.clear()
    for count in range(1, 5):
        np.testing.assert_allclose(stream.execute([step, both])[0], start + count * step, 1e-6)
        with refused("out of range"):
            stream.execute([100 * step, both + 1])
    assert [type(each) for each in stream.open_state()._values.values()] == [OpenCLTensor]
    assert crossings == ["write"]  # The initial value.
    stream.reset()
    np.testing.assert_allclose(stream.execute([step, both])[0], start + step, 1e-6)


@pytest.mark.parametrize("name", ["branch", "loop"])
def test_variables_on_the_device_pass_through_control_flow(opencl, reference, monkeypatch, name):
    monkeypatch.setattr(residency, "DEVICE_VARIABLE_BYTES", 0)
    content, inputs = built(getattr(stateful, name))
    model = nndriver.Model.from_tflite(content)
    stream, judge = opencl.prepare(model).stream(), reference.prepare(model).stream()
    for _ in range(3):
        assert_agree(stream.execute(inputs), judge.execute(inputs))
