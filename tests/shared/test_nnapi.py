"""Android's cases through libneuralnetworks.so."""

from ctypes import c_bool

import numpy as np
import pytest

from nndriver.formats.operation_list import parse_json_form
from nndriver.tools.conformance.cases import covering_sample
from nndriver.tools.conformance.example import Example
from nndriver.tools.conformance.rule import departure
from tests.shared.test_conformance import CASES
from tests.shared.test_hal import SAMPLE, SHORT_SAMPLE, each_of, is_empty
from tests.support import native, nnapi
from tests.support.nnapi import call

pytestmark = native.needs_compiler


@pytest.fixture(scope="module")
def server(reference):
    with nnapi.serving(reference) as server:
        yield server


@pytest.fixture
def app(server):
    with nnapi.App() as app:
        yield app


def rooms_for(case):
    return [np.full(size, 0xA5, np.uint8) for size in case.output_sizes]


def assert_right(case, example, execution, rooms):
    outputs = []
    for index, (room, wanted) in enumerate(zip(rooms, example.expected(), strict=True)):
        shape = nnapi.output_shape(execution, index)
        outputs.append(np.ndarray(shape, wanted.dtype, room))
    assert departure(case, example, outputs) is None


@each_of([*SAMPLE, *covering_sample(filter(is_empty, CASES))[::8]])
def test_it_computes(app, case):
    """The sample has every operation, with each set of types."""
    example, rooms = Example(parse_json_form(case.document)), rooms_for(case)
    execution = app.execution(app.compilation(case.document), example.inputs(), rooms)
    call("Execution_compute", execution)
    assert_right(case, example, execution, rooms)


@each_of(SHORT_SAMPLE[::4])
def test_support_and_memories_of_the_device(app, case):
    example, rooms = Example(parse_json_form(case.document)), rooms_for(case)
    supported = (c_bool * len(case.document["main"]["operations"]))()
    model = app.model(case.document)
    call("Model_getSupportedOperationsForDevices", model, nnapi.devices(), 1, supported)
    assert all(supported)

    call("Compilation_finish", compilation := app.make("Compilation_create", model))
    execution = app.execution(compilation)
    for index, value in enumerate(example.inputs()):
        if value is None:
            call("Execution_setInput", execution, index, None, None, 0)
        else:
            memory = app.device_memory(inputs=[(compilation, index)])
            call("Memory_copy", app.memory(value.tobytes())[0], memory)
            call("Execution_setInputFromMemory", execution, index, None, memory, 0, 0)
    written = [app.device_memory(outputs=[(compilation, index)]) for index in range(len(rooms))]
    for index, memory in enumerate(written):
        call("Execution_setOutputFromMemory", execution, index, None, memory, 0, 0)
    call("Event_wait", app.started(execution))
    for memory, room in zip(written, rooms, strict=True):
        target, read = app.memory(room)
        call("Memory_copy", memory, target)
        room.data[:] = read()
    assert_right(case, example, execution, rooms)


@each_of(covering_sample(case for case in CASES if case.expects_failure))
def test_cases_that_must_fail(app, case):
    inputs = Example(parse_json_form(case.document)).inputs()
    with nnapi.refused("MISSED_DEADLINE_TRANSIENT" if "WHILE" in case.operations else "BAD_DATA"):
        compilation = app.compilation(case.document)
        execution = app.execution(compilation, inputs, rooms_for(case), setLoopTimeout=10**6)
        call("Execution_compute", execution)
