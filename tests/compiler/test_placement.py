"""Placement by cost, on a stand-in GPU and with a stand-in for the CPU's clock."""

from functools import partial

import pytest

import nndriver
from nndriver.backend.contract import DeviceType, TuningLevel
from nndriver.compiler import choice, cost, support
from nndriver.engine.device import LocalDevice
from nndriver.graph.validation import validate
from nndriver.tools.tuning import tune_model
from tests.formats.tflite.integer_lstms import integer_lstm
from tests.support.backends import Picky
from tests.support.messages import decode_model, encode_model
from tests.support.models import I32, NONE, SAME, Builder, negation, noise
from tests.support.nets import built


class Gpu(Picky):
    device_type = DeviceType.GPU

    def tune(self, graph, level, progress):
        return "tuned"


@pytest.fixture
def cpu_times(monkeypatch):
    """The microseconds that successive trials give."""
    times = []
    monkeypatch.setattr(choice, "trial_us", lambda model, prepared: times.pop(0))
    return times


def convolutions(side, depth, count, between=None):
    b = Builder()
    x = b.input([1, side, side, depth])
    for _ in range(count):
        filters = b.constant(noise((depth, 3, 3, depth))), b.constant(noise((depth,)))
        x = b.op("CONV_2D", x, *filters, SAME, 1, 1, NONE)
        x = b.op(between, x) if between else x
    return b.model(x)


def devices(gpu, cpu=None):
    backends = {"gpu": gpu, "cpu": cpu or Picky()}
    return LocalDevice(backends, by_cost=True), LocalDevice(backends)


def test_a_small_model_stays_off_the_gpu_unless_the_list_is_strict(cpu_times):
    cpu_times.append(10)
    gpu, model = Gpu(refuses={"RSQRT"}), convolutions(4, 2, 1, "RSQRT")
    by_cost, strict = devices(gpu)
    first, second = by_cost.explain_support(model)
    assert (first.backend, second.backend) == ("cpu", "cpu")
    assert "too small" in first.refusals["gpu"]
    assert second.refusals == {"gpu": "RSQRT is not to my taste"}
    assert by_cost.prepare(model).placement == ["cpu", "cpu"]
    assert not gpu.compiled
    assert strict.prepare(model).placement == ["gpu", "cpu"]


@pytest.mark.parametrize(("times", "backend"), [([10, 1e4], "cpu"), ([1e4, 10], "gpu")])
def test_the_first_trial_decides_every_answer(cpu_times, times, backend):
    cpu_times += times
    (device, _), model = devices(Gpu()), negation()
    assert [each.backend for each in device.explain_support(model)] == [backend]
    assert device.prepare(decode_model(encode_model(model))).placement == [backend]


def test_a_large_model_needs_no_trial(cpu_times):
    cpu = Picky()
    assert devices(Gpu(), cpu)[0].prepare(convolutions(64, 64, 2)).placement == ["gpu"] * 2
    assert not cpu.compiled


def test_a_decoder_s_step_needs_no_trial(cpu_times):
    """Its weights take a CPU long to read, and its cache does not cross."""

    def step(n):
        x, weights = n.input((1, 1024)), noise((1024, 1024))
        for _ in range(4):
            x = n.op("FULLY_CONNECTED", x, weights, None, table="FullyConnected")
        return [x, n.op("DYNAMIC_UPDATE_SLICE", n.input((1024, 1024)), x, [0, 0])]

    cpu, model = Picky(), nndriver.Model.from_tflite(built(step)[0])
    cache, updated = (model.main.operands[side[1]].name for side in (model.inputs, model.outputs))
    assert {*devices(Gpu(), cpu)[0].prepare(model, feedback={updated: cache}).placement} == {"gpu"}
    assert not cpu.compiled


def test_each_crossing_counts_against_the_gpu(cpu_times):
    model = convolutions(8, 8, 6, "RSQRT")
    cpu_times += [3 * cost.estimate(validate(model), Gpu()).gpu_us] * 2
    assert set(devices(Gpu())[0].prepare(model).placement) == {"gpu"}
    assert set(devices(Gpu(refuses={"RSQRT"}))[0].prepare(model).placement) == {"cpu"}


def test_light_work_between_the_cpu_s_operations_does_not_cross(cpu_times):
    b = Builder()
    filters = b.constant(noise((64, 3, 3, 64))), b.constant(noise((64,)))
    heavy = b.op("CONV_2D", b.input([1, 128, 128, 64]), *filters, SAME, 1, 1, NONE)
    model = b.model(b.op("RSQRT", b.op("NEG", b.op("RSQRT", b.op("MEAN", heavy, [1, 2], 0)))))
    by_cost, strict = devices(Gpu(refuses={"RSQRT"}))
    assert by_cost.prepare(model).placement == ["gpu", "gpu", "cpu", "cpu", "cpu"]
    assert "too little work" in by_cost.explain_support(model)[3].refusals["gpu"]
    assert strict.prepare(model).placement == ["gpu", "gpu", "cpu", "gpu", "cpu"]
    cannot = devices(Gpu(refuses={"RSQRT"}), Picky(refuses={"NEG"}))[0]
    assert cannot.prepare(model).placement == ["gpu", "gpu", "cpu", "gpu", "cpu"]


def test_each_step_of_a_recurrence_counts_against_the_gpu():
    def gpu_us(steps):
        content, _ = built(partial(integer_lstm, outer=(1, steps)))
        return cost.estimate(validate(nndriver.Model.from_tflite(content)), Gpu()).gpu_us

    assert gpu_us(101) - gpu_us(1) >= 100 * cost.GPU_KERNEL_US


def test_the_gpu_keeps_what_the_cpu_cannot_run_and_what_has_no_size(cpu_times):
    assert devices(Gpu(), Picky(refuses={"NEG"}))[0].prepare(negation()).placement == ["gpu"]
    assert devices(Gpu())[0].prepare(negation([0])).placement == ["gpu"]


def test_a_real_trial_and_one_that_zeros_make_impossible(reference):
    def compiled(model):
        return reference.prepare(model).request([]).model.executable

    assert choice.trial_us(negation(), compiled(negation())) > 0
    b = Builder(extended=True)
    model = b.model(b.op("FLOOR_DIV", b.input([2], I32), b.input([2], I32)))
    assert choice.trial_us(model, compiled(model)) is None
    assert devices(Gpu())[0].prepare(model).placement == ["cpu"]


def test_a_model_that_stays_off_the_gpu_is_not_tuned(cpu_times):
    cpu_times.append(10)
    arguments = negation(), {"gpu": Gpu(), "cpu": Picky()}, False, TuningLevel.RAPID, print
    assert tune_model(*arguments, by_cost=True) == []
    assert tune_model(*arguments) == ["tuned"]


def test_a_backend_is_asked_once_for_the_estimate_the_query_and_the_placement():
    class Counting(Gpu):
        asked = 0

        def refusal(self, node):
            self.asked += 1
            return super().refusal(node)

    (device, _), model = devices(gpu := Counting()), convolutions(128, 64, 4)
    cost.estimate(validate(model), gpu)
    assert support.place(validate(model), {"gpu": gpu}, {}) == ["gpu"] * 4
    assert gpu.asked == 4
    assert device.prepare(model).placement == ["gpu"] * 4
    assert LocalDevice({"gpu": Gpu({"CONV_2D"})}).get_supported_operations(model) == [False] * 4
