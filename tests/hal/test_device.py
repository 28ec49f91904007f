"""IDevice: what it says of itself, and how it prepares and refuses models."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from nndriver import hal
from nndriver.hal import ErrorStatus
from tests.hal import cases, mutations
from tests.hal.cases import floats, request_of
from tests.hal.driving import (
    GF,
    IA,
    MISSED,
    PATIENCE,
    TOKEN,
    cache_files,
    now,
    outcome,
    outcomes_of_preparing,
    prepare,
    private_names,
    serving,
    status_of,
    through_cache,
)
from tests.support.models import QI8, QU8, Builder, refused

NONE = ErrorStatus.NONE


def assert_negates(prepared):
    request = request_of([np.float32([1, 2, 3, 4])], [16])
    assert prepared.executeSynchronously(request).outputSufficientSize
    assert floats(request) == [-1, -2, -3, -4]


def test_capabilities(driver):
    capabilities = driver.getCapabilities()
    kinds = [each.type for each in capabilities.operandPerformance]
    assert kinds == sorted(set(hal.OperandType) - {hal.OperandType.SUBGRAPH})
    for info in (
        capabilities.relaxedFloat32toFloat16PerformanceScalar,
        capabilities.relaxedFloat32toFloat16PerformanceTensor,
        capabilities.ifPerformance,
        capabilities.whilePerformance,
        *(each.info for each in capabilities.operandPerformance),
    ):
        assert info.execTime > 0 and info.powerUsage > 0


def test_what_it_says_of_itself(driver):
    assert driver.getVersionString()
    assert driver.getType() is hal.DeviceType.CPU
    assert all("." in each.name for each in driver.getSupportedExtensions())
    counts = driver.getNumberOfCacheFilesNeeded()
    assert 0 < counts.numModelCache <= driver.MAX_NUMBER_OF_CACHE_FILES
    assert 0 <= counts.numDataCache <= driver.MAX_NUMBER_OF_CACHE_FILES


def test_one_flag_for_each_operation_of_the_main_graph(driver):
    assert driver.getSupportedOperations(cases.sum_and_product()) == [True, True]
    assert driver.getSupportedOperations(cases.counting()) == [True]


def test_both_8_bit_forms_are_taken(driver):
    for kind in ((QU8, 0.5, 128), (QI8, 0.5, 0)):
        assert driver.getSupportedOperations(cases.unary("RELU", [4], *kind)) == [True]


@pytest.mark.parametrize("preference", hal.ExecutionPreference)
@pytest.mark.parametrize("priority", hal.Priority)
def test_preparing(driver, preference, priority):
    settings = {"preference": preference, "priority": priority}
    for heard, notified, prepared in outcomes_of_preparing(driver, cases.unary(), **settings):
        assert (heard, notified) == (NONE, NONE)
        assert_negates(prepared)


@pytest.mark.parametrize(
    "settings",
    [{"preference": -1}, {"preference": 3}, {"priority": -1}, {"priority": 3}, {"deadlineNs": -2}],
    ids=str,
)
def test_bad_arguments_reach_caller_and_callback(driver, settings):
    assert outcomes_of_preparing(driver, cases.unary(), **settings) == [(IA, IA, None)] * 2


def test_preparing_by_a_deadline(driver):
    for _, _, prepared in outcomes_of_preparing(driver, cases.unary(), deadlineNs=2**63 - 1):
        assert_negates(prepared)
    for ahead in (0, 5_000_000):
        for heard, status, _ in outcomes_of_preparing(
            driver, cases.unary(), deadlineNs=now() + ahead
        ):
            assert status in (NONE, *MISSED) and heard in (NONE, status)


def test_preparing_from_many_threads(driver):
    model = cases.unary()
    with ThreadPoolExecutor(8) as threads:
        for prepared in threads.map(lambda _: prepare(driver, model), range(16)):
            assert_negates(prepared)


def test_compilation_hints(driver):
    hints = [hal.TokenValuePair(token, b"?") for token in (0x10000, 0x10001)]
    assert_negates(prepare(driver, cases.unary(), compilationHints=hints))
    config = hal.PrepareModelConfig(compilationHints=hints * 2)
    assert outcome(driver.prepareModelWithConfig, cases.unary(), config) == (IA, IA, None)


def quantized_chain():
    b = Builder()
    total = b.op("ADD", b.input([2], QU8, 0.5, 3), b.constant([1, 2], QU8, 0.5, 3), 0)
    return cases.hal_model(cases.finished(b, (b.op("RELU", total), [2])))


@pytest.mark.parametrize("mutation", mutations.MUTATIONS, ids=lambda each: each.__name__)
def test_invalid_models_are_refused(driver, mutation):
    models = quantized_chain(), cases.gather(), cases.counting()
    faults, counts = zip(*(mutations.accepted(driver, m, [mutation]) for m in models), strict=True)
    assert faults == ([], [], [])
    assert sum(counts) > 0


def test_values_that_the_wire_cannot_carry(driver):
    model = cases.unary()
    for mutant in (
        mutations.with_operand(model, 0, dimensions=[-4]),
        mutations.with_operand(model, 0, lifetime=7),
        mutations.with_operation(model, 0, inputs=[-1]),
    ):
        assert status_of(driver.getSupportedOperations, mutant) is IA


@pytest.fixture
def cache(driver):
    with cache_files(driver) as files:
        yield files


def save(driver, cache, token=TOKEN):
    models, data = cache
    assert_negates(
        prepare(driver, cases.unary(), modelCache=models, dataCache=data, cacheToken=token)
    )


def load(driver, cache, token=TOKEN, deadline=-1):
    heard, status, prepared = outcome(driver.prepareModelFromCache, deadline, *cache, token)
    assert heard in (NONE, status)
    return prepared or status


def reopened(cache, mode):
    return [[os.open(f"/proc/self/fd/{each}", mode) for each in files] for files in cache]


def test_from_cache(any_driver):
    assert_negates(through_cache(any_driver, cases.unary()))


def test_without_files_the_token_is_disregarded(driver):
    assert_negates(prepare(driver, cases.unary(), cacheToken=b""))


def test_cache_files_may_be_full_and_at_any_offset(driver, cache):
    for each in cache[0] + cache[1]:
        os.write(each, b"x" * 100_000)
    save(driver, cache)
    for each in cache[0] + cache[1]:
        assert os.fstat(each).st_size < 100_000
        os.lseek(each, 7, os.SEEK_SET)
    assert_negates(load(driver, cache))


def test_trouble_with_saving_fails_nothing(driver, cache):
    models, data = cache
    for files in ((models * 2, data), (models, data + models), reopened(cache, os.O_RDONLY)):
        save(driver, files)
        assert load(driver, cache) in (IA, GF)


def test_loading_is_refused(driver, cache):
    save(driver, cache)
    models, data = cache
    for files in ((models * 2, data), (models[1:], data), (models, data + models)):
        assert load(driver, files) in (IA, GF)
    assert load(driver, reopened(cache, os.O_WRONLY)) in (IA, GF)
    assert load(driver, cache, token=bytes(32)) in (IA, GF)
    assert load(driver, cache, token=TOKEN[:31]) is IA
    assert load(driver, cache, deadline=-2) is IA
    assert_negates(load(driver, cache, deadline=2**63 - 1))


def test_any_change_to_the_model_cache_is_noticed(driver, cache):
    save(driver, cache)
    for file in cache[0]:
        saved = os.pread(file, 2**20, 0)
        flipped = (
            saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :] for at in range(len(saved))
        )
        for content in (*flipped, saved[:-1], saved + b"\0", b"", saved):
            os.ftruncate(file, 0)
            os.pwrite(file, content, 0)
            if content != saved:
                assert load(driver, cache) is GF
    assert_negates(load(driver, cache))


def test_a_service_that_is_stopping_is_not_listed_but_ends_its_runs():
    with private_names(), serving("npu", "-c", "CpuRef") as process:
        with hal.getService("npu", PATIENCE) as device:
            device.linkToDeath((died := threading.Event()).set)
            prepared, endless = (
                prepare(device, cases.counting()),
                request_of([np.float32([np.inf])], [4]),
            )
            fence = prepared.executeFenced(endless, loopTimeoutDurationNs=1_500_000_000).syncFence
            time.sleep(0.3)  # Nothing shows when it has begun.
            process.terminate()
            assert died.wait(PATIENCE)
            assert hal.listServices() == []
            assert fence.exception(PATIENCE).status in MISSED
        assert process.wait(PATIENCE) == 0


def test_a_service_by_name_its_death_and_its_successor(driver):
    with private_names():
        with refused("no service is named npu", "DEVICE_UNAVAILABLE"):
            hal.getService("npu", timeout=0)
        with refused("not a service name"):
            hal.getService("../npu")
        with serving("npu", "-c", "CpuRef") as process, hal.getService("npu", PATIENCE) as device:
            assert hal.listServices() == ["npu"]
            prepared, died, unlinked = (
                prepare(device, cases.unary()),
                *(threading.Event() for _ in "12"),
            )
            device.linkToDeath(unlinked.set)
            device.linkToDeath(died.set)
            device.unlinkToDeath(unlinked.set)
            request = request_of([np.float32([1, 2, 3, 4])], [16])
            burst = prepared.configureExecutionBurst()
            waiting = prepared.executeFenced(request, [Future()])

            role = [hal.BufferRole(0, 0)]
            assert status_of(driver.allocate, hal.BufferDesc(), [prepared], role, []) is IA

            process.kill()
            process.wait()
            assert died.wait(PATIENCE) and not unlinked.is_set() and not device.isAlive()
            assert hal.listServices() == []
            assert {
                status_of(device.getType),
                status_of(device.linkToDeath, died.set),
                status_of(prepared.executeSynchronously, request),
                status_of(burst.executeSynchronously, request, [0, 1]),
                waiting.syncFence.exception(PATIENCE).status,
            } == {ErrorStatus.DEVICE_UNAVAILABLE}

            with serving("npu", "-c", "CpuRef"), hal.getService("npu", PATIENCE) as successor:
                assert_negates(prepare(successor, cases.unary()))
                stale = status_of(prepared.executeSynchronously, request), status_of(device.getType)
                assert set(stale) == {ErrorStatus.DEVICE_UNAVAILABLE}
