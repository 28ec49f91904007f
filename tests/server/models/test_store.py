"""The store of uploaded models, through services that come and go."""

import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from nndriver import limits, storage
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from tests.server.models import mortal_service
from tests.support.disks import DAMAGES
from tests.support.keys import MODEL_BYTES, child, keys_at


@pytest.fixture
def service(reference, tmp_path):
    """Each one is new, and shares only the store with the others."""

    @contextmanager
    def start(room=100):
        with (
            limits.applied(limits.Limits(store_bytes=int(room * MODEL_BYTES))),
            Server(reference, Address.parse("127.0.0.1:0"), Settings(store_folder=tmp_path)) as it,
            keys_at(it.address) as keys,
        ):
            yield keys

    return start


@pytest.fixture
def stored(service):
    """Three keys, by what their models add."""
    with service() as first:
        return {number: first.upload(number) for number in range(3)}


@pytest.fixture
def files(tmp_path):
    """Without the tally."""
    return lambda: [path for path in (tmp_path / "v1").iterdir() if path.name != ".tally"]


def test_a_key_outlives_its_service(service, stored, files):
    with service() as second:
        assert second.known(stored) == {0, 1, 2}
        assert not second.knows(stored[0][:-8] + "0" * 8, 0)
    assert len(files()) == 3


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_model_is_unknown_until_it_is_sent_again(
    service, stored, files, tmp_path, damage
):
    for path in files():
        if not stored[0].endswith(path.name):
            damage(path)
    damage(tmp_path / "v1" / ".tally")
    with service() as second:
        assert not second.knows(stored[1], 1)
        assert [second.upload(1), second.upload(2)] == [stored[1], stored[2]]
    with service() as third:
        assert third.known(stored) == {0, 1, 2}


def test_one_model_under_the_name_of_another_is_not_run(service, stored, files):
    first, second, third = files()
    first.replace(second)
    with service() as keys:
        assert [stored[number][-64:] for number in keys.known(stored)] == [third.name]


def test_the_least_recently_used_go_first(service, stored, files):
    for age, path in enumerate(sorted(files(), key=lambda x: x.stat().st_mtime_ns)):
        os.utime(path, (age, age))
    with service(room=4) as keys:
        assert keys.knows(stored[0], 0)
        stored[3] = keys.upload(3)
        assert len(files()) == 4
        stored[4] = keys.upload(4)
    with service() as keys:
        assert keys.known(stored) == {0, 3, 4}


@pytest.mark.parametrize(("room", "kept"), [(1, {3}), (0.99, {0, 1, 2})])
def test_a_model_as_large_as_the_store_and_one_that_is_larger(service, stored, room, kept):
    with service(room) as keys:
        stored[3] = keys.upload(3)
    with service() as keys:
        assert keys.known(stored) == kept


def test_the_bound_holds_for_several_processes_together(service, files, tmp_path):
    room, count = 32, 3
    with ExitStack() as stack:
        started = [child(mortal_service, tmp_path, room * MODEL_BYTES) for _ in range(count)]
        services = [stack.enter_context(keys_at(stack.enter_context(x)[0])) for x in started]
        stored = {}
        with ThreadPoolExecutor(count) as threads:
            for first in range(0, 2 * room, count):
                numbers = range(first, first + count)
                uploaded = threads.map(lambda n: services[n % count].upload(n), numbers)
                stored.update(zip(numbers, uploaded, strict=True))
                assert min(len(stored), room * 7 // 8) <= len(files()) <= room
    with service() as keys:
        known = keys.known(stored)
    assert len(known) == len(files()) and known >= {*numbers}


def test_a_writer_that_is_stuck_does_not_stop_the_others(service, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_LOCK_SECONDS", 0.1)
    with storage.locked(tmp_path / "v1" / ".tally"), service() as keys:
        keys.upload(3)
        assert keys.known(stored) == {0, 1, 2}


def limit_files(process, size):
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_writes_that_fail_cost_no_call_and_no_other_model(service, stored, files, tmp_path):
    with child(mortal_service, tmp_path, 3 * MODEL_BYTES) as (at, process), keys_at(at) as keys:
        for size in (0, MODEL_BYTES // 2):
            limit_files(process, size)
            stored[3] = keys.upload(3)
            assert len(files()) == 3
        with service() as other:
            assert other.known(stored) == {0, 1, 2}
        limit_files(process, resource.RLIM_INFINITY)
        keys.upload(3)
    with service() as other:
        assert other.knows(stored[3], 3)


@pytest.mark.parametrize(
    ("event", "room", "has_it"),
    [
        pytest.param("os.rename", 4, False, id="written and not yet named"),
        pytest.param("os.remove", 3, True, id="about to make room"),
    ],
)
def test_sigkill_in_a_write(service, stored, files, tmp_path, event, room, has_it):
    before = {*files()}
    with child(mortal_service, tmp_path, room * MODEL_BYTES, event) as (at, process):
        with keys_at(at) as keys, pytest.raises(grpc.RpcError):
            keys.upload(3)
        assert process.wait(60) == -signal.SIGKILL
    (left,) = {*files()} - before
    assert MODEL_BYTES - 4096 < left.stat().st_size <= MODEL_BYTES
    with service() as keys:
        assert keys.known(stored) == {0, 1, 2}
        assert keys.knows(stored[0][:-64] + left.name, 3) == has_it
        stored |= {3: keys.upload(3), 4: keys.upload(4)}
    with service() as keys:
        assert keys.known(stored) == {0, 1, 2, 3, 4}
    assert len(files()) == 5
