"""client.py SCENARIO ADDRESS MODELS [PID]: the released client, which asserts what it gets.

The released code never changes, so this may look inside it to see what went over gRPC.
"""

import asyncio
import os
import signal
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import nndriver
from nndriver import ErrorStatus, hal
from nndriver.transport.memory import place_of
from nndriver.v1.driver_pb2_grpc import DriverStub

X = np.float32([1, 4, 16, 64])
LARGE = np.arange(2**18, dtype=np.float32)
messages = []
"""The size of each gRPC message of a run, in either direction."""


class MeteredChannel:
    def __init__(self, channel):
        self._channel = channel

    def __getattr__(self, kind):
        def method(name, request_serializer, response_deserializer, **options):
            def note(content):
                if "/Execute" in name:
                    messages.append(len(content))
                return content

            return getattr(self._channel, kind)(
                name,
                request_serializer=lambda request: note(request_serializer(request)),
                response_deserializer=lambda content: response_deserializer(note(content)),
                **options,
            )

        return method


def meter_grpc():
    make_stub = DriverStub.__init__
    DriverStub.__init__ = lambda stub, channel: make_stub(stub, MeteredChannel(channel))


@contextmanager
def carried_by(way):
    """Asserts how the runs inside travel."""
    messages.clear()
    yield
    if way == "shared memory alone":
        assert not messages, messages
    elif way == "gRPC, with tensors in shared memory":
        assert messages and max(messages) < 1024, messages
    else:
        assert way == "gRPC alone" and messages and min(messages) > LARGE.nbytes, messages


@contextmanager
def refused(status, words=""):
    try:
        yield
    except nndriver.DriverError as error:
        assert error.status is status and words in error.message, error
    else:
        raise AssertionError("it was not refused")


def load(name, **options):
    return nndriver.Model.load(MODELS / name, **options)


def check_negates(runner, x=X):
    assert_array_equal(runner.execute([x])[0], -x, strict=True)


def warm(prepared, x=X):
    """Past the runs after which `execute` borrows a burst."""
    for _ in range(6):
        check_negates(prepared, x)
    return prepared


def queries(device):
    capabilities = device.get_capabilities()
    assert [each.name for each in capabilities.backends] == ["reference"]
    assert capabilities.cache_files == (1, 0) and capabilities.performance
    model = load("negated_rsqrt.json")
    assert device.get_supported_operations(model) == [True, True]
    assert [each.type for each in device.explain_support(model)] == ["RSQRT", "NEG"]
    with device.prepare(model, priority=nndriver.Priority.HIGH) as prepared:
        assert prepared.placement == ["reference"] * 2
        assert [(each.name, each.shape) for each in prepared.inputs] == [("x", (-1,))]
        outputs, timing = prepared.execute_timed([X], kernels=True)
        assert outputs[0].tolist() == [-1, -0.5, -0.25, -0.125]
        assert timing.driver_ns >= timing.device_ns > 0 and timing.kernels
    with refused(ErrorStatus.INVALID_ARGUMENT):
        prepared.execute([X])


def tflite_files(device):
    local = nndriver.open(["reference"])
    for model in (load("digits.tflite"), nndriver.with_batch(load("large.tflite"), 3)):
        prepared = device.prepare(model)
        random = np.random.default_rng(0)
        inputs = [
            random.uniform(0, 9, np.abs(each.shape)).astype(each.dtype) for each in prepared.inputs
        ]
        (expected,) = local.prepare(model).execute(inputs)
        for _ in range(6):
            assert_allclose(prepared.execute(inputs)[0], expected, rtol=1e-5, atol=1e-5)


def borrowed_bursts(device):
    prepared = warm(device.prepare(load("negation.json")))
    with carried_by("shared memory alone"):
        for x in (X, X + 1, X + 2, X[:3], LARGE, LARGE + 1, X):
            check_negates(prepared, x)
    with ThreadPoolExecutor(8) as threads:
        [*threads.map(lambda n: check_negates(prepared, X + np.float32(n)), range(200))]


def large_tensors(device):
    prepared = device.prepare(load("large_negation.json"))
    with carried_by("gRPC, with tensors in shared memory"):
        check_negates(prepared, LARGE)
        assert_array_equal(prepared.execute([LARGE + 1], output_sizes=[2**20])[0], -LARGE - 1)
        assert_array_equal(prepared.execute_async([LARGE + 2]).result()[0], -LARGE - 2)


def host_arrays(device):
    prepared, frames = device.prepare(load("large_negation.json")), device.host_array(2**19, "f4")
    x, y = np.split(frames, 2)
    x[:], y[:] = LARGE, 2 * LARGE
    with carried_by("gRPC, with tensors in shared memory"):
        check_negates(prepared, x)
    assert place_of(x)[0] in device._connection.session().sharing._pools
    warm(prepared, x)
    with carried_by("shared memory alone"):
        for frame in (x, x, x, y, y, x):
            frame += 1
            check_negates(prepared, frame)


def bursts(device):
    prepared = device.prepare(load("negation.json"))
    with prepared.burst() as burst, carried_by("shared memory alone"):
        for x in (X, X + 1, X + 2, LARGE, X[:1], X):
            check_negates(burst, x)
        with refused(ErrorStatus.INVALID_ARGUMENT):
            burst.execute([X.reshape(2, 2)])
        check_negates(burst)


def asynchrony(device):
    prepared = device.prepare(load("negation.json"))
    inputs = [X + np.float32(n) for n in range(20)] + [LARGE]
    futures = [prepared.execute_async([x], timeout=60) for x in inputs]
    for future, x in zip(futures, inputs, strict=True):
        assert_array_equal(future.result()[0], -x)

    async def run():
        async with await nndriver.connect_async(ADDRESS) as other:
            return await (await other.prepare(load("negation.json"))).execute([X])

    assert_array_equal(asyncio.run(run())[0], -X)


def streams(device):
    names, one = ("add", "add_and_negate"), [np.float32([1, 1])]
    add, negate = (device.prepare(load("two_signatures.tflite", signature=x)) for x in names)
    with add.stream() as stream, add.stream() as other:
        assert [stream.execute(one)[0].tolist() for _ in range(6)] == [[n, n - 1] for n in range(6)]
        assert other.execute(one)[0].tolist() == add.execute(one)[0].tolist() == [0, -1]
        assert negate.stream(sharing=other).execute(one)[0].tolist() == [-1, 0]
        stream.reset(keep_resources=True)
        assert stream.execute(one)[0].tolist() == [6, 5]
        stream.reset()
        assert stream.execute(one)[0].tolist() == [0, -1]


def output_sizes(device):
    prepared = device.prepare(load("negation.json"))
    assert_array_equal(prepared.execute([X], output_sizes=[16])[0], -X)
    try:
        prepared.execute([X], output_sizes=[15])
    except nndriver.ShortOutputError as error:
        assert ([*error.shapes], [*error.sufficient]) == ([(4,)], [False])
    else:
        raise AssertionError("it was not refused")


def no_shared_memory(_):
    with nndriver.connect(ADDRESS, shared_memory=False) as device:
        prepared = warm(device.prepare(load("negation.json")))
        with prepared.burst() as burst, carried_by("gRPC alone"):
            for runner in (prepared, burst, burst):
                check_negates(runner, LARGE)


def prepare_in_hal(driver):
    operands = [
        hal.Operand(hal.OperandType.TENSOR_FLOAT32, [4], lifetime=lifetime)
        for lifetime in (hal.OperandLifeTime.SUBGRAPH_INPUT, hal.OperandLifeTime.SUBGRAPH_OUTPUT)
    ]
    negation = hal.Operation(hal.OperationType.NEG, [0], [1])
    model = hal.Model(hal.Subgraph(operands, [negation], [0], [1]))
    assert driver.getSupportedOperations(model) == [True]
    driver.prepareModelWithConfig(
        model, hal.PrepareModelConfig(), done := hal.PreparedModelCallback()
    )
    return done.getPreparedModel()


def check_hal(driver, burst_way):
    assert driver.getType() is hal.DeviceType.CPU and driver.getCapabilities().operandPerformance
    prepared, memory = prepare_in_hal(driver), hal.Memory(32)
    values = memory.array.view(np.float32)
    x, y = (hal.RequestArgument(location=hal.DataLocation(0, offset, 16)) for offset in (0, 16))
    request = hal.Request([x], [y], [memory])

    @contextmanager
    def negating():
        values[:4] += X
        yield
        assert_array_equal(values[4:], -values[:4])

    with negating():
        result = prepared.executeSynchronously(request, True)
        assert result.outputShapes == [hal.OutputShape([4], True)]
        assert result.timing.timeInDriverNs > 0
    with negating():
        fenced = prepared.executeFenced(request, [fence := Future()])
        fence.set_result(None)
        fenced.syncFence.result(60)
        assert fenced.callback.getExecutionInfo()[0] is ErrorStatus.NONE
    reusable = prepared.createReusableExecution(request, hal.ExecutionConfig())
    burst = prepared.configureExecutionBurst()
    for _ in range(3):
        with negating():
            reusable.executeSynchronously()
        with negating(), burst_way():
            burst.executeSynchronously(request, [7])

    buffer = driver.allocate(hal.BufferDesc(), [prepared], *[[hal.BufferRole(0, 0)]] * 2)
    whole = hal.RequestArgument(location=hal.DataLocation(1, 0, 0))
    prepared.executeSynchronously(hal.Request([x], [whole], [memory, buffer.token]))
    buffer.buffer.copyTo(copy := hal.Memory(16))
    assert_array_equal(copy.array.view(np.float32), -values[:4])
    copy.array.view(np.float32)[:] = X
    buffer.buffer.copyFrom(copy)
    prepared.executeSynchronously(hal.Request([whole], [y], [memory, buffer.token]))
    assert_array_equal(values[4:], -X)


def hal_calls(_):
    with hal.IDevice(ADDRESS) as driver:
        check_hal(driver, lambda: carried_by("shared memory alone"))
    with hal.IDevice(ADDRESS, shared_memory=False) as driver:
        check_hal(driver, nullcontext)


def recovery(device):
    prepared, one = warm(device.prepare(load("negation.json"))), [np.float32([1, 1])]
    burst, stream = prepared.burst(), device.prepare(load("accumulator.tflite")).stream()
    check_negates(burst)
    stream.execute(one)
    driver, death = hal.IDevice(ADDRESS), Future()
    driver.linkToDeath(lambda: death.set_result(None))

    os.kill(int(sys.argv[4]), signal.SIGKILL)
    death.result(60)
    warm(prepared)
    check_negates(burst)
    with carried_by("shared memory alone"):
        check_negates(prepared)
        check_negates(burst)
    with refused(ErrorStatus.DEVICE_UNAVAILABLE, "state is lost"):
        stream.execute(one)
    stream.reset()
    assert stream.execute(one)[0].tolist() == [0, -1]
    with refused(ErrorStatus.DEVICE_UNAVAILABLE):
        prepare_in_hal(driver)


if __name__ == "__main__":
    ADDRESS, MODELS = sys.argv[2], Path(sys.argv[3])
    meter_grpc()
    with nndriver.connect(ADDRESS, 60, reconnect=60) as connected:
        globals()[sys.argv[1]](connected)
