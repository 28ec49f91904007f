"""What the service does with memory that a client controls."""

import operator
import os
import socket
import stat
from functools import partial

import numpy as np
import pytest

import nndriver
from nndriver.client.transports.rpc import inline_request
from nndriver.engine.admission import admit
from nndriver.engine.execution import _private_inputs
from nndriver.engine.queue import RequestQueue
from nndriver.server.access.tokens import Access
from nndriver.server.calls import sessions
from nndriver.server.calls.service import DriverService
from nndriver.server.frontends.shared_memory import slot
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from nndriver.transport.local_socket import ask
from nndriver.transport.memory import SharedMemory, place_of, sealed_descriptor
from nndriver.transport.slot import (
    CLIENT,
    LAYOUT_VERSION,
    LENGTH,
    SERVICE,
    SPIN,
    VERSION,
    Kind,
    SlotEnd,
)
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import local_pb2
from tests.support.models import I32, Builder, negation, noise, refused
from tests.support.replica import counter
from tests.support.service import eventually

X = np.float32([1, 2, 3, 4])


@pytest.fixture
def requests(monkeypatch):
    """Each ExecuteRequest that the service looks up."""
    seen, bind = [], DriverService.bind
    monkeypatch.setattr(DriverService, "bind", lambda self, x: seen.append(x) or bind(self, x))
    return seen


def pools_of(prepared):
    return prepared.model.binding.session.slots.pools


def offer(prepared, packet, descriptors):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect(pools_of(prepared).path)
        socket.send_fds(link, [packet], descriptors)
        return local_pb2.ShareResponse.FromString(link.recv(4096))


def placed(prepared, pool, offset=0, shape=(4,), session=None):
    tensor = pb.Tensor(dtype="float32", shape=shape, place=pb.Place(pool=pool, offset=offset))
    session = session or pools_of(prepared).session
    return pb.ExecuteRequest(handle=prepared.model.binding.name, session=session, inputs=[tensor])


def executor_of(prepared):
    return partial(prepared.model.binding.session.call, "Execute")


def open_slot(prepared):
    pools = pools_of(prepared)
    granted = ask(pools.path, local_pb2.ShareRequest(session=pools.session, open_slot=True))
    return SlotEnd(granted.link, granted.descriptors[0], CLIENT), granted.descriptors[0]


def exchange(end, message, kind=Kind.EXECUTE):
    end.post(message, kind)
    end.wake()
    assert eventually(end.has_message)
    return end.take(2**20)[0]


def test_large_tensors_leave_the_call(near, far, requests):
    x = noise((100_000,))
    for device in (near, far):
        np.testing.assert_array_equal(device.prepare(negation(x.shape)).execute([x])[0], -x)
    assert requests[0].ByteSize() < 1000 < x.nbytes < requests[1].ByteSize()


def test_a_host_array_is_read_where_it_lies(near, far, requests):
    array, prepared = near.host_array((3, 100_000), np.float32), near.prepare(negation([0]))
    array[...] = noise(array.shape)
    for view in (array[1], array[2, ::-1]):
        np.testing.assert_array_equal(prepared.execute([view])[0], -view)
    own, copied = (each.inputs[0].place for each in requests)
    assert (own.pool, own.offset) == (
        pools_of(prepared).handle_of(place_of(array)[0]),
        array[0].nbytes,
    )
    assert copied.pool != own.pool
    with prepared.burst() as burst:
        for _ in range(3):
            array += 1
            np.testing.assert_array_equal(burst.execute([array[1]])[0], -array[1])
    assert place_of(far.host_array(100_000, np.float32)) is None


def test_only_values_that_decide_nothing_are_used_in_place(reference):
    def used_in_place(model, inputs):
        request = reference.prepare(model).request(inputs)
        request.shared_inputs = range(len(inputs))
        admit(request, RequestQueue())
        return [*map(operator.is_, _private_inputs(request), inputs)]

    b = Builder()
    gather = b.model(b.op("GATHER", b.input([4]), 0, b.input([2], I32)))
    assert used_in_place(gather, [X, np.int32([0, 1])]) == [True, False]
    b = Builder()
    tile = b.model(b.op("TILE", b.input([4]), b.input([1], I32)))
    assert used_in_place(tile, [X, np.int32([2])]) == [False, False]


def test_indexes_that_change_during_a_run_are_not_seen(near, backend):
    b = Builder()
    prepared = near.prepare(b.model(b.op("GATHER", b.input([4]), 0, b.input([2**16], I32))))
    indexes = near.host_array(2**16, np.int32)
    backend.may_finish.clear()
    future = prepared.execute_async([X, indexes])
    assert backend.running.wait(60)
    indexes[...] = 99
    backend.may_finish.set()
    assert (future.result(60)[0] == X[0]).all()


def test_a_client_names_only_its_own_memory(server, near):
    prepared, memory = near.prepare(negation([0])), SharedMemory(64)
    pool, execute = pools_of(prepared).handle_of(memory.mapping), executor_of(prepared)
    assert execute(placed(prepared, pool, 48)).outputs
    for request, message in [
        (placed(prepared, pool, 52), "beyond its pool"),
        (placed(prepared, pool, 2**64 - 4), "beyond its pool"),
        (placed(prepared, pool, 2), "not a multiple"),
        (placed(prepared, pool, shape=(2**31, 2**31, 0)), "over the limit"),
        (placed(prepared, prepared.model.binding.name), "another kind"),
        (placed(prepared, pool, session="guess"), "unknown session"),
    ]:
        with refused(message):
            execute(request)
    with nndriver.connect(str(server.address)) as device, refused("another session's"):
        other = device.prepare(negation())
        executor_of(other)(placed(other, pool))


def test_only_memory_that_cannot_shrink_is_taken(near, tmp_path):
    prepared = near.prepare(negation())
    packet = local_pb2.ShareRequest(session=pools_of(prepared).session).SerializeToString()
    (tmp_path / "file").write_bytes(bytes(64))
    unsealed, sealed = os.memfd_create("unsealed"), sealed_descriptor(64)
    os.ftruncate(unsealed, 64)
    read_only = os.open(f"/proc/self/fd/{sealed}", os.O_RDONLY)
    wrong = [unsealed, read_only, sealed_descriptor(0), os.open(tmp_path / "file", os.O_RDWR)]
    for descriptor in (*wrong, *os.pipe()):
        assert "a pool must be" in offer(prepared, packet, [descriptor]).failure.message
        os.close(descriptor)
    assert "has a descriptor" in offer(prepared, packet, []).failure.message
    assert "no ShareRequest" in offer(prepared, b"\xff", [sealed]).failure.message
    assert "unknown session" in offer(prepared, b"\n\1x", [sealed]).failure.message
    assert offer(prepared, packet, [sealed]).handle
    with pytest.raises(PermissionError):
        os.ftruncate(sealed, 0)
    os.close(sealed)


def test_nonsense_in_a_slot_harms_only_that_slot(near):
    prepared = near.prepare(negation())
    end, descriptor = open_slot(prepared)
    assert end.words[VERSION] == LAYOUT_VERSION
    for message in (b"", b"\xff" * 9, b"", pb.ExecuteRequest(handle="x").SerializeToString()):
        answer = pb.ExecuteResponse.FromString(exchange(end, message))
        assert answer.failure.status == "INVALID_ARGUMENT"
    for call, cause in [
        (pb.Call(method="close"), "a Call can be"),
        (pb.Call(method="Prepare", request=b"\xff"), "no request for Prepare"),
        (pb.Call(method="Prepare", attachment_size=9), "attachment was not sent"),
    ]:
        reply = pb.Reply.FromString(exchange(end, call.SerializeToString(), Kind.CALL))
        assert cause in reply.failure.message
    assert "no kind" in pb.ExecuteResponse.FromString(exchange(end, b"", 7)).failure.message
    end.words[LENGTH] = 2**32 - 1
    end.words[CLIENT] += 1
    end.link.send(b".")
    assert end.link.recv(1) == b""
    with pytest.raises(PermissionError):
        os.ftruncate(descriptor, 0)
    np.testing.assert_array_equal(prepared.execute([X])[0], -X)


def test_a_models_descriptor_must_be_sealed_against_writing(near):
    end, _ = open_slot(near.prepare(negation()))
    writable = sealed_descriptor(2**20)
    socket.send_fds(end.link, [b"."], [writable])
    os.close(writable)
    call = pb.Call(method="Prepare", attachment_size=2**20).SerializeToString()
    assert "sealed against" in pb.Reply.FromString(exchange(end, call, Kind.CALL)).failure.message


def test_a_slot_does_not_repeat_a_run_of_a_released_model(near, backend):
    prepared = near.prepare(negation())
    end, _ = open_slot(prepared)
    request = inline_request({"handle": prepared.model.binding.name}, [X])
    assert pb.ExecuteResponse.FromString(exchange(end, request.SerializeToString())).outputs
    prepared.release()
    assert eventually(lambda: not backend.alive)
    assert pb.ExecuteResponse.FromString(exchange(end, b"")).failure.unknown


@pytest.mark.parametrize("is_later_worker", [False, True])
def test_a_session_needs_what_grpc_would_ask_for(reference, tmp_path, is_later_worker):
    def opens(server, secret):
        path = server.address.local_socket(server.service.local_socket)
        return bool(ask(path, local_pb2.ShareRequest(open_session=True, secret=secret)))

    (tmp_path / "token").write_text("sesame")
    guarded, port = (
        Settings(access=Access(token_file=tmp_path / "token")),
        Address.parse("127.0.0.1:0"),
    )
    with Server(reference, port, guarded, is_later_worker=is_later_worker) as server:
        secrets = ("", "guess", "sesame", server.service.local_secret)
        assert [opens(server, each) for each in secrets] == [False, False, True, True]
    # Several workers listen on abstract names, which any user can reach.
    with Server(reference, Address(tmp_path / "s"), is_later_worker=is_later_worker) as server:
        assert opens(server, "") == (not is_later_worker)
        assert opens(server, server.service.local_secret)


def test_past_its_share_of_descriptors_a_client_sends_tensors_inline(near, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSION_DESCRIPTORS", 3)
    prepared, x = near.prepare(negation([0])), noise((100_000,))
    for run in (
        prepared.execute,
        prepared.burst().execute,
        lambda x: prepared.execute_async(x).result(),
    ):
        np.testing.assert_array_equal(run([x])[0], -x)


def test_pools_cannot_use_up_the_address_space(near):
    pools, half = pools_of(near.prepare(negation())), sessions.MAX_SESSION_POOL_BYTES // 2
    memories = [SharedMemory(size) for size in (half, half + 1, half)]
    assert [bool(pools.handle_of(each.mapping)) for each in memories] == [True, False, True]


def test_the_socket_is_private_and_goes_with_the_service(reference, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
        stale.bind(str(tmp_path / "s.shm"))
    with Server(reference, Address(tmp_path / "s")) as server:
        assert stat.S_IMODE((tmp_path / "s.shm").stat().st_mode) == 0o600
        with nndriver.connect(str(server.address)) as device:
            assert pools_of(device.prepare(negation())).path == str(tmp_path / "s.shm")
    assert not list(tmp_path.iterdir())


def test_memory_goes_only_to_a_service_on_this_host():
    assert Address.parse("localhost:1").local_socket("@nndriver-1") == "\0nndriver-1"
    assert Address.parse("example.org:1").local_socket("@nndriver-1") is None
    for name in ("", "@other", "/run/other.sock", ".other"):
        assert Address.parse("unix:/s").local_socket(name) is None


def test_a_slot_may_be_put_to_sleep_while_another_thread_uses_it(near):
    end, _ = open_slot(near.prepare(negation()))
    release = end._release

    def release_and_be_overtaken():
        release()
        end._release = release
        end.set_asleep(True)

    end._release = release_and_be_overtaken
    assert pb.ExecuteResponse.FromString(exchange(end, b"\xff")).HasField("failure")


def test_only_so_many_clients_are_advised_to_spin(server, monkeypatch):
    monkeypatch.setattr(slot, "MOST_SPINNING_CLIENTS", 2)
    monkeypatch.setattr(slot.SpinBackoff, "allows", lambda _: True)
    monkeypatch.setattr(slot.ServedSlot, "sleep", lambda _: None)  # They stay in steady use.

    def is_advised(device):
        prepared = device.prepare(negation())
        end, _ = open_slot(prepared)
        kept.extend([prepared, end])
        exchange(end, inline_request(prepared.model.binding.fields, [X]).SerializeToString())
        return bool(end.words[SERVICE + SPIN])

    kept, devices = [], [nndriver.connect(str(server.address)) for _ in range(3)]
    assert [*map(is_advised, [*devices, devices[0]])] == [True, True, False, True]
    devices[1].close()
    assert eventually(lambda: len(server.service.sessions) == 2)
    assert is_advised(devices[2])


@pytest.mark.parametrize(("offset", "is_offered"), [(0, False), (64, True)])
def test_a_step_is_not_written_early_over_its_own_inputs(server, near, offset, is_offered):
    """If its batch failed, it would be run again on what had been written."""
    prepared, memory = near.prepare(counter()), SharedMemory(4096)
    stream, pool = prepared.stream(), pools_of(prepared).handle_of(memory.mapping)
    message = placed(prepared, pool, shape=(2,))
    message.stream = stream._variables._handle.name
    message.output_place.pool, message.output_place.offset = pool, offset
    execution = server.service.bind(message)
    server.on_loop(server.service.run(execution, None, ()))
    assert bool(execution.request(None, ()).output_places) == is_offered
