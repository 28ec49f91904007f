"""A stream keeps one copy of a large variable, and a run that is refused leaves it as it was."""

from dataclasses import replace

import numpy as np
import pytest

import nndriver
from nndriver import budget, limits
from nndriver.backend import residency
from nndriver.backend.discovery import start_backends
from nndriver.backend.pool import Pool
from nndriver.engine.device import LocalDevice
from nndriver_opencl.runtime.workload import OpenCLWorkload
from tests.formats.tflite.stateful import STATEFUL, accumulator, add_to, handle, initialise
from tests.support.decoders import ROW, sign, summing
from tests.support.models import assert_agree, refused
from tests.support.nets import FLOAT, INT32, built

STEP, BOTH = np.float32([1, 2]), np.int32([0, 1])
"""The variable starts at -STEP."""


@pytest.fixture(autouse=True)
def every_variable_is_large(monkeypatch):
    monkeypatch.setattr(residency, "DEVICE_VARIABLE_BYTES", 0)


@pytest.fixture
def in_place(monkeypatch):
    """For each run with tensors on the device, whether a target was also an input."""
    noted, run = [], OpenCLWorkload.run_on_device

    def noting(workload, inputs, targets):
        noted.append(any(each is target for each in inputs for target in targets))
        return run(workload, inputs, targets)

    monkeypatch.setattr(OpenCLWorkload, "run_on_device", noting)
    return noted


def model_of(build):
    return nndriver.Model.from_tflite(built(build)[0])


def add_and_pick(n):
    initialise(n)
    total = add_to(n, handle(n), n.input((2,)))
    return n.op("GATHER", total, n.input((2,), INT32), to=FLOAT, table="Gather")


@pytest.mark.parametrize("name", STATEFUL)
def test_streams_agree_with_the_reference(opencl_backend, reference, name):
    device = LocalDevice({"opencl": opencl_backend, **start_backends("reference")})
    content, inputs = built(STATEFUL[name])
    model = nndriver.Model.from_tflite(content)
    stream, judge = device.prepare(model).stream(), reference.prepare(model).stream()
    for _ in range(3):
        for ours, theirs in zip(stream.execute(inputs), judge.execute(inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


@pytest.mark.usefixtures("no_garbage")
def test_there_is_one_copy_and_it_is_charged_first(opencl, in_place):
    prepared = opencl.prepare(model_of(accumulator))
    prepared.execute([STEP])  # So that its plan is compiled.
    stream, start = prepared.stream(), budget.bytes_in_use()
    with (
        limits.applied(replace(limits.active, memory_bytes=start + STEP.nbytes - 1)),
        pytest.raises(nndriver.DriverError, match="variables of a stream"),
    ):
        stream.execute([STEP])
    for count in range(3):
        assert_agree(stream.execute([STEP]), [count * STEP])
    assert in_place == [False, True, True]
    assert budget.bytes_in_use() - start == STEP.nbytes


def test_a_short_output_is_refused_before_the_update(opencl, in_place):
    prepared = opencl.prepare(model_of(accumulator))
    stream = prepared.stream()
    stream.execute([STEP])
    request = prepared.request([STEP])
    request.model.executable.output_operands[0] = replace(
        request.model.executable.output_operands[0], shape=None
    )
    request.state, request.output_sizes = stream.open_state(), [4]
    with refused("too little room", "OUTPUT_INSUFFICIENT_SIZE"):
        opencl.scheduler.run(request)
    assert_agree(stream.execute([STEP]), [STEP])
    assert in_place == [False, True]


def test_a_variable_outlives_a_failure_in_a_later_part(opencl_backend, in_place, monkeypatch):
    monkeypatch.setattr(
        opencl_backend, "refusal", lambda node: "no" * (node.op == "GATHER") or None
    )
    device = LocalDevice({"opencl": opencl_backend, **start_backends("reference")})
    stream = device.prepare(model_of(add_and_pick)).stream()
    for count in range(3):
        assert_agree(stream.execute([STEP, BOTH]), [count * STEP])
        with refused("out of range"):
            stream.execute([STEP, BOTH + 1])
    assert in_place == [False] * 6


def test_a_backend_that_has_not_opted_in_never_updates_in_place(opencl, in_place, monkeypatch):
    monkeypatch.delattr(OpenCLWorkload, "updates_in_place")
    stream = opencl.prepare(model_of(accumulator)).stream()
    for count in range(3):
        assert_agree(stream.execute([STEP]), [count * STEP])
    assert in_place == [False] * 3


@pytest.mark.parametrize(
    "failure",
    [nndriver.DriverError(nndriver.ErrorStatus.GENERAL_FAILURE, "lost"), KeyboardInterrupt()],
)
def test_a_failure_during_the_update_ends_the_stream_until_a_reset(opencl, monkeypatch, failure):
    def fail(*_):
        raise failure

    stream = opencl.prepare(model_of(accumulator)).stream()
    stream.execute([STEP])
    with monkeypatch.context() as patch:
        patch.setattr(OpenCLWorkload, "run_on_device", fail)
        with pytest.raises(type(failure)):
            stream.execute([STEP])
    stream.reset(keep_resources=True)
    with refused("the stream has ended.*reset", "GENERAL_FAILURE"):
        stream.execute([STEP])
    stream.reset()
    assert_agree(stream.execute([STEP]), [0 * STEP])


def large_and_small(n):
    large, x, small = n.input((1, 8)), n.input((1, 1)), n.input((1, 1))
    small = n.binary("ADD", small, x)
    large = n.binary("ADD", large, small)
    n.end_subgraph(outputs := [small, n.op("NEG", large), large])
    sign(n, {"run": (0, ["large", "x", "small"], ["small", "y", "large"])})
    return outputs


def test_steady_steps_are_bound_once_with_variables_on_both_sides(opencl, monkeypatch):
    monkeypatch.setattr(residency, "DEVICE_VARIABLE_BYTES", 32)
    bound, bind = [], OpenCLWorkload.bind
    monkeypatch.setattr(OpenCLWorkload, "bind", lambda *x: bound.append(None) or bind(*x))
    stream = opencl.prepare(model_of(large_and_small), feedback=True).stream()
    for rounds in (1, 2):
        sums = [-stream.execute([np.float32([[1]])])[0][0, 7] for _ in range(5)]
        assert (sums, len(bound)) == ([1, 3, 6, 10, 15], rounds)
        stream.reset()


def test_bound_signatures_take_turns_on_the_same_tensors(opencl):
    step = opencl.prepare(summing(), feedback=True, outputs=["y"]).stream()
    fill = opencl.prepare(summing("fill"), feedback=True).stream(sharing=step)
    for count in range(1, 6):
        fill.execute([ROW])
        assert_agree(step.execute([ROW]), [-11 * count * ROW])


def test_a_bound_step_survives_a_refusal_and_not_a_failure(opencl, monkeypatch):
    stream = opencl.prepare(model_of(add_and_pick)).stream()
    for count in range(4):
        assert_agree(stream.execute([STEP, BOTH]), [count * STEP])
        with refused("out of range"):
            stream.execute([STEP, BOTH + 1])
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "use", lambda *_: 1 / 0)
        with refused("division", "GENERAL_FAILURE"):
            stream.execute([STEP, BOTH])
    with refused("the stream has ended", "GENERAL_FAILURE"):
        stream.execute([STEP, BOTH])


def test_a_shared_variable_of_another_shape_is_refused(reference):
    stream = reference.prepare(summing(width=1), feedback=True).stream()
    stream.execute([ROW[:, :1]])
    other = reference.prepare(summing("fill"), feedback=True).stream(sharing=stream)
    with refused(r"holds float32 \[1, 1\] for the variable tensor:'total', but .* \[1, 3\]"):
        other.execute([ROW])
