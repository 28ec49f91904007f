"""Named services, and every way to prepare and run a model on one."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager

import pytest

from nndriver import DriverError, hal
from nndriver.hal import ErrorStatus
from tests.support.service import NNDRIVER

IA, GF = ErrorStatus.INVALID_ARGUMENT, ErrorStatus.GENERAL_FAILURE
MISSED = (ErrorStatus.MISSED_DEADLINE_TRANSIENT, ErrorStatus.MISSED_DEADLINE_PERSISTENT)
PATIENCE = 120
TOKEN = bytes(range(32))


@contextmanager
def private_names():
    # Not under tmp_path, which is too long for a socket's path.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NNDRIVER_SERVICE_DIR", folder)
        yield


@contextmanager
def serving(name, *options, **settings):
    """Gives the process, which may not be listening yet."""
    command = [*NNDRIVER, "serve", "-n", name, *map(str, options)]
    with subprocess.Popen(command, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def own_driver(*options):
    with private_names(), serving("own", *options), hal.getService("own", PATIENCE) as device:
        yield device


def now():
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def status_of(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except DriverError as error:
        return error.status
    return ErrorStatus.NONE


class CountingCallback(hal.PreparedModelCallback):
    calls = 0

    def notify(self, status, preparedModel):
        self.calls += 1
        super().notify(status, preparedModel)


def outcome(call, *arguments):
    """Of a call that takes a callback: what the caller hears, what that hears, and the model."""
    callback = CountingCallback()
    heard = status_of(call, *arguments, callback)
    status, prepared = callback.getStatus(), callback.getPreparedModel()
    assert callback.calls == 1
    assert (prepared is not None) == (status is ErrorStatus.NONE)
    return heard, status, prepared


def outcomes_of_preparing(device, model, **settings):
    """By both calls."""
    c = hal.PrepareModelConfig(**settings)
    positional = c.preference, c.priority, c.deadlineNs, c.modelCache, c.dataCache, c.cacheToken
    return [
        outcome(device.prepareModel, model, *positional),
        outcome(device.prepareModelWithConfig, model, c),
    ]


def prepare(device, model, **settings):
    callback = hal.PreparedModelCallback()
    device.prepareModelWithConfig(model, hal.PrepareModelConfig(**settings), callback)
    assert callback.getStatus() is ErrorStatus.NONE
    return callback.getPreparedModel()


@contextmanager
def cache_files(device):
    """Descriptors for the model cache and for the data cache."""
    counts = device.getNumberOfCacheFilesNeeded()
    files = [os.memfd_create("cache") for _ in range(counts.numModelCache + counts.numDataCache)]
    try:
        yield files[: counts.numModelCache], files[counts.numModelCache :]
    finally:
        for each in files:
            os.close(each)


def through_cache(device, model):
    with cache_files(device) as (models, data):
        prepare(device, model, modelCache=models, dataCache=data, cacheToken=TOKEN)
        *statuses, prepared = outcome(device.prepareModelFromCache, -1, models, data, TOKEN)
    assert statuses == [ErrorStatus.NONE] * 2
    return prepared


def awaited(fenced):
    """As a synchronous run would end. A fenced one reports no shapes."""
    error = fenced.syncFence.exception(PATIENCE)
    status, timing, _ = fenced.callback.getExecutionInfo()
    assert status is (error.status if error else ErrorStatus.NONE)
    if error:
        assert timing == hal.Timing(-1, -1)
        raise error
    return hal.ExecutionResult(True, [], timing)


def _identifiers(request):
    return [-1 if isinstance(pool, int) else number for number, pool in enumerate(request.pools)]


# Each takes the prepared model, the request, the config and the deadline.
_PATHS = {
    "synchronous": lambda p, r, c, d: p.executeSynchronously(
        r, c.measureTiming, d, c.loopTimeoutDurationNs
    ),
    "synchronous-config": lambda p, r, c, d: p.executeSynchronouslyWithConfig(r, c, d),
    "fenced": lambda p, r, c, d: awaited(
        p.executeFenced(r, [], c.measureTiming, d, c.loopTimeoutDurationNs, -1)
    ),
    "fenced-config": lambda p, r, c, d: awaited(p.executeFencedWithConfig(r, [], c, d, -1)),
    "burst": lambda p, r, c, d: p.configureExecutionBurst().executeSynchronously(
        r, _identifiers(r), c.measureTiming, d, c.loopTimeoutDurationNs
    ),
    "burst-config": lambda p, r, c, d: p.configureExecutionBurst().executeSynchronouslyWithConfig(
        r, _identifiers(r), c, d
    ),
    "reusable": lambda p, r, c, d: p.createReusableExecution(r, c).executeSynchronously(d),
    "reusable-fenced": lambda p, r, c, d: awaited(
        p.createReusableExecution(r, c).executeFenced([], d, -1)
    ),
}
PATHS = list(_PATHS)
FENCED = [path for path in PATHS if "fenced" in path]
UNFENCED = [path for path in PATHS if path not in FENCED]


def run(path, prepared, request, deadline=-1, **config):
    return _PATHS[path](prepared, request, hal.ExecutionConfig(**config), deadline)


def in_buffer(request, side, position, token):
    """Points an argument at a driver's buffer."""
    getattr(request, side)[position] = hal.RequestArgument(
        False, hal.DataLocation(len(request.pools))
    )
    request.pools.append(token)
    return request
