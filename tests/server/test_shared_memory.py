"""What the service does with memory that a client controls."""

import mmap
import os
import socket
import stat

import numpy as np
import pytest

import nndriver
from nndriver.client.burst import SharedBurst, StreamBurst
from nndriver.client.connection import Connection
from nndriver.server.calls import sessions
from nndriver.server.server import Server
from nndriver.transport.address import Address
from nndriver.transport.channel import CLIENT, HEADER_BYTES, Channel
from nndriver.transport.memory import SharedMemory, place_of, sealed_descriptor
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import local_pb2
from tests.support.models import I32, Builder, negation, noise, refused
from tests.support.service import eventually

X = np.float32([1, 2, 3, 4])


@pytest.fixture
def requests(monkeypatch):
    """Each ExecuteRequest that a client sends over gRPC."""
    sent, execute = [], Connection.execute
    monkeypatch.setattr(
        Connection, "execute", lambda self, r: (sent.append(r), execute(self, r))[1]
    )
    return sent


def offer(prepared, packet, descriptors):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect(prepared.sharing._path)
        socket.send_fds(link, [packet], descriptors)
        return local_pb2.ShareResponse.FromString(link.recv(4096))


def placed(prepared, pool, offset=0, shape=(4,), session=None):
    tensor = pb.Tensor(dtype="float32", shape=shape, place=pb.Place(pool=pool, offset=offset))
    session = session or prepared.sharing.session
    return pb.ExecuteRequest(handle=prepared.held_name(), session=session, inputs=[tensor])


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
    assert (own.pool, own.offset) == (prepared.sharing.pool(place_of(array)[0]), array[0].nbytes)
    assert copied.pool != own.pool
    with prepared.burst() as burst:
        for _ in range(3):
            array += 1
            np.testing.assert_array_equal(burst.execute([array[1]])[0], -array[1])
    assert place_of(far.host_array(100_000, np.float32)) is None


def test_only_values_that_decide_nothing_are_used_in_place(reference):
    b = Builder()
    gather = reference.prepare(b.model(b.op("GATHER", b.input([4]), 0, b.input([2], I32))))
    assert gather.inert_inputs([X, np.int32([0, 1])]) == {0}
    b = Builder()
    tile = reference.prepare(b.model(b.op("TILE", b.input([4]), b.input([1], I32))))
    assert tile.inert_inputs([X, np.int32([2])]) == set()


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
    pool, execute = prepared.sharing.pool(memory.mapping), prepared.connection.execute
    assert execute(placed(prepared, pool, 48)).outputs
    for request, message in [
        (placed(prepared, pool, 52), "beyond its pool"),
        (placed(prepared, pool, 2**64 - 4), "beyond its pool"),
        (placed(prepared, pool, 2), "not a multiple"),
        (placed(prepared, pool, shape=(2**31, 2**31, 0)), "over the limit"),
        (placed(prepared, prepared.held_name()), "another kind"),
        (placed(prepared, pool, session="guess"), "unknown session"),
    ]:
        with refused(message):
            execute(request)
    with nndriver.connect(str(server.address)) as device, refused("another session's"):
        other = device.prepare(negation())
        other.connection.execute(placed(other, pool))


def test_only_memory_that_cannot_shrink_is_taken(near, tmp_path):
    prepared = near.prepare(negation())
    packet = local_pb2.ShareRequest(session=prepared.sharing.session).SerializeToString()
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


def test_nonsense_in_a_burst_harms_only_that_burst(near):
    prepared = near.prepare(negation())
    link, _, (descriptor,) = prepared.sharing.ask(prepared.held_name(), [])
    with link, pytest.raises(PermissionError):
        channel = Channel(link, descriptor, CLIENT, lambda: False)
        for message in (b"", b"\xff" * 9, b"", pb.ExecuteRequest(handle="x").SerializeToString()):
            channel.post(message)
            assert (
                pb.ExecuteResponse.FromString(channel.take()).failure.status == "INVALID_ARGUMENT"
            )
        words = memoryview(mmap.mmap(descriptor, HEADER_BYTES)).cast("I")
        words[1] = 2**32 - 1
        words[0] += 1
        link.send(b".")
        with pytest.raises(ConnectionError):
            channel.take()
        os.ftruncate(descriptor, 0)
    os.close(descriptor)
    np.testing.assert_array_equal(prepared.burst().execute([X])[0], -X)


def test_past_its_share_of_descriptors_a_client_goes_on_over_grpc(near, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSION_DESCRIPTORS", 4)
    prepared, x = near.prepare(negation([0])), noise((100_000,))
    first, second = prepared.burst(), prepared.burst()
    assert (type(first), type(second)) == (SharedBurst, StreamBurst)
    for run in (first.execute, second.execute, prepared.execute, first.execute):
        np.testing.assert_array_equal(run([x])[0], -x)
    first.close()
    assert eventually(lambda: isinstance(prepared.burst(), SharedBurst))


def test_pools_cannot_use_up_the_address_space(near):
    sharing, half = near.prepare(negation()).sharing, sessions.MAX_SESSION_POOL_BYTES // 2
    memories = [SharedMemory(size) for size in (half, half + 1, half)]
    assert [bool(sharing.pool(each.mapping)) for each in memories] == [True, False, True]


def test_the_socket_is_private_and_goes_with_the_service(reference, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
        stale.bind(str(tmp_path / "s.shm"))
    with Server(reference, Address(tmp_path / "s")) as server:
        assert stat.S_IMODE((tmp_path / "s.shm").stat().st_mode) == 0o600
        with nndriver.connect(str(server.address)) as device:
            assert isinstance(device.prepare(negation()).burst(), SharedBurst)
    assert not list(tmp_path.iterdir())


def test_memory_goes_only_to_a_service_on_this_host():
    assert Address.parse("localhost:1").local_socket("@nndriver-1") == "\0nndriver-1"
    assert Address.parse("example.org:1").local_socket("@nndriver-1") is None
    for name in ("", "@other", "/run/other.sock", ".other"):
        assert Address.parse("unix:/s").local_socket(name) is None
