"""Many kernels in one launch: results, the order between steps, and what follows a stall."""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pyopencl as cl
import pytest

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Graph, Variable
from nndriver.operators.attributes import Transpose
from nndriver_opencl import backend
from nndriver_opencl.kernels import frames
from nndriver_opencl.planning import launches
from nndriver_opencl.runtime import copying, zero_copy
from nndriver_opencl.runtime.uploads import Uploader
from tests.backends.opencl.layers import KINDS, conv, depthwise
from tests.backends.opencl.runtime.test_workload import context_of
from tests.backends.opencl.stateful_graphs import STEPS, assert_streams_agree, floats
from tests.backends.opencl.transformers import assert_decodes, decoder
from tests.support.models import (
    I32,
    NONE,
    QU8,
    Builder,
    assert_agree,
    assert_matches_reference,
    noise,
    noise_for,
    refused,
)


def branching(kind=KINDS["float"]):
    """Steps 1 and 2 need only step 0, and step 3 needs both."""
    b = Builder()
    x = conv(b, b.input([1, 9, 7, 3], *kind), 3, 8, (3, 3))
    left, right = conv(b, depthwise(b, x, 8), 8, 12), conv(b, x, 8, 5)
    return b.model(b.op("MEAN", b.op("CONCATENATION", left, right, 3), [1, 2], 0))


@pytest.fixture
def persistent(opencl, opencl_backend, change_hardware):
    """A simulator's one group takes every tile in turn, so it never waits."""
    if not opencl_backend.opencl.hardware.resident_groups:
        change_hardware(resident_groups=1, max_group_size=64)
    return opencl


@pytest.fixture
def fetching(persistent, opencl_backend, monkeypatch):
    """A simulator's kernels can use any of the host's memory."""
    device, memories = opencl_backend.opencl, {}

    def on_host(queue, size):
        memory = np.zeros(size, np.uint8)
        buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        memories[buffer.int_ptr] = memory
        return buffer

    if not device.zero_copy:
        monkeypatch.setattr(zero_copy, "_buffer_on_host", on_host)
        monkeypatch.setattr(zero_copy, "mapped_bytes", lambda _, x, __: memories.pop(x.int_ptr))
        monkeypatch.setattr(device, "zero_copy", zero_copy.ZeroCopy(device.compiler))
    monkeypatch.setattr(copying, "_SPINNING_HELPERS", 3)
    return persistent


@pytest.fixture
def commands(monkeypatch):
    """The inputs of each run that were sent by commands, and not fetched."""
    sent, send = [], Uploader.send
    monkeypatch.setattr(Uploader, "send", lambda *a: sent.append(a[1]) or send(*a))
    return sent


def negated_and_turned(rows, columns, inputs=1):
    b = Builder()
    x, *others = (b.input([rows, columns]) for _ in range(inputs))
    x = b.op("SUB", *others, x, NONE) if others else b.op("NEG", x)
    return b.model(x, b.op("TRANSPOSE", x, [1, 0]))


@pytest.fixture
def plans(monkeypatch):
    made, plan_of = [], backend.plan_of
    monkeypatch.setattr(
        backend, "plan_of", lambda *a, **k: made.append(plan_of(*a, **k)) or made[-1]
    )
    return made


@pytest.mark.parametrize("kind", ["float", "uint8"])
def test_branches_share_a_launch(fetching, reference, plans, workloads, kind):
    model = branching(KINDS[kind])
    prepared, judge = fetching.prepare(model), reference.prepare(model)
    assert [launch.awaited for launch in plans[0].launches] == [[[], [0], [0], [2, 1]]]

    def check(seed):
        inputs = noise_for(prepared, seed)
        assert_agree(prepared.execute(inputs), judge.execute(inputs))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(20)))
    kernels = prepared.execute_timed(noise_for(prepared), kernels=True)[1].kernels
    assert [kernel.operations for kernel in kernels] == [(0,), (1, 2), (3,), (4, 5)]
    assert kernels[0].arithmetic == 2 * 27 * 9 * 7 * 8
    assert kernels[2].bytes_moved == (63 * (8 + 5) + 40) * (4 if kind == "float" else 1) + 20
    check(20)
    assert not workloads[0].loaded.stepwise


def test_a_stalled_run_is_redone_with_plain_launches(
    fetching, opencl_backend, change_hardware, monkeypatch, workloads, caplog
):
    """No device runs this many groups at once, and the first ones await the last."""
    groups = 64 * opencl_backend.opencl.hardware.compute_units
    change_hardware(resident_groups=groups, compute_units=groups, max_group_size=32)
    monkeypatch.setattr(frames, "_MOST_TRIES", 1024)
    prepared = fetching.prepare(negated_and_turned(groups, 128))
    assert workloads[0].loaded.stepwise
    assert "stalled" in caplog.text
    workloads[0].loaded.stepwise = False  # As if the stall had come only now, in a user's run.
    for seed in range(2):
        inputs = noise_for(prepared, seed)
        assert_agree(prepared.execute(inputs), [-inputs[0], -inputs[0].T])
        assert workloads[0].loaded.stepwise


def test_a_stalled_run_updates_its_variable_once(
    opencl_backend, change_hardware, monkeypatch, caplog
):
    groups = 64 * opencl_backend.opencl.hardware.compute_units
    change_hardware(resident_groups=groups, compute_units=groups, max_group_size=32)
    monkeypatch.setattr(frames, "_MOST_TRIES", 1024)
    n, old, x = NodeBuilder(0), floats(128, groups), floats(groups, 128)
    negated = n.apply("NEG", x)
    turned = n.add("TRANSPOSE", [negated], x, old.shape, Transpose((1, 0)))
    new = n.apply("ADD", old, turned)
    graph = Graph((x, old), tuple(n.nodes), (negated, turned, new), False, (Variable(old, new),))
    workload, value = opencl_backend.compile(graph), noise(x.shape)
    state = opencl_backend.device_tensor(old.dtype, old.shape)
    workload.loaded.stepwise = False
    caplog.clear()
    workload.run_on_device([value, state], [None, None, state])
    assert "stalled" in caplog.text
    assert workload.loaded.plan.variables[0].offset is None
    assert_agree([state.read()], [-value.T])


@pytest.mark.parametrize("name", STEPS)
def test_steps_read_variables_where_they_lie(persistent, opencl_backend, name):
    assert_streams_agree(opencl_backend, STEPS[name][0]())


def test_a_decoder_is_one_launch(persistent, opencl_backend, monkeypatch):
    monkeypatch.setattr(launches, "_FEWEST_STAGES", 16)
    plan = assert_decodes(opencl_backend, decoder(1), steps=[70]).loaded.plan
    assert len(plan.launches) == 1


def test_a_fault_in_a_step_fails_only_that_run(fetching):
    b = Builder()
    picked = b.op("GATHER", b.input([3]), 0, b.input([2], I32))
    prepared = fetching.prepare(b.model(picked, b.op("NEG", picked)))
    values = np.array([1, 2, 3], np.float32)
    with refused("operation 0 .* out of range"):
        prepared.execute([values, np.array([0, 3], np.int32)])
    assert prepared.execute([values, np.array([2, 0], np.int32)])[1].tolist() == [-3, -1]


def test_repeated_steps_share_a_stage_and_reused_memory_is_awaited(
    persistent, reference, plans, monkeypatch
):
    monkeypatch.setattr(launches, "_MOST_STEPS", 6)
    b = Builder()
    x = b.input([1, 3, 3, 4])
    for _ in range(5):
        x = conv(b, x, 4, 4)
        x = b.op("SUB", conv(b, x, 4, 4), x, NONE)
    model = b.model(x)
    prepared = persistent.prepare(model)
    assert [len(launch.awaited) for launch in plans[0].launches] == [6, 4]
    assert plans[0].launches[0].source.count("case ") == 2
    inputs = noise_for(prepared)
    assert_agree(prepared.execute(inputs), reference.prepare(model).execute(inputs))


def test_weights_in_several_blocks_need_no_other_source(persistent, reference, plans, monkeypatch):
    def chain(*widths):
        b = Builder()
        x = b.input([1, 2, 2, widths[0]])
        for depth, channels in pairwise(widths):
            x = conv(b, x, depth, channels)
        return b.model(x)

    whole = chain(32, 36, 40, 44, 48)
    assert_matches_reference(persistent, reference, whole)
    gc.collect()
    others = [persistent.prepare(chain(*widths)) for widths in ((36, 40, 8), (8, 44, 48))]
    assert_matches_reference(persistent, reference, whole)
    assert plans[0].launches == plans[len(others) + 1].launches
    monkeypatch.setattr(launches, "_MOST_BINDINGS", 3)
    assert_matches_reference(persistent, reference, whole)
    assert [launch.bindings for launch in plans[-1].launches] == [[0, 1, 2], [3]]


def test_layers_that_differ_only_in_their_scales_share_a_stage(persistent, reference, plans):
    b = Builder()
    x = b.input([1, 4, 4, 8], *KINDS["uint8"])
    for scale, zero in ((0.04, 90), (0.07, 140), (0.06, 3)):
        x = b.op("ADD", conv(b, depthwise(b, x, 8), 8, 8), x, NONE, to=(QU8, scale, zero))
    assert assert_matches_reference(persistent, reference, b.model(x)) == 3
    assert plans[0].launches[0].source.count("case ") == 1


@pytest.mark.parametrize("most_steps", [1, 2], ids=["two launches", "one"])
@pytest.mark.parametrize("shape", [(3, 5), (131, 127)], ids=["small", "in pieces"])
def test_kernels_fetch_and_store_every_kind_of_array(
    fetching, workloads, commands, monkeypatch, shape, most_steps
):
    monkeypatch.setattr(launches, "_MOST_STEPS", most_steps)
    prepared = fetching.prepare(negated_and_turned(*shape))
    assert len(workloads[0].loaded.plan.launches) == 3 - most_steps
    size, results = shape[0] * shape[1], []
    host = fetching.host_array(size + 4, np.float32)
    arrays = [noise(shape), np.asfortranarray(noise(shape)), noise((size + 1,))[1:].reshape(shape)]
    arrays += [host[start : start + size].reshape(shape) for start in (0, 4)]
    for seed, array in enumerate(arrays * 2):
        array[...] = noise(shape, seed=seed)
        given = array.view()
        given.flags.writeable = seed % 2
        results.append(prepared.execute([given]))
    for seed, outputs in enumerate(results):
        assert_agree(outputs, [-noise(shape, seed=seed), -noise(shape, seed=seed).T])
    assert not commands


def test_a_kernel_fetches_several_inputs(fetching, commands):
    prepared = fetching.prepare(negated_and_turned(67, 63, inputs=2))
    for seed in range(2):
        x, y = noise((67, 63), seed=seed), noise((67, 63), seed=seed + 2)
        assert_agree(prepared.execute([x, y]), [y - x, (y - x).T])
    assert not commands


def test_runs_may_alternate_between_kernels_and_commands(fetching, opencl_backend, workloads):
    fetching.prepare(negated_and_turned(131, 127))
    workload, tensor = workloads[0], opencl_backend.device_tensor(np.dtype(np.float32), (131, 127))
    for seed in (0, 3):
        x, y, z = (noise((131, 127), seed=seed + each) for each in range(3))
        assert_agree(workload.run([x]), [-x, -x.T])
        assert_agree(workload.run_on_device([y], [tensor, None])[1:], [-y.T])
        assert_agree(workload.run_on_device([tensor], [None, None]), [y, y.T])
        assert_agree(workload.profile([z])[0], [-z, -z.T])


def test_a_run_whose_input_comes_late_is_redone(fetching, workloads, commands, monkeypatch, caplog):
    monkeypatch.setattr(frames, "_MOST_HOST_TRIES", 2**10)
    prepared, x = fetching.prepare(negated_and_turned(131, 127)), noise((131, 127))
    fetcher = context_of(workloads[0]).inputs.fetcher
    with monkeypatch.context() as patch:  # As if the process were stopped after the launch.
        patch.setattr(fetcher, "_launch_and_copy", lambda _: fetcher._transfer.launch._start())
        assert_agree(prepared.execute([x]), [-x, -x.T])
    assert_agree(prepared.execute([-x]), [x, x.T])
    assert (len(commands), workloads[0].loaded.stepwise, caplog.text) == (1, False, "")
