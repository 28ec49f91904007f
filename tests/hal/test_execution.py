"""Requests, output shapes, timing, deadlines, fences and bursts, on every path."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from nndriver import hal
from nndriver.hal import DataLocation, ErrorStatus, OutputShape, RequestArgument, Timing
from tests.hal import cases, mutations
from tests.hal.cases import floats, request_of
from tests.hal.driving import (
    FENCED,
    GF,
    IA,
    MISSED,
    PATHS,
    PATIENCE,
    UNFENCED,
    awaited,
    now,
    own_driver,
    prepare,
    run,
    status_of,
)

NONE = ErrorStatus.NONE
X, Y = np.float32([1, 2, 3, 4]), np.float32([10, 20, 30, 40])
MILLISECOND = 1_000_000

every_path = pytest.mark.parametrize("path", PATHS)


def count_to(limit):
    return request_of([np.float32([limit])], [4])


@every_path
def test_a_run(any_driver, path):
    request = request_of([X, Y], [16, 16])
    before = request.pools[0].array.copy()
    result = run(path, prepare(any_driver, cases.sum_and_product()), request)
    assert (floats(request, 0), floats(request, 1)) == ([11, 22, 33, 44], [10, 40, 90, 160])
    assert np.array_equal(request.pools[0].array, before)
    assert result.outputSufficientSize and result.timing == Timing(-1, -1)
    assert result.outputShapes in ([], [OutputShape([4], True)] * 2)


@every_path
def test_one_pool_with_padding_and_an_omitted_output(any_driver, path):
    pool = cases.memory_of(b"\7" + X.tobytes() + b"\7" * 31)
    x = RequestArgument(False, DataLocation(0, 1, 16, 3))
    product = RequestArgument(False, DataLocation(0, 24, 16, 4))
    request = hal.Request([x, x], [RequestArgument(hasNoValue=True), product], [pool])
    run(path, prepare(any_driver, cases.sum_and_product()), request)
    assert floats(request, 1) == [1, 4, 9, 16]
    assert bytes(pool.array[:24]) + bytes(pool.array[44:]) == b"\7" + X.tobytes() + b"\7" * 11


@every_path
def test_timing(driver, path):
    timing = run(
        path, prepare(driver, cases.unary()), request_of([X], [16]), measureTiming=True
    ).timing
    assert 0 <= timing.timeOnDeviceNs <= timing.timeInDriverNs


@every_path
def test_invalid_requests_are_refused(any_driver, path):
    prepared, valid = prepare(any_driver, cases.sum_and_product()), request_of([X, Y], [16, 16])
    first, second = valid.outputs
    long = replace(first, location=replace(first.location, length=20))
    more = {
        "too long": replace(valid, outputs=[long, RequestArgument(hasNoValue=True)]),
        "another extent": replace(valid, outputs=[replace(first, dimensions=[5]), second]),
        "over an output": replace(
            valid, outputs=[first, RequestArgument(False, DataLocation(1, 12, 16))]
        ),
        "over an input": replace(
            valid, outputs=[first, RequestArgument(False, DataLocation(0, 4, 16))]
        ),
        "over an input, in a pool listed twice": replace(valid, pools=[valid.pools[0]] * 2),
        "a needed input omitted": request_of([X, None], [16, 16]),
    }
    requests = dict(mutations.invalid_requests(valid)) | more
    statuses = {fault: status_of(run, path, prepared, each) for fault, each in requests.items()}
    assert statuses == dict.fromkeys(requests, IA)
    assert run(path, prepared, valid).outputSufficientSize


@every_path
def test_an_output_may_not_cover_a_pooled_constant(driver, path):
    model = cases.gather()
    model.pools[0] = cases.memory_of(bytes(model.pools[0].array) + bytes(8))
    prepared, request = prepare(driver, model), request_of([np.int32([2, 0])], [8])
    request.pools[1] = model.pools[0]
    request.outputs[0].location.offset = 8
    assert status_of(run, path, prepared, request) is IA
    request.outputs[0].location.offset = 12
    run(path, prepared, request)
    assert floats(request) == [30, 10]


@every_path
def test_an_input_needs_its_whole_shape(driver, path):
    prepared = prepare(driver, cases.unary("NEG", [0, 2]))
    for dimensions in ([], [0, 2], [4], [1, 4]):
        request = request_of([X], [16])
        request.inputs[0].dimensions, request.outputs[0].dimensions = dimensions, [2, 2]
        assert status_of(run, path, prepared, request) is IA
    request.inputs[0].dimensions = [2, 0]
    run(path, prepared, request)
    assert floats(request) == [-1, -2, -3, -4]


@every_path
def test_an_illegal_value_fails_only_its_run(driver, path):
    prepared = prepare(driver, cases.gather())
    assert status_of(run, path, prepared, request_of([np.int32([0, 3])], [8])) is not NONE
    run(path, prepared, request := request_of([np.int32([1, 1])], [8]))
    assert floats(request) == [20, 20]


@pytest.mark.parametrize("path", UNFENCED)
@pytest.mark.parametrize("dimensions", [[0, 0], []], ids=["extents", "rank"])
def test_unknown_output_shapes(any_driver, path, dimensions):
    prepared = prepare(any_driver, cases.sum_and_product(dimensions))
    inputs = [X.reshape(2, 2)] * 2
    result = run(path, prepared, request := request_of(inputs, [64, 16]))
    assert result.outputShapes == [OutputShape([2, 2], True)] * 2
    assert floats(request)[:4] == [2, 4, 6, 8]

    short = run(path, prepared, request_of(inputs, [16, 15]), measureTiming=True)
    shapes = [OutputShape([2, 2], True), OutputShape([2, 2], False)]
    assert short == hal.ExecutionResult(False, shapes, Timing(-1, -1))


@pytest.mark.parametrize("path", FENCED)
def test_a_fenced_run_needs_known_outputs(driver, path):
    prepared = prepare(driver, cases.unary("NEG", [0]))
    assert status_of(run, path, prepared, request_of([X], [16])) is IA


def test_overlapping_runs_with_different_shapes(any_driver):
    prepared = prepare(any_driver, cases.unary("NEG", [0]))

    def negated(length):
        request = request_of([np.arange(length, dtype=np.float32)], [4 * length])
        request.outputs[0].dimensions = [length]
        run(PATHS[length % len(PATHS)], prepared, request)
        return floats(request)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(negated, range(1, 49)))
    assert results == [[-each for each in range(length)] for length in range(1, 49)]


@every_path
def test_deadlines(driver, path):
    prepared = prepare(driver, cases.unary())
    for deadline, allowed in (
        (2**63 - 1, [NONE]),
        (now() + 5 * MILLISECOND, [NONE, *MISSED]),
        (now(), [NONE, *MISSED]),
        (0, MISSED),
        (-2, [IA]),
    ):
        status = status_of(run, path, prepared, request := request_of([X], [16]), deadline)
        assert status in allowed
        assert status is not NONE or floats(request) == [-1, -2, -3, -4]


@every_path
def test_loop_limits(any_driver, path):
    prepared = prepare(any_driver, cases.counting())
    longest = prepared.MAXIMUM_LOOP_TIMEOUT_DURATION_NS

    def status(request, limit, deadline=-1):
        return status_of(run, path, prepared, request, deadline, loopTimeoutDurationNs=limit)

    for limit in (-1, longest):
        assert status(request := count_to(5), limit) is NONE
        assert floats(request) == [5]
    assert [status(count_to(5), limit) for limit in (-2, longest + 1)] == [IA, IA]
    start = time.monotonic()
    assert status(count_to(np.inf), MILLISECOND) in MISSED
    assert status(count_to(np.inf), longest, now() + 20 * MILLISECOND) in MISSED
    assert time.monotonic() - start < longest / 1e9


def test_the_default_loop_limit(driver):
    prepared, start = prepare(driver, cases.counting()), now()
    assert status_of(prepared.executeSynchronously, count_to(np.inf)) in MISSED
    assert now() - start >= prepared.DEFAULT_LOOP_TIMEOUT_DURATION_NS
    assert now() - start < prepared.MAXIMUM_LOOP_TIMEOUT_DURATION_NS


@pytest.mark.parametrize(
    "path", ["synchronous-config", "fenced-config", "burst-config", "reusable"]
)
def test_execution_hints(driver, path):
    prepared, request = prepare(driver, cases.unary()), request_of([X], [16])
    hints = [hal.TokenValuePair(0x10000, b"?")]
    assert status_of(run, path, prepared, request, executionHints=hints) is NONE
    assert status_of(run, path, prepared, request, executionHints=hints * 2) is IA


def test_a_higher_priority_goes_first():
    with own_driver("-c", "CpuRef", "--armnn-threads", 1) as device:
        models = [prepare(device, cases.counting(), priority=each) for each in hal.Priority]
        ended = []

        def start(name, prepared, milliseconds):
            limit = milliseconds * MILLISECOND
            fence = prepared.executeFenced(count_to(np.inf), loopTimeoutDurationNs=limit).syncFence
            fence.add_done_callback(lambda _: ended.append(name))
            return fence

        start("first", models[hal.Priority.HIGH], 1500)
        time.sleep(0.3)  # Nothing shows when it has taken the one place.
        for fence in [start(each.name, models[each], 200) for each in hal.Priority]:
            fence.exception(PATIENCE)
        assert ended[:3] == ["first", "HIGH", "MEDIUM"]


@pytest.fixture(params=["plain", "reusable"])
def launch(request, any_driver):
    """Starts a fenced run, and measures it."""

    def start(model, tensors, fences, duration=-1, loop_limit=-1):
        prepared, config = prepare(any_driver, model), hal.ExecutionConfig(True, loop_limit)
        if request.param == "plain":
            return prepared.executeFencedWithConfig(tensors, fences, config, -1, duration)
        return prepared.createReusableExecution(tensors, config).executeFenced(fences, -1, duration)

    return start


def test_a_fenced_run_starts_after_all_its_fences(launch):
    fences, request = [Future(), Future()], request_of([Y], [16])
    fenced = launch(cases.unary(), request, fences)
    fences[0].set_result(None)
    time.sleep(0.1)
    assert not fenced.syncFence.done()
    assert fenced.callback.getExecutionInfo()[0] is GF
    cases.bytes_at(request, request.inputs[0]).view(np.float32)[:] = X
    fences[1].set_result(None)
    awaited(fenced)
    assert floats(request) == [-1, -2, -3, -4]
    _, launched, after_fences = fenced.callback.getExecutionInfo()
    assert 0 <= after_fences.timeOnDeviceNs <= after_fences.timeInDriverNs < launched.timeInDriverNs


def test_fenced_runs_in_a_chain(launch):
    first, gate = request_of([X], [16]), Future()
    second = request_of([X], [16])
    second.pools[0] = first.pools[1]
    negated = launch(cases.unary(), first, [gate])
    absolute = launch(cases.unary("ABS"), second, [negated.syncFence])
    cases.bytes_at(first, first.inputs[0]).view(np.float32)[:] = Y
    gate.set_result(None)
    awaited(absolute)
    assert floats(second) == Y.tolist()


def test_failed_fences(launch):
    fence, request = Future(), request_of([X], [16])
    fenced = launch(cases.unary(), request, [Future(), fence])
    fence.set_exception(OSError("the camera failed"))
    assert status_of(awaited, fenced) is not NONE
    assert bytes(request.pools[1].array) == b"\xa5" * 16
    assert status_of(launch, cases.unary(), request, [fence]) is IA


def test_a_duration_counts_from_the_fences(launch):
    longest = hal.IPreparedModel.MAXIMUM_LOOP_TIMEOUT_DURATION_NS
    start, endless = now(), launch(cases.counting(), count_to(np.inf), [], MILLISECOND, longest)
    assert status_of(awaited, endless) in MISSED
    assert now() - start < longest
    assert status_of(launch, cases.unary(), request_of([X], [16]), [], -2) is IA


def test_waiting_for_fences_spends_the_deadline_but_not_the_duration(driver):
    prepared, fence = prepare(driver, cases.unary()), Future()
    patient = prepared.executeFenced(request_of([X], [16]), [fence], durationNs=1000 * MILLISECOND)
    late = prepared.executeFenced(request_of([X], [16]), [fence], False, now() + 1100 * MILLISECOND)
    assert status_of(awaited, late) in MISSED
    fence.set_result(None)
    assert status_of(awaited, patient) is NONE


def test_a_reusable_execution_reads_its_memory_each_time(any_driver):
    request = request_of([X], [16])
    execution = prepare(any_driver, cases.unary()).createReusableExecution(
        request, hal.ExecutionConfig()
    )
    for number in range(4):
        cases.bytes_at(request, request.inputs[0]).view(np.float32)[:] = number
        awaited(execution.executeFenced()) if number % 2 else execution.executeSynchronously()
        assert floats(request) == [-number] * 4


def test_calls_on_one_burst_take_turns(any_driver):
    burst = prepare(any_driver, cases.unary()).configureExecutionBurst()

    def negated(number):
        burst.executeSynchronously(request := request_of([X * number], [16]), [-1, -1])
        return floats(request)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(negated, range(32))) == [(X * -n).tolist() for n in range(32)]


def test_burst_identifiers(any_driver):
    burst = prepare(any_driver, cases.unary()).configureExecutionBurst()
    first, second = request_of([X], [16]), request_of([Y], [16])
    for identifiers in ([], [0], [0, 1, 2], [0, -2]):
        assert status_of(burst.executeSynchronously, first, identifiers) is IA
    assert status_of(burst.releaseMemoryResource, -2) is IA

    for identifiers in ([0, 1], [0, 1], [-1, -1]):
        first.pools[1].array[:] = 0
        burst.executeSynchronously(first, identifiers)
        assert floats(first) == [-1, -2, -3, -4]
    assert status_of(burst.executeSynchronously, second, [0, 1]) is IA
    for identifier in (-1, 0, 1, 99):
        burst.releaseMemoryResource(identifier)
    burst.executeSynchronously(second, [0, 1])
    assert floats(second) == [-10, -20, -30, -40]
