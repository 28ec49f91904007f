"""The runtime that apps see, over real drivers."""

import re
import subprocess
import sys
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from nndriver import DriverError, FallbackWarning, hal
from nndriver.hal import ErrorStatus, OperandType, OperationType, ndk
from tests.hal import cases
from tests.hal.cases import finished, memory_of, ndk_model
from tests.hal.driving import PATIENCE, TOKEN, private_names, serving
from tests.support.models import I32, Builder

pytestmark = pytest.mark.filterwarnings("error::nndriver.FallbackWarning")

CPU = "nnapi-reference"
X, RESULT = np.float32([1, 4, 16, 64]), [-1, -0.25, -0.0625, -0.015625]


def chain(dimensions=(4,)):
    """-1/x. Its placement is listed last first, and no shape inside it is stated."""
    b = Builder()
    root = b.op("RSQRT", b.op("ABS", b.input(dimensions)))
    return ndk_model(finished(b, (b.op("MUL", b.op("NEG", root), root, 0), dimensions)))


def compiled(model, devices=None, **settings):
    compilation = ndk.Compilation(model, devices)
    for setter, arguments in settings.items():
        getattr(compilation, setter)(*arguments)
    compilation.finish()
    return compilation


def bound(compilation, x=X, room=None):
    execution, y = ndk.Execution(compilation), np.zeros(room or x.size, np.float32)
    execution.setInput(0, x, x.shape)
    execution.setOutput(0, y)
    return execution, y


def computed(compilation, x=X):
    execution, y = bound(compilation, x)
    execution.compute()
    return y.tolist()


@contextmanager
def fails(code, message=None):
    with pytest.raises(ndk.NeuralNetworksError, match=message) as caught:
        yield
    assert caught.value.code is ndk.ResultCode[code]


@contextmanager
def two_drivers(fast_options=(), slow_options=()):
    with (
        private_names(),
        serving("fast", "-c", "CpuAcc", "--unsupported-operations", "1", *fast_options) as fast,
        serving("slow", "-c", "CpuRef", *slow_options) as slow,
    ):
        for name in ("fast", "slow"):
            hal.getService(name, PATIENCE).close()
        yield fast, slow


@pytest.fixture(scope="module")
def running_drivers():
    with two_drivers():
        yield


@pytest.fixture
def devices(running_drivers):
    return {device.getName(): device for device in ndk.getDevices()}


def test_a_split_model_is_right_before_and_after_its_drivers_die(tmp_path):
    with two_drivers(["-d", tmp_path / "fast"], ["-d", tmp_path / "slow"]) as (fast, slow):
        compilation = compiled(chain())
        strict = compiled(chain(), ndk.getDevices())
        assert compilation.placement == strict.placement == ["fast", "fast", "slow", "fast"]
        assert computed(compilation) == RESULT
        (root,), (*others,) = ((tmp_path / each).glob("*output*") for each in ("slow", "fast"))
        assert np.load(root).tolist() == [1, 0.5, 0.25, 0.125]
        assert sorted(np.load(each).tolist() for each in others) == [RESULT, X.tolist()]
        burst = ndk.Burst(compilation)
        bound(compilation)[0].burstCompute(burst)

        slow.kill()
        slow.wait()
        with pytest.warns(FallbackWarning, match="slow failed with DEVICE_UNAVAILABLE"):
            assert computed(compilation) == RESULT
        assert compilation.placement == compiled(chain()).placement == ["fast", "fast", CPU, "fast"]
        assert computed(compilation) == RESULT
        with fails("UNAVAILABLE_DEVICE"):
            computed(strict)

        fast.kill()
        fast.wait()
        execution, y = bound(compilation)
        with pytest.warns(FallbackWarning, match="fast failed"):
            execution.burstCompute(burst)
        assert y.tolist() == RESULT
        assert compilation.placement == [CPU] * 4
        assert [each.getName() for each in ndk.getDevices()] == [CPU]


def test_devices(devices):
    assert list(devices) == ["fast", "slow", CPU]
    assert all(
        each.getType() is hal.DeviceType.CPU and each.getVersion() for each in devices.values()
    )
    fast, slow, _ = devices.values()
    assert chain().getSupportedOperationsForDevices([fast]) == [True, True, False, True]
    assert chain().getSupportedOperationsForDevices([fast, slow]) == [True] * 4
    with fails("BAD_DATA", r"no device takes operation 1 \(RSQRT\)"):
        compiled(chain(), [fast])
    for listed in ([], [fast, fast], ["fast"]):
        with fails("BAD_DATA"):
            ndk.Compilation(chain(), listed)


def test_a_loop_goes_to_a_driver_that_takes_all_inside_it(devices):
    def sampling(body):
        body.op("RANDOM_MULTINOMIAL", body.constant([[1, 2]]), 3, [4, 5], to=(I32,))

    assert compiled(cases.counting(ndk_model)).placement == ["fast"]
    assert devices["fast"].hal.getSupportedOperations(cases.counting(idle_work=sampling)) == [False]
    compilation = compiled(cases.counting(ndk_model, sampling))
    assert (compilation.placement, computed(compilation, np.float32([3]))) == (["slow"], [3])


def test_the_preference_picks_the_figure(devices, monkeypatch):
    frugal = hal.PerformanceInfo(execTime=1.0, powerUsage=1e-6)
    figures = [hal.OperandPerformance(OperandType.TENSOR_FLOAT32, frugal)]
    capabilities = hal.Capabilities(frugal, frugal, figures, frugal, frugal)
    monkeypatch.setattr(devices["slow"], "_capabilities", capabilities)
    assert compiled(chain()).placement == ["fast", "fast", "slow", "fast"]
    low_power = compiled(chain(), setPreference=[hal.ExecutionPreference.LOW_POWER])
    assert low_power.placement == ["slow"] * 4


def failing(status):
    def fail(*_):
        raise DriverError(status, "a fault")

    return fail


@pytest.mark.parametrize("call", ["getSupportedOperations", "prepareModelWithConfig"])
def test_a_driver_that_fails_to_compile(devices, monkeypatch, call):
    monkeypatch.setattr(devices["slow"].hal, call, failing(ErrorStatus.GENERAL_FAILURE))
    with pytest.warns(FallbackWarning, match="slow failed with GENERAL_FAILURE"):
        compilation = compiled(chain())
    assert compilation.placement == ["fast", "fast", CPU, "fast"]
    assert computed(compilation) == RESULT
    with fails("OP_FAILED", "a fault"):
        compiled(chain(), list(devices.values()))


def test_a_driver_that_fails_one_run_gets_the_next(devices, monkeypatch):
    compilation = compiled(chain())
    with monkeypatch.context() as patch:
        fail = failing(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT)
        patch.setattr(hal.IPreparedModel, "executeSynchronouslyWithConfig", fail)
        with pytest.warns(FallbackWarning):
            assert computed(compilation) == RESULT
    assert computed(compilation) == RESULT
    assert CPU not in compilation.placement


def test_an_illegal_value_is_not_blamed_on_the_driver(devices):
    b = Builder()
    model = ndk_model(finished(b, (b.op("GATHER", b.constant([1, 2]), 0, b.input([1], I32)), [1])))
    with fails("BAD_DATA", "out of range"):
        computed(compiled(model), np.int32([2]))


def test_shapes_that_are_known_only_at_run_time(devices):
    compilation, x = compiled(chain([0])), np.tile(X, 1000)
    assert computed(compilation, x) == RESULT * 1000
    roomy, y = bound(compilation, room=6)
    roomy.compute()
    assert (roomy.getOutputOperandDimensions(0), y.tolist()) == ([4], [*RESULT, 0, 0])
    short, _ = bound(compilation, room=3)
    with fails("OUTPUT_INSUFFICIENT_SIZE", r"output 0 comes out as \[4\]"):
        short.compute()
    assert short.getOutputOperandDimensions(0) == [4]


@pytest.mark.parametrize("keeps_the_first", [True, False])
def test_an_output_that_a_later_step_reads(devices, keeps_the_first):
    b = Builder()
    first = b.op("ABS", b.input([4]))
    model = ndk_model(finished(b, (first, [0]), (b.op("RSQRT", first), [4])))
    execution, memory = ndk.Execution(compiled(model)), memory_of((-X).tobytes() + bytes(64))
    execution.setInputFromMemory(0, memory, 0, 16)
    execution.setOutputFromMemory(0, memory, 32, 48) if keeps_the_first else execution.setOutput(
        0, None
    )
    execution.setOutputFromMemory(1, memory, 16, 16)
    execution.compute()
    expected = [1, 0.5, 0.25, 0.125, *(X * keeps_the_first)]
    assert memory.array.view(np.float32)[4:12].tolist() == expected


def test_a_step_that_nobody_reads(devices):
    b = Builder()
    result = b.op("NEG", b.input([4]))
    b.op("RSQRT", result)
    compilation = compiled(ndk_model(finished(b, (result, [4]))))
    assert (compilation.placement, computed(compilation, -X)) == (["slow", "fast"], X.tolist())


def test_reuse_bursts_and_events(devices):
    compilation, x = compiled(chain()), X.copy()
    execution, y = bound(compilation, x)
    execution.setReusable(True)
    burst = ndk.Burst(compilation)
    for compute in (
        execution.compute,
        lambda: execution.burstCompute(burst),
        lambda: execution.startCompute().result(PATIENCE),
    ):
        x *= 4
        compute()
        assert y.tolist() == (-1 / x).tolist()

    event = execution.startCompute([fence := Future()])
    with fails("BAD_STATE", "running"):
        execution.compute()
    x[:] = X
    fence.set_result(None)
    event.result(PATIENCE)
    assert y.tolist() == RESULT

    event = execution.startCompute([Future(), fence := Future()])
    fence.cancel()
    with fails("OP_FAILED", "dependency"):
        event.result(PATIENCE)
    with fails("BAD_DATA", "another compilation"):
        execution.burstCompute(ndk.Burst(compiled(chain())))


@pytest.mark.parametrize("name", ["slow", CPU])
def test_loops_timeouts_and_timing(devices, name):
    compilation = compiled(cases.counting(ndk_model), [devices[name]], setTimeout=[2**64 - 1])
    execution, y = bound(compilation, np.float32([3]))
    execution.setMeasureTiming(True)
    execution.compute()
    assert y.tolist() == [3]
    assert (
        0 < execution.getDuration(0) <= execution.getDuration(ndk.DurationCode.DURATION_IN_DRIVER)
    )
    for setter, message in (("setLoopTimeout", "loop|WHILE"), ("setTimeout", "deadline")):
        endless, _ = bound(compilation, np.float32([np.inf]))
        getattr(endless, setter)(1_000_000)
        with fails("MISSED_DEADLINE_TRANSIENT", message):
            endless.compute()


def test_a_missed_deadline_does_not_fall_back(devices, monkeypatch):
    compilation = compiled(chain())
    fail = failing(ErrorStatus.MISSED_DEADLINE_PERSISTENT)
    monkeypatch.setattr(hal.IPreparedModel, "executeSynchronouslyWithConfig", fail)
    with fails("MISSED_DEADLINE_PERSISTENT"):
        computed(compilation)


def test_caching(devices, tmp_path, monkeypatch):
    def from_files(folder=tmp_path):
        return computed(compiled(chain(), setCaching=[folder, TOKEN]))

    assert from_files() == from_files(tmp_path / "absent") == RESULT
    files = list(tmp_path.iterdir())
    assert len(files) == 3
    files[0].write_bytes(b"damaged")
    assert from_files() == RESULT
    monkeypatch.delattr(hal.IDevice, "prepareModelWithConfig")
    assert from_files() == RESULT


def test_building_a_model_wrongly():
    model = ndk.Model()
    x, y = (model.addOperand(OperandType.TENSOR_FLOAT32, [2]) for _ in "xy")
    for call, *arguments in (
        (model.addOperand, 16),
        (model.addOperation, 106, [x], [y]),
        (model.addOperation, OperationType.NEG, [x], [2]),
        (model.identifyInputsAndOutputs, [-1], [y]),
        (model.setOperandValue, x, np.int32([1, 2])),
        (model.setOperandValue, x, bytes(7)),
        (model.setOperandValueFromMemory, x, hal.Memory(8), 1, 8),
        (model.finish,),
    ):
        with fails("BAD_DATA"):
            call(*arguments)
    with fails("BAD_STATE", "not finished"):
        ndk.Compilation(model)
    model.addOperation(OperationType.NEG, [x], [y])
    model.identifyInputsAndOutputs([x], [y])
    model.finish()
    with fails("BAD_STATE", "is finished"):
        model.setOperandValue(x, None)

    b = Builder()
    document = finished(b, (b.op("NEG", b.op("NEG", b.input([1]))), [1]))
    b.operations[0]["inputs"] = [2]
    with fails("BAD_DATA", "cycle"):
        ndk_model(document)


def test_executing_wrongly(devices):
    with fails("BAD_STATE", "not finished"):
        ndk.Execution(ndk.Compilation(chain()))
    execution = ndk.Execution(compiled(chain([0])))
    for call, *arguments in (
        (execution.setInput, 1, X, [4]),
        (execution.setInput, 0, X),
        (execution.setInput, 0, X, [3]),
        (execution.setInput, 0, X, [2, 2]),
        (execution.setInput, 0, X.view(np.int32), [4]),
        (execution.setInput, 0, X.tolist(), [4]),
        (execution.setOutput, 0, np.zeros(8, np.float32)[::2]),
        (execution.setOutput, 0, bytes(16)),
        (execution.setMeasureTiming, True),
        (execution.setTimeout, 1),
        (execution.compute,),
    ):
        with fails("BAD_DATA"):
            call(*arguments)
    with fails("BAD_STATE", "not been computed"):
        execution.getOutputOperandDimensions(0)
    execution.setInput(0, X.tobytes(), [4])
    execution.setOutput(0, bytearray(16))
    with fails("BAD_STATE", "already set"):
        execution.setInput(0, X, [4])
    execution.compute()
    assert execution.getDuration(ndk.DurationCode.DURATION_IN_DRIVER) is None
    with fails("BAD_STATE", "not reusable"):
        execution.compute()


def test_the_manual(devices):
    manual = (Path(__file__).parents[2] / "docs/hal.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
        assert done.stdout.splitlines() == re.findall(r"print.*  # (.*)", example), done.stderr
    assert [name for name in hal.__all__ + ndk.__all__ if f"`{name}" not in manual] == []
