"""The HAL's calls, in shared memory and without it."""

import time
from concurrent.futures import Future

import numpy as np
import pytest

import nndriver
from nndriver.client.device import Role
from nndriver.client.hal_requests import Argument, Options, Request
from nndriver.transport.hal_cache import CacheFiles
from nndriver.transport.memory import SharedMemory
from tests.support.models import Builder, negation, refused
from tests.support.service import eventually

X = np.float32([1, 2, 3, 4])
TOKEN = bytes(range(32))


def fixed_negation():
    b = Builder()
    output = b.op("NEG", b.input([4]))
    b.operands[output]["dimensions"] = [4]
    return b.model(output)


def memory_with(values, size=None):
    memory = SharedMemory(size or values.nbytes)
    memory.array[: values.nbytes] = values.view(np.uint8)
    return memory


def side_by_side(memory, **output):
    return Request(
        [Argument(0, 0, 16)], [Argument(**{"offset": 16, "length": 16} | output)], [memory]
    )


PATHS = {
    "plain": lambda model, *given: model.execute_request(*given),
    "fenced": lambda model, request, options: model.execute_fenced(request, (), options).result(),
    "burst": lambda model, *given: model.burst().execute_request(*given),
    "reusable": lambda model, *given: model.reusable(*given).execute(),
    "reusable fenced": lambda model, *given: model.reusable(*given).execute_fenced().result(),
}


@pytest.mark.parametrize("path", PATHS)
def test_each_path(remote, path):
    prepared, memory = remote.prepare(fixed_negation()), memory_with(X, 32)
    result = PATHS[path](prepared, side_by_side(memory), Options(measure_timing=True))
    assert memory.array.view(np.float32).tolist() == [*X, *-X]
    assert [(each.shape, each.is_sufficient) for each in result.shapes] == [((4,), True)]
    assert 0 < result.timing.device_ns <= result.timing.driver_ns
    assert (result.fenced_timing is not None) == ("fenced" in path)
    for change, message in [
        ({"offset": 8}, "shares memory"),
        ({"padding": 1}, "beyond its pool"),
        ({"offset": -16}, "negative"),
        ({"length": 12}, "takes 16 bytes"),
        ({"pool": 1}, "no pool 1"),
        ({"dimensions": [2, 2]}, "disagree"),
        ({"has_no_value": True}, "omitted, but"),
        ({"offset": 2**70}, "cannot be sent"),
    ]:
        with refused(message):
            PATHS[path](prepared, side_by_side(memory, **change), Options())


def test_a_short_output(remote):
    prepared, memory = remote.prepare(negation()), memory_with(X, 32)
    result = prepared.execute_request(side_by_side(memory, length=15), Options(True))
    assert (result.sufficient, result.shapes[0].shape, result.timing) == (False, (4,), None)
    assert not memory.array[16:].any()
    with refused("fenced run needs a shape"):
        prepared.execute_fenced(side_by_side(memory))


def test_a_fenced_run_reads_what_the_awaited_one_wrote(remote):
    prepared, memory, gate = remote.prepare(fixed_negation()), memory_with(X, 48), Future()
    first = prepared.execute_fenced(side_by_side(memory), [gate])
    onward = Request([Argument(0, 16, 16)], [Argument(0, 32, 16)], [memory])
    second = prepared.execute_fenced(onward, [first])
    assert not memory.array[16:].any()
    gate.set_result(None)
    assert second.result(60).sufficient
    assert memory.array.view(np.float32).tolist() == [*X, *-X, *X]


def test_fences_that_fail_or_never_fire(remote):
    prepared, gate = remote.prepare(fixed_negation()), Future()
    request = side_by_side(memory := memory_with(X, 32))
    run = prepared.execute_fenced(request, [Future(), gate])
    gate.set_exception(RuntimeError())
    with refused("awaited fence has failed", "GENERAL_FAILURE"):
        run.result(60)
    with refused("already failed"):
        prepared.execute_fenced(request, [gate])
    soon = Options(deadline_ns=time.clock_gettime_ns(time.CLOCK_BOOTTIME) + 10**7)
    with refused("deadline", "MISSED_DEADLINE_TRANSIENT"):
        prepared.execute_fenced(request, [Future()], soon).result(60)
    with refused("deadline", "MISSED_DEADLINE_TRANSIENT"):
        prepared.execute_fenced(request, duration_ns=0).result(60)
    assert not memory.array[16:].any()
    assert prepared.execute_fenced(request, (), Options(deadline_ns=2**63 - 1)).result(60)


def test_a_buffer_between_two_models(remote):
    first, second = remote.prepare(negation()), remote.prepare(negation([0]))
    buffer, memory = remote.allocate([], [Role(second, 0)], [Role(first, 0)]), memory_with(X, 32)
    pools = [memory, buffer.token]
    write = Request([Argument(0, 0, 16)], [Argument(1)], pools)
    read = Request([Argument(1)], [Argument(0, 16, 16)], pools)
    with refused("is empty", "GENERAL_FAILURE"):
        second.execute_request(read)
    with refused("not allocated for this role"):
        first.execute_request(read)
    first.execute_request(write)
    second.execute_request(read)
    assert memory.array.view(np.float32).tolist() == [*X, *X]
    buffer.copy_to(copy := SharedMemory(16))
    assert copy.array.view(np.float32).tolist() == [*-X]
    with refused("deadline", "MISSED_DEADLINE_TRANSIENT"):
        first.execute_request(write, Options(deadline_ns=0))
    with refused("is empty", "GENERAL_FAILURE"):
        buffer.copy_to(copy)
    with refused("needs dimensions"):
        buffer.copy_from(copy)
    buffer.copy_from(copy, [4])
    with second.burst() as burst:
        assert burst.execute_request(read).sufficient
        buffer.release()
        with refused("no buffer with the token"):
            burst.execute_request(read)


def test_another_session_cannot_name_a_buffer(near, far):
    own, other = near.prepare(negation()), far.prepare(negation())
    buffer = near.allocate([], [Role(own, 0)], [])
    with refused("no buffer with the token"):
        other.execute_request(Request([Argument()], [Argument(has_no_value=True)], [buffer.token]))
    with refused("another session's"):
        far.allocate([], [Role(own, 0)], [])


def test_the_cache(near, tmp_path):
    path = tmp_path / "cache"
    path.write_bytes(b"old" * 1000)
    with path.open("r+b", buffering=0) as file:
        file.seek(5)
        files = CacheFiles(TOKEN, [file.fileno()], [])
        near.prepare_in_background(negation(), cache=files).result(60)
        np.testing.assert_array_equal(near.prepare_from_cache(files).result(60).execute([X])[0], -X)
        with refused("another token", "GENERAL_FAILURE"):
            near.prepare_from_cache(CacheFiles(bytes(32), files.model, []))
        content = path.read_bytes()
        flips = (
            content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in range(len(content))
        )
        for damaged in (b"", content[:-1], content + b"\0", *flips):
            path.write_bytes(damaged)
            with refused("cannot use the cache", "GENERAL_FAILURE"):
                near.prepare_from_cache(files)
    with path.open("rb") as file:
        files = CacheFiles(TOKEN, [file.fileno()], [])
        assert near.prepare_in_background(negation(), cache=files).result(60).execute([X])


def test_a_prepare_fails_at_once_or_later(near):
    b = Builder()
    with refused("not a priority"):
        near.prepare_in_background(negation(), priority=3)
    with refused("takes no scale"):
        near.prepare_in_background(b.model(b.op("NEG", b.input([2], "TENSOR_FLOAT32", 0.5))))
    b = Builder()
    unsupported = near.prepare_in_background(b.model(b.op("RSQRT", b.input([2]))))
    assert unsupported.exception(60).status is nndriver.ErrorStatus.GENERAL_FAILURE
    late = near.prepare_in_background(negation(), deadline_ns=0)
    assert late.exception(60).status is nndriver.ErrorStatus.MISSED_DEADLINE_TRANSIENT


def test_capabilities(near, local):
    capabilities = near.get_capabilities()
    assert capabilities == local.get_capabilities()
    assert capabilities.build.startswith(capabilities.version + "+")
    assert "SUBGRAPH" not in capabilities.performance


def test_death_is_told_but_closing_is_not(server, near, far):
    told = []
    near.link_to_death(lambda: told.append("near"))
    far.link_to_death(lambda: told.append("far"))
    far.close()
    server.stop()
    assert eventually(lambda: told)
    assert told == ["near"]
