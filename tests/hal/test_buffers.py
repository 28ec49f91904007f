"""Memory domains: the buffers that a driver manages."""

import numpy as np
import pytest

from nndriver import hal
from nndriver.hal import BufferDesc, BufferRole, ErrorStatus
from tests.hal import cases
from tests.hal.cases import floats, memory_of, request_of
from tests.hal.driving import GF, IA, PATHS, UNFENCED, in_buffer, prepare, run, status_of
from tests.support.models import F16, QU8

X = np.float32([1, 2, 3, 4])
FIRST, SECOND = BufferRole(0, 0), BufferRole(0, 1)

every_path = pytest.mark.parametrize("path", PATHS)


def allocate(device, models, inputs=(), outputs=(), dimensions=()):
    return device.allocate(BufferDesc(list(dimensions)), models, list(inputs), list(outputs))


def filled(allocated, array=X):
    allocated.buffer.copyFrom(memory_of(array.tobytes()), array.shape)
    return allocated


def content(allocated, size=16):
    allocated.buffer.copyTo(memory := hal.Memory(size))
    return memory.array.view(np.float32).tolist()


def test_allocate_refuses_bad_roles(driver):
    model = prepare(driver, cases.sum_and_product())
    bad = {
        "no roles": ([model], [], []),
        "no models": ([], [FIRST], []),
        "a null model": ([None], [FIRST], []),
        "a model out of range": ([model], [BufferRole(1, 0)], []),
        "a negative model": ([model], [BufferRole(-1, 0)], []),
        "an input out of range": ([model], [BufferRole(0, 2)], []),
        "an output out of range": ([model], [], [BufferRole(0, 2)]),
        "a negative output": ([model], [], [BufferRole(0, -1)]),
        "a repeated input": ([model], [FIRST, FIRST], []),
        "a repeated output": ([model], [], [SECOND, SECOND]),
        "a model listed twice": ([model, model], [FIRST, BufferRole(1, 0)], []),
        **{f"probability {p}": ([model], [BufferRole(0, 0, p)], []) for p in (-1, 0, 1.1, np.nan)},
    }
    statuses = {fault: status_of(allocate, driver, *roles) for fault, roles in bad.items()}
    assert statuses == dict.fromkeys(bad, IA)
    tokens = [allocate(driver, [model], [FIRST, SECOND], [BufferRole(0, 0, 0.1)]) for _ in "12"]
    assert 0 < tokens[0].token != tokens[1].token > 0


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (([4],), ([4], F16)),
        (([4], QU8, 0.5, 0), ([4], QU8, 0.25, 0)),
        (([4], QU8, 0.5, 0), ([4], QU8, 0.5, 1)),
        (([4],), ([4, 1],)),
        (([4, 0],), ([5, 0],)),
    ],
    ids=["type", "scale", "zero-point", "rank", "extent"],
)
def test_allocate_refuses_roles_that_disagree(driver, one, other):
    models = [prepare(driver, cases.unary("RELU", *each)) for each in (one, other)]
    assert status_of(allocate, driver, models, [FIRST, BufferRole(1, 0)]) is IA
    assert status_of(allocate, driver, models, [FIRST], [BufferRole(1, 0)]) is IA


def test_allocate_refuses_a_descriptor_that_disagrees(driver):
    model = prepare(driver, cases.unary("NEG", [2, 0]))
    for dimensions in ([2], [3, 2], [2, 2, 1]):
        assert status_of(allocate, driver, [model], [FIRST], [], dimensions) is IA
    assert allocate(driver, [model], [FIRST], [], [0, 2]).token > 0

    with_scalar = cases.sum_and_product()
    with_scalar.main.operands[2].lifetime = hal.OperandLifeTime.SUBGRAPH_INPUT
    with_scalar.main.inputIndexes.append(2)
    model, scalar = prepare(driver, with_scalar), [BufferRole(0, 2)]
    assert status_of(allocate, driver, [model], scalar, [], [1]) is IA
    assert allocate(driver, [model], scalar).token > 0


def test_copies(any_driver):
    allocated = allocate(any_driver, [prepare(any_driver, cases.unary())], [FIRST])
    assert status_of(content, allocated) is GF
    allocated.buffer.copyFrom(memory_of(X.tobytes()))
    assert content(allocated) == X.tolist()
    assert [status_of(content, allocated, size) for size in (8, 32)] == [IA, IA]
    for size, dimensions in ((8, []), (32, []), (16, [2, 2]), (8, [2])):
        filled(allocated)
        assert status_of(allocated.buffer.copyFrom, hal.Memory(size), dimensions) is IA
        assert status_of(content, allocated) is GF


def test_copies_where_the_shape_is_open(driver):
    model = prepare(driver, cases.unary("NEG", [0, 2]))
    allocated = allocate(driver, [model], [FIRST])
    for dimensions in ([], [0, 2], [4], [1, 4], [3, 2]):
        assert status_of(allocated.buffer.copyFrom, hal.Memory(16), dimensions) is IA
    for rows in (2, 1):
        filled(allocated, X.reshape(2, 2)[:rows])
        request = in_buffer(request_of([None], [16]), "inputs", 0, allocated.token)
        assert model.executeSynchronously(request).outputShapes[0].dimensions == [rows, 2]
        assert floats(request)[: 2 * rows] == (-X[: 2 * rows]).tolist()


@every_path
def test_a_buffer_carries_a_tensor_between_models(any_driver, path):
    first, second = (prepare(any_driver, each) for each in (cases.unary(), cases.sum_and_product()))
    between = allocate(any_driver, [second, first], [FIRST, SECOND], [BufferRole(1, 0)])
    reading = request_of([None, None], [16, 16])
    for position in (0, 1):
        in_buffer(reading, "inputs", position, between.token)
    assert status_of(run, path, second, reading) is GF

    run(path, first, in_buffer(request_of([X], [16]), "outputs", 0, between.token))
    run(path, second, reading)
    assert (floats(reading, 0), floats(reading, 1)) == ([-2, -4, -6, -8], [1, 4, 9, 16])
    assert content(between) == [-1, -2, -3, -4]


@every_path
def test_a_failed_run_empties_its_output(driver, path):
    model = prepare(driver, cases.gather())
    output = filled(allocate(driver, [model], [], [FIRST]), X[:2])
    request = in_buffer(request_of([np.int32([0, 3])], [8]), "outputs", 0, output.token)
    assert status_of(run, path, model, request) is not ErrorStatus.NONE
    assert status_of(content, output, 8) is GF


@every_path
def test_runs_refuse_a_buffer_outside_its_roles(driver, far_driver, path):
    model, other = (prepare(driver, cases.sum_and_product()) for _ in "12")
    only_input = filled(allocate(driver, [model], [FIRST]))
    only_output = filled(allocate(driver, [model], [], [FIRST]))
    anything = filled(allocate(driver, [model], [FIRST, SECOND], [FIRST, SECOND]))
    others = filled(allocate(driver, [other], [FIRST], [FIRST]))
    a_strangers = filled(
        allocate(far_driver, [prepare(far_driver, cases.sum_and_product())], [FIRST])
    )

    def using(token, *places):
        request = request_of([X, X], [16, 16])
        for side, position in places:
            in_buffer(request, side, position, token)
        return request

    def at(**location):
        request = using(only_input.token, ("inputs", 0))
        request.inputs[0].location = hal.DataLocation(2, **location)
        return request

    bad = {
        "token 0": using(0, ("inputs", 0)),
        "an unknown token": using(2**31 - 1, ("outputs", 0)),
        "another model's": using(others.token, ("inputs", 0)),
        "another index": using(only_input.token, ("inputs", 1)),
        "an input as an output": using(only_input.token, ("outputs", 0)),
        "an output as an input": using(only_output.token, ("inputs", 0)),
        "two outputs": using(anything.token, ("outputs", 0), ("outputs", 1)),
        "input and output": using(anything.token, ("inputs", 0), ("outputs", 0)),
        "an offset": at(offset=4),
        "a length": at(length=16),
        "padding": at(padding=4),
    }
    # Tokens may be numbered for each client, but none may reach another's buffer.
    if a_strangers.token not in (only_input.token, anything.token):
        bad["another client's"] = using(a_strangers.token, ("inputs", 0))
    statuses = {fault: status_of(run, path, model, request) for fault, request in bad.items()}
    assert statuses == dict.fromkeys(bad, IA)
    assert run(path, model, at()).outputSufficientSize


@every_path
def test_request_dimensions_must_fit_the_buffer(driver, path):
    model = prepare(driver, cases.unary("NEG", [0]))
    allocated = filled(allocate(driver, [model], [FIRST], [FIRST], [4]))
    for side in ("inputs", "outputs"):
        request = request_of([X[:2]], [8])
        request.outputs[0].dimensions = [2]
        getattr(in_buffer(request, side, 0, allocated.token), side)[0].dimensions = [2]
        assert status_of(run, path, model, request) is IA


@pytest.mark.parametrize("path", UNFENCED)
def test_a_computed_shape_must_fit_the_buffer(driver, path):
    model = prepare(driver, cases.unary("NEG", [0]))
    fixed, free = (allocate(driver, [model], [], [FIRST], each) for each in ([4], []))
    for array in (X[:2], np.tile(X, 2)):
        writing = (
            in_buffer(request_of([array], [4]), "outputs", 0, b.token) for b in (fixed, free)
        )
        assert [status_of(run, path, model, each) for each in writing] == [GF, ErrorStatus.NONE]
        assert content(free, array.nbytes) == (-array).tolist()
