"""Executions, bursts, memories and events."""

import os
import select
from ctypes import byref, c_int, c_uint32, c_uint64
from mmap import PROT_READ, PROT_WRITE

import numpy as np
import pytest

from nndriver.server.frontends.shared_memory.slot import ServedSlot
from nndriver.transport.slot import Kind, SlotEnd
from tests.hal.cases import finished
from tests.native.nnapi.documents import X, counting, negation, room
from tests.support import nnapi
from tests.support.models import F32, I32, QU8, Builder
from tests.support.nnapi import CODES, call, counted, get, operand_type, refused

NEGATED = (-X).tolist()


def dynamic_execution(app, compilation, x, y):
    execution = app.execution(compilation, [], [y])
    call("Execution_setInput", execution, 0, operand_type(F32, x.shape), x, x.nbytes)
    return execution


def floats(read):
    return np.frombuffer(read(), np.float32).tolist()


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_steady_computation_is_one_repeated_post(app, monkeypatch, is_reused):
    compilation, x, y = app.compilation(negation([0])), X.copy(), room()
    reused = dynamic_execution(app, compilation, x, y)
    call("Execution_setReusable", reused, True)
    posts, answers, take, answer = [], [], SlotEnd.take, ServedSlot._answer

    def compute():
        x[:] += 1
        with nnapi.App() as brief:
            fresh = None if is_reused else dynamic_execution(brief, compilation, x, y)
            call("Execution_compute", fresh or reused)
        assert y.tolist() == (-x).tolist()

    def taking(end, most):
        posts.append(take(end, most))
        return posts[-1]

    def answering(slot, response, *more):
        answers.append(response is slot._response)
        answer(slot, response, *more)

    compute(), compute()
    monkeypatch.setattr(SlotEnd, "take", taking)
    monkeypatch.setattr(ServedSlot, "_answer", answering)
    compute(), compute(), compute()
    assert (posts, answers) == ([(b"", Kind.EXECUTE)] * 3, [True] * 3)


def test_more_shapes_than_are_remembered(app):
    compilation = app.compilation(negation([0]))
    for size in (*range(1, 70), 1, 69, 100_000, 2):
        x = np.arange(size, dtype=np.float32)
        call(
            "Execution_compute",
            execution := dynamic_execution(app, compilation, x, y := room(size)),
        )
        assert (nnapi.output_shape(execution), y.tolist()) == ((size,), (-x).tolist())


@pytest.mark.parametrize("is_remembered", [False, True])
def test_wrong_calls_leave_an_execution_as_it_was(app, is_remembered):
    compilation, y = app.compilation(negation([2, 0]), for_device=False), room()
    if is_remembered:
        call("Execution_compute", dynamic_execution(app, compilation, X.reshape(2, 2), y))
    execution, right = app.execution(compilation), operand_type(F32, [2, 2])
    memory, read_only, write_only = (
        app.memory(X, protection)[0]
        for protection in (PROT_READ | PROT_WRITE, PROT_READ, PROT_WRITE)
    )
    for name, *arguments in (
        ("setInput", 1, right, X, 16),
        ("setInput", -1, right, X, 16),
        ("setInput", 0, None, X, 16),
        ("setInput", 0, right, X, 12),
        ("setInput", 0, right, X, 20),
        ("setInput", 0, right, X, 0),
        ("setInput", 0, operand_type(F32), X, 16),
        ("setInput", 0, operand_type(F32, [4]), X, 16),
        ("setInput", 0, operand_type(F32, [4, 1]), X, 16),
        ("setInput", 0, operand_type(F32, [2, 0]), X, 16),
        ("setInput", 0, operand_type(I32, [2, 2]), X, 16),
        ("setInput", 0, byref(nnapi.OperandType(CODES[F32], 2, None)), X, 16),
        ("setOutput", 1, None, y, 16),
        ("setOutput", 0, right, y, 12),
        ("setOutput", 0, None, y, 2**32),
        ("setInputFromMemory", 0, right, memory, 4, 16),
        ("setInputFromMemory", 0, right, memory, 0, 0),
        ("setInputFromMemory", 0, right, write_only, 0, 16),
        ("setOutputFromMemory", 0, None, read_only, 0, 16),
        ("setOutputFromMemory", 0, None, memory, 2**64 - 1, 16),
        ("setMeasureTiming", True),
        ("setTimeout", 1),
        ("compute",),
    ):
        with refused("BAD_DATA"):
            call(f"Execution_{name}", execution, *arguments)
    call("Execution_setOutput", execution, 0, None, y, 16)
    call("Execution_setInput", execution, 0, right, X, 16)
    for name, *arguments in (
        ("setInput", 0, right, X, 16),
        ("setOutputFromMemory", 0, None, memory, 0, 16),
        ("enableInputAndOutputPadding", True),
        ("getOutputOperandRank", 0, byref(c_uint32())),
        ("getOutputOperandDimensions", 0, byref(c_uint32())),
    ):
        with refused("BAD_STATE"):
            call(f"Execution_{name}", execution, *arguments)
    y[:] = 0
    call("Execution_compute", execution)
    assert y.tolist() == NEGATED
    with refused("BAD_DATA"):
        nnapi.output_shape(execution, 1)


def test_a_started_execution_cannot_change_and_runs_again_only_if_reusable(app):
    compilation = app.compilation(negation())
    for is_reusable in (True, False, True, False):
        execution = app.execution(compilation, [X], [room()], setReusable=is_reusable)
        call("Execution_compute", execution)
        for name in ("setReusable", "setMeasureTiming", "setTimeout", "setLoopTimeout"):
            with refused("BAD_STATE"):
                call(f"Execution_{name}", execution, 1)
        for again in (
            lambda x: call("Execution_compute", x),
            lambda x: call("Execution_burstCompute", x, app.make("Burst_create", compilation)),
            lambda x: call("Event_wait", app.make("Execution_startCompute", x, kind="Event")),
            lambda x: call("Event_wait", app.started(x)),
        ):
            if is_reusable:
                again(execution)
            else:
                with refused("BAD_STATE"):
                    again(execution)
    with refused("BAD_DATA"):
        call(
            "Execution_burstCompute",
            execution,
            app.make("Burst_create", app.compilation(negation())),
        )


def test_padding_is_allowed_on_request_and_left_alone(app):
    compilation, x, y = app.compilation(negation()), np.tile(X, 2), room(6) + 7
    call(
        "Execution_compute", app.execution(compilation, [x], [y], enableInputAndOutputPadding=True)
    )
    assert y.tolist() == [*NEGATED, 7, 7]
    with refused("BAD_DATA"):
        app.execution(compilation, [X[:3]], enableInputAndOutputPadding=True)


def test_an_output_whose_shape_depends_on_the_values(app):
    b = Builder()
    compilation = app.compilation(
        finished(b, (b.op("FILL", b.input([1], I32), 5.0, to=[F32]), [0]))
    )
    size, y = np.int32([0]), room(3)
    execution = app.execution(compilation, [size], [y], setReusable=True)
    for size[0] in (2, 2, 4, 2, 1, 3):
        y[:] = 0
        if size[0] <= 3:
            call("Execution_compute", execution)
            assert nnapi.output_shape(execution) == (size[0],)
            assert y.tolist() == [5] * size[0] + [0] * (3 - size[0])
            continue
        rank, extent = c_uint32(), c_uint32()
        for name, *arguments in (
            ("compute",),
            ("getOutputOperandRank", 0, byref(rank)),
            ("getOutputOperandDimensions", 0, byref(extent)),
        ):
            with refused("OUTPUT_INSUFFICIENT_SIZE"):
                call(f"Execution_{name}", execution, *arguments)
        assert (rank.value, extent.value, y.tolist()) == (1, 4, [0, 0, 0])
    with refused("BAD_DATA"):
        app.started(execution)


def test_a_scalar_and_a_discarded_output(app):
    b = Builder()
    x = b.input([2, 2])
    document = finished(b, (b.op("NEG", x), [2, 2]), (b.op("RANK", x, to=["INT32"]), []))
    execution = app.execution(app.compilation(document), [X], [None, rank := np.int32([0])])
    call("Execution_compute", execution)
    assert (rank[0], nnapi.output_shape(execution, 1)) == (2, ())
    with refused("BAD_DATA"):
        get(c_uint32, "Execution_getOutputOperandDimensions", execution, 1)


def test_any_byte_but_0_is_true(app):
    b = Builder()
    first, second = (b.input([3], "TENSOR_BOOL8") for _ in range(2))
    cast = b.op("SELECT", first, b.constant([1, 1, 1]), b.constant([0, 0, 0]), to=[F32])
    document = finished(b, (b.op("EQUAL", first, second), [3]), (cast, [3]))
    inputs, outputs = np.uint8([[2, 255, 0], [1, 4, 0]]), [np.zeros(3, np.uint8), room(3)]
    call("Execution_compute", app.execution(app.compilation(document), inputs, outputs))
    assert [each.tolist() for each in outputs] == [[1, 1, 1], [1, 1, 0]]


def test_loops_timeouts_and_timing(app):
    compilation, y = app.compilation(counting()), room(1)
    longest = {"setTimeout": 2**64 - 1, "setLoopTimeout": 2**64 - 1}
    timed = app.execution(compilation, [X[2:3]], [y], setMeasureTiming=True, **longest)
    call("Event_wait", app.started(timed, duration=2**64 - 1))
    times = [get(c_uint64, "Execution_getDuration", timed, code) for code in range(4)]
    assert y[0] == 3 and 0 < times[0] <= times[1] and times[2:] == times[:2]
    with refused("BAD_DATA"):
        get(c_uint64, "Execution_getDuration", timed, 4)
    call("Execution_compute", untimed := app.execution(compilation, [X[2:3]], [y]))
    with refused("BAD_STATE"):
        get(c_uint64, "Execution_getDuration", untimed, 0)

    def endless(**settings):
        return app.execution(compilation, [np.float32([np.inf])], [y], **settings)

    for setter in longest:
        with refused("MISSED_DEADLINE_TRANSIENT"):
            call("Execution_compute", execution := endless(**longest | {setter: 10**6}))
        with refused("BAD_STATE"):
            nnapi.output_shape(execution)
    event = app.started(endless(**longest), duration=10**6)
    with refused("MISSED_DEADLINE_TRANSIENT"):
        call("Event_wait", event)
    with refused("BAD_DATA"):
        app.started(app.execution(app.compilation(negation(), False), [X], [room()]), duration=1)


def test_memories_of_files(app, tmp_path):
    (path := tmp_path / "tensors").write_bytes(bytes(5000) + X.tobytes() + bytes(16))
    execution = app.execution(app.compilation(negation()))
    with path.open("r+b") as file, path.open("rb") as read_only:
        memory = app.make("Memory_createFromFd", 32, PROT_READ | PROT_WRITE, file.fileno(), 5000)
        for code, *arguments in (
            ("BAD_DATA", 0, PROT_READ, file.fileno(), 0),
            ("BAD_DATA", 1, PROT_READ, -1, 0),
            ("BAD_DATA", 33, PROT_READ, file.fileno(), 5000),
            ("UNMAPPABLE", 1, PROT_WRITE, read_only.fileno(), 0),
        ):
            with refused(code):
                app.make("Memory_createFromFd", *arguments)
    call("Execution_setInputFromMemory", execution, 0, None, memory, 0, 16)
    call("Execution_setOutputFromMemory", execution, 0, None, memory, 16, 16)
    call("Execution_compute", execution)
    target, read = app.memory(bytes(32))
    call("Memory_copy", memory, target)
    assert read() == path.read_bytes()[5000:] == X.tobytes() + (-X).tobytes()
    for wrong, _ in (app.memory(bytes(31)), app.memory(bytes(32), PROT_READ)):
        with refused("BAD_DATA"):
            call("Memory_copy", memory, wrong)


def test_a_memory_of_the_device_passes_between_executions(app):
    first, second = app.compilation(negation()), app.compilation(negation([0]))
    between = app.device_memory(inputs=[(second, 0)], outputs=[(first, 0)])
    writer, reader = (
        app.execution(first, [X]),
        app.execution(second, [], [y := room()], setReusable=True),
    )
    for arguments in (
        ("Execution_setOutputFromMemory", writer, 0, None, between, 0, 16),
        ("Execution_setInputFromMemory", app.execution(first), 0, None, between, 0, 0),
        ("Execution_setInputFromMemory", reader, 0, operand_type(F32, [3]), between, 0, 0),
        ("Model_setOperandValueFromMemory", app.unfinished_model(negation()), 0, between, 0, 16),
        ("Memory_copy", between, app.memory(X)[0]),
    ):
        with refused("BAD_DATA"):
            call(*arguments)
    call("Execution_setOutputFromMemory", writer, 0, None, between, 0, 0)
    call("Execution_setInputFromMemory", reader, 0, operand_type(F32, [4]), between, 0, 0)
    with refused("OP_FAILED"):
        call("Execution_compute", reader)
    call("Execution_compute", writer)
    call("Execution_compute", reader)
    assert y.tolist() == X.tolist()

    other, (target, read) = app.device_memory(inputs=[(second, 0)]), app.memory(bytes(16))
    call("Memory_copy", between, other)
    call("Memory_copy", other, target)
    assert floats(read) == NEGATED
    call("Memory_copy", app.memory(2 * X)[0], between)
    call("Execution_compute", reader)
    assert y.tolist() == (-2 * X).tolist()
    integers = app.device_memory(inputs=[(app.compilation(negation([4], I32)), 0)])
    for pair in (
        (other, integers),
        (other, app.memory(bytes(12))[0]),
        (app.memory(b"x")[0], between),
    ):
        with refused("BAD_DATA"):
            call("Memory_copy", *pair)
    with refused("OP_FAILED"):  # A copy that fails leaves its target empty.
        call("Execution_compute", reader)


def test_the_rules_of_a_descriptor(app):
    compilation, descriptor = app.compilation(negation([2, 0])), app.make("MemoryDesc_create")
    with refused("BAD_DATA"):
        call("MemoryDesc_finish", descriptor)
    call("MemoryDesc_addInputRole", descriptor, compilation, 0, 1.0)
    b = Builder()
    quantized = finished(b, (b.op("RELU", b.input([2, 2], QU8, 1.0)), [2, 2]))
    for name, *arguments in (
        ("addInputRole", compilation, 0, 1.0),
        ("addInputRole", compilation, 1, 1.0),
        ("addOutputRole", compilation, 0, 0.0),
        ("addOutputRole", compilation, 0, 1.5),
        ("addOutputRole", app.make("Compilation_create", app.model(negation())), 0, 1.0),
        ("addOutputRole", app.compilation(negation([3, 0])), 0, 1.0),
        ("addOutputRole", app.compilation(quantized), 0, 1.0),
        ("setDimensions", *counted(c_uint32, [2])),
        ("setDimensions", *counted(c_uint32, [3, 2])),
    ):
        with refused("BAD_DATA"):
            call(f"MemoryDesc_{name}", descriptor, *arguments)
    with refused("BAD_STATE"):
        app.make("Memory_createFromDesc", descriptor)
    last_calls = (
        ("addOutputRole", compilation, 0, 0.5),
        ("setDimensions", *counted(c_uint32, [0, 2])),
        ("finish",),
    )
    for name, *arguments in last_calls:
        call(f"MemoryDesc_{name}", descriptor, *arguments)
    for name, *arguments in last_calls:
        with refused("BAD_STATE"):
            call(f"MemoryDesc_{name}", descriptor, *arguments)
    call("Memory_copy", app.memory(X)[0], app.make("Memory_createFromDesc", descriptor))


def event_of(app, descriptor):
    event = app.make("Event_createFromSyncFenceFd", descriptor, kind="Event")
    os.close(descriptor)
    return event


def test_a_chain_of_computations_waits_for_a_fence(app):
    compilation, x, y, z = app.compilation(negation()), room(), room(), room()
    first, second = app.execution(compilation, [x], [y]), app.execution(compilation, [y], [z])
    with os.fdopen(os.eventfd(0), "wb", 0) as signal:
        earlier = app.started(first, event_of(app, os.dup(signal.fileno())))
        try:
            fence = get(c_int, "Event_getSyncFenceFd", app.started(second, earlier))
            assert select.select([fence], [], [], 0.05)[0] == []
            for arguments in (("compute",), ("getOutputOperandRank", 0, byref(c_uint32()))):
                with refused("BAD_STATE"):
                    call(f"Execution_{arguments[0]}", first, *arguments[1:])
            x[:] = X
        finally:
            os.eventfd_write(signal.fileno(), 1)
    call("Event_wait", event_of(app, fence))
    assert (y.tolist(), z.tolist()) == (NEGATED, X.tolist())


def test_fences_that_fail_or_are_late(app):
    compilation, y = app.compilation(negation()), room()
    readable, writable = os.pipe()
    fence = event_of(app, readable)
    try:
        late = app.started(app.execution(compilation, [X], [y], setTimeout=10**6), fence)
        with refused("MISSED_DEADLINE_TRANSIENT"):
            call("Event_wait", late)
        first = app.started(app.execution(compilation, [X], [y]), fence)
        second = app.started(app.execution(compilation, [X], [y]), first)
    finally:
        os.close(writable)
    for event in (second, first, fence):
        with refused("OP_FAILED"):
            call("Event_wait", event)
    execution = app.execution(compilation, [X], [y])
    for code, dependency in (("BAD_DATA", fence), ("BAD_DATA", late), ("UNEXPECTED_NULL", None)):
        with refused(code):
            app.started(execution, dependency)
    assert not y.any()
    with refused("BAD_DATA"):
        get(
            c_int,
            "Event_getSyncFenceFd",
            app.make("Execution_startCompute", execution, kind="Event"),
        )
    with refused("BAD_DATA"):
        app.make("Event_createFromSyncFenceFd", -1)
