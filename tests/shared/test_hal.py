"""Android's cases through nndriver.hal: by each path, and mutated as Android's own tests do."""

import warnings
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

from nndriver import hal
from nndriver.formats.operation_list import parse_json_form
from nndriver.hal import ndk
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.tools.conformance.cases import covering_sample
from nndriver.tools.conformance.example import Example
from nndriver.tools.conformance.rule import departure
from tests.hal import mutations
from tests.hal.cases import bytes_at, data_of, hal_model, memory_of, ndk_model, request_of
from tests.hal.driving import (
    FENCED,
    IA,
    MISSED,
    PATHS,
    PATIENCE,
    UNFENCED,
    in_buffer,
    outcomes_of_preparing,
    prepare,
    private_names,
    run,
    serving,
    status_of,
    through_cache,
)
from tests.shared.test_conformance import CASES
from tests.support.service import running_service


def is_empty(case):
    return any(0 in shape for _, shape in case.outputs)


def one_for_each_operation(cases):
    chosen = {}
    for case in sorted(cases, key=lambda case: len(case.forms)):
        for operation in case.operations:
            chosen.setdefault(operation, case)
    return list(dict.fromkeys(chosen.values()))


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


SAMPLE = covering_sample(case for case in CASES if not case.expects_failure and not is_empty(case))
SHORT_SAMPLE = one_for_each_operation(SAMPLE)
ON_OPENCL = {"ADD", "CONV_2D", "GATHER", "RESHAPE", "SOFTMAX", "SPLIT"}


@pytest.fixture(scope="session")
def driver():
    with ExitStack() as stack:

        @cache
        def start(compute="CpuRef"):
            address, _ = stack.enter_context(running_service("--compute", compute))
            return stack.enter_context(hal.IDevice(address, PATIENCE))

        yield start


def request_for(case):
    main = case.document["main"]
    inputs = [data_of(main["operands"][index]) or None for index in main["inputs"]]
    return request_of(inputs, case.output_sizes)


def assert_right(case, request, result):
    example = Example(parse_json_form(case.document))
    expected = example.expected()
    assert result.outputSufficientSize
    assert [each.dimensions for each in result.outputShapes] in ([], [[*e.shape] for e in expected])
    outputs = [
        bytes_at(request, argument)[: wanted.nbytes].view(wanted.dtype).reshape(wanted.shape)
        for argument, wanted in zip(request.outputs, expected, strict=True)
    ]
    assert departure(case, example, outputs) is None


def assert_right_through_buffers(device, prepared, case):
    plain, request, buffers = request_for(case), request_for(case), {}
    for side in ("inputs", "outputs"):
        for position, argument in enumerate(getattr(plain, side)):
            if not argument.hasNoValue:
                role = [hal.BufferRole(0, position)]
                roles = (role, []) if side == "inputs" else ([], role)
                allocated = device.allocate(hal.BufferDesc(), [prepared], *roles)
                in_buffer(request, side, position, allocated.token)
                buffers[side, position] = allocated.buffer
                if side == "inputs":
                    allocated.buffer.copyFrom(memory_of(bytes(bytes_at(plain, argument))))
    result = prepared.executeSynchronously(request)
    for position, argument in enumerate(plain.outputs):
        buffers["outputs", position].copyTo(memory := hal.Memory(argument.location.length))
        bytes_at(plain, argument)[:] = memory.array
    assert_right(case, plain, result)


def test_the_samples_have_every_operation():
    for sample in (SAMPLE, SHORT_SAMPLE):
        assert {name for case in sample for name in case.operations} == HAL_OPERATION_CODES.keys()


@each_of(SAMPLE)
def test_by_each_path(driver, case):
    device, model = driver(), hal_model(case.document)
    assert all(device.getSupportedOperations(model))
    prepared = prepare(device, model)
    for path in ("synchronous", "fenced", "burst", "reusable"):
        assert_right(case, request := request_for(case), run(path, prepared, request))
    cached = through_cache(device, model)
    assert_right(case, request := request_for(case), cached.executeSynchronously(request))
    assert_right_through_buffers(device, prepared, case)


@each_of([case for case in SHORT_SAMPLE if case.operations <= ON_OPENCL])
def test_through_opencl_buffers(driver, case):
    device = driver("GpuAcc")
    assert_right_through_buffers(device, prepare(device, hal_model(case.document)), case)


@each_of(covering_sample(filter(is_empty, CASES))[::8])
def test_empty_outputs(driver, case):
    prepared = prepare(driver(), hal_model(case.document))
    for path in UNFENCED:
        assert_right(case, request := request_for(case), result := run(path, prepared, request))
        assert result.outputShapes
    assert {status_of(run, path, prepared, request_for(case)) for path in FENCED} == {IA}


@each_of(covering_sample(case for case in CASES if case.expects_failure))
def test_cases_that_must_fail(driver, case):
    (_, status, prepared), _ = outcomes_of_preparing(driver(), hal_model(case.document))
    statuses = {status}
    if prepared is not None:
        limit = {"loopTimeoutDurationNs": 1_000_000}
        statuses = {status_of(run, path, prepared, request_for(case), **limit) for path in PATHS}
    assert statuses <= {*MISSED} if "WHILE" in case.operations else statuses == {IA}


@each_of(SHORT_SAMPLE)
def test_invalid_models(driver, case):
    """Preparing validates as asking does, so one mutant in ten of each kind is also prepared."""
    faults, count = mutations.accepted(driver(), hal_model(case.document), prepare_every=10)
    assert faults == []
    assert count > 30


@each_of(SHORT_SAMPLE)
def test_invalid_requests(driver, case):
    """The paths take turns, from a different one for each case."""
    prepared, turn = prepare(driver(), hal_model(case.document)), SHORT_SAMPLE.index(case)
    requests = dict(mutations.invalid_requests(request_for(case)))
    statuses = {
        fault: status_of(run, PATHS[number % len(PATHS)], prepared, request)
        for number, (fault, request) in enumerate(requests.items(), start=turn)
    }
    assert statuses == dict.fromkeys(requests, IA)


@pytest.fixture(scope="module")
def two_drivers():
    """The first refuses every other operation, and wins all others by its name."""
    odd = ",".join(map(str, range(1, 200, 2)))
    with private_names(), serving("a", "-c", "CpuRef", "-u", odd), serving("b", "-c", "CpuRef"):
        for name in "ab":
            hal.getService(name, PATIENCE).close()
        yield


@each_of(
    covering_sample(
        case
        for case in CASES
        if len(case.document["main"]["operations"]) > 1 and not case.expects_failure
    )[::4]
)
def test_split_over_two_drivers(two_drivers, case):
    """The HAL cannot hand an empty tensor to a driver, so what reads one is left to the CPU."""
    compilation = ndk.Compilation(ndk_model(case.document))
    compilation.finish()
    assert {*compilation.placement} == {"a", "b"}
    execution, example = ndk.Execution(compilation), Example(parse_json_form(case.document))
    outputs = [np.empty_like(each) for each in example.expected()]
    for index, value in enumerate(example.inputs()):
        execution.setInput(index, value)
    for index, value in enumerate(outputs):
        execution.setOutput(index, value)
    with warnings.catch_warnings(action="ignore" if is_empty(case) else "error"):
        execution.compute()
    assert departure(case, example, outputs) is None
    shapes = [tuple(execution.getOutputOperandDimensions(n)) for n in range(len(outputs))]
    assert shapes == [shape for _, shape in case.outputs]
