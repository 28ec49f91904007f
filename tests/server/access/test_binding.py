"""Listening sockets, and a gRPC server that accepts from ones that it did not bind."""

import os
import select
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest

from nndriver.server.access.binding import bind_server, listening
from nndriver.server.access.inherited import InheritedListeners, wake
from nndriver.server.access.tokens import Access
from nndriver.transport.address import Address
from tests.support.models import refused
from tests.support.service import eventually

needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")


@pytest.fixture
def unix():
    with tempfile.TemporaryDirectory() as folder:
        yield Address(Path(folder, "nn.sock"))


@contextmanager
def accepting_from(listeners):
    """Gives the placeholders of a server whose one method answers with its caller's address."""
    handler = grpc.unary_unary_rpc_method_handler(lambda _, context: context.peer().encode())
    service = grpc.method_handlers_generic_handler("test", {"Peer": handler})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    inherited = InheritedListeners([os.dup(each.fileno()) for each in listeners])
    bind_server(server, Address(), Access(), inherited)
    server.start()
    try:
        yield [*inherited.placeholders.values()]
    finally:
        inherited.detach()
        server.stop(0).wait()


def peer_seen(target, placeholder):
    with grpc.insecure_channel(target, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = channel.unary_unary("/test/Peer").future(b"", timeout=60)
        assert eventually(lambda: wake(placeholder) or call.done())
        return call.result().decode()


def test_servers_come_and_go_and_see_the_real_caller(unix):
    with listening(Address.parse("127.0.0.1:0")) as ports, listening(unix) as sockets:
        for _ in range(2):
            with accepting_from([*ports, *sockets]) as (by_port, by_socket):
                target = f"127.0.0.1:{ports[0].getsockname()[1]}"
                assert peer_seen(target, by_port).startswith("ipv4:127.0.0.1:")
                assert peer_seen(str(unix), by_socket).startswith("unix:")
    assert not unix.socket_path.exists()


def test_a_placeholder_serves_nobody(unix):
    with listening(unix) as listeners, socket.socket(socket.AF_UNIX) as stranger:
        with accepting_from(listeners) as (placeholder,):
            stranger.connect(placeholder.getsockname())
        assert stranger.recv(1) == b""  # A gRPC server would have sent its settings.


def test_waking_never_fills_the_placeholder_s_backlog(unix):
    with listening(unix) as listeners, accepting_from(listeners) as (placeholder,):
        placeholder.listen(4)
        for _ in range(20):
            wake(placeholder)
        assert peer_seen(str(unix), placeholder)


def test_an_address_in_use_is_refused_and_left_alone(unix):
    with listening(unix), listening(Address.parse("127.0.0.1:0")) as (port,):
        for taken in (unix, Address(None, *port.getsockname())):
            with refused("cannot listen", "DEVICE_UNAVAILABLE"), listening(taken):
                pass
        assert unix.socket_path.is_socket()
        with pytest.raises(RuntimeError):  # A stock server asks to share its port.
            grpc.server(ThreadPoolExecutor(1)).add_insecure_port(str(taken))


def test_connections_do_not_delay_small_writes():
    with (
        listening(Address.parse("127.0.0.1:0")) as (listener,),
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@needs_ipv6
def test_every_address_of_a_name_gets_the_same_port(monkeypatch):
    both = [socket.getaddrinfo(ip, 0, type=socket.SOCK_STREAM)[0] for ip in ("::1", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: both * 2)
    with listening(Address.parse("localhost:0")) as (first, second):
        assert first.getsockname()[:2] == ("::1", second.getsockname()[1])


@pytest.mark.parametrize("host", ["127.0.0.1", pytest.param("[::1]", marks=needs_ipv6)])
@pytest.mark.skipif(os.uname().release.startswith("4.4."), reason="Linux has such filters from 4.6")
def test_connections_from_neighbouring_ports_wait_on_different_sockets(host):
    with listening(Address.parse(f"{host}:0"), queues=64) as listeners, ExitStack() as cleanup:
        expected = set()
        for _ in range(8):
            link = socket.create_connection(listeners[0].getsockname()[:2])
            expected.add(listeners[cleanup.enter_context(link).getsockname()[1] // 2 % 64])
        assert eventually(lambda: {*select.select(listeners, [], [], 0)[0]} == expected)
