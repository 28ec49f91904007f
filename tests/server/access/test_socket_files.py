"""A Unix socket's mode and group, and a client that they keep out."""

import grp
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import nndriver
from nndriver.cli.serve.socket_options import socket_permissions
from nndriver.server.access.binding import listening
from nndriver.server.access.local_socket import listening_locally
from nndriver.server.access.socket_files import SocketPermissions
from nndriver.transport.address import Address
from tests.support.models import refused
from tests.support.service import running_service

IS_ROOT = os.geteuid() == 0
GROUP = 54321 if IS_ROOT else os.getgid()
UNIX = Address.parse("unix:nn.sock")

CLIENT = """
import os, sys, nndriver
nndriver.connect  # Its modules load on first use, and the next user may not be able to read them.
if os.geteuid() == 0:
    os.setgroups([])
    os.setgid(int(sys.argv[2]))
    os.setuid(65534)
try:
    device = nndriver.connect(sys.argv[1], timeout=None)
    print("shares memory" if device._connection.session().slots else "uses gRPC")
except nndriver.DriverError as error:
    print(error)
"""


@pytest.fixture
def unix():
    with tempfile.TemporaryDirectory() as folder:
        yield Address(Path(folder, "nn.sock"))


def ownership(path):
    found = Path(path).stat()
    return stat.S_IMODE(found.st_mode), found.st_gid


def client_says(address, group):
    command = [sys.executable, "-c", CLIENT, address, str(group)]
    return subprocess.check_output(command, text=True, timeout=60)


def test_a_group_may_call_and_others_are_told_why_not():
    with running_service("-c", "reference", "--socket-group", str(GROUP)) as (address, _):
        nndriver.connect(address, 60).close()
        path = Address.parse(address).socket_path
        assert ownership(path) == ownership(f"{path}.shm") == (0o660, GROUP)
        path.parent.chmod(0o755)
        assert "shares memory" in client_says(address, GROUP)
        if not IS_ROOT:
            path.chmod(0)
        assert f"cannot open {address}: permission denied" in client_says(address, GROUP + 1)


def test_both_sockets_are_private_until_they_have_their_group(unix, monkeypatch):
    before, chown = [], os.chown
    monkeypatch.setattr(os, "chown", lambda *x: (before.append(ownership(x[0])[0]), chown(*x)))
    permissions, umask = SocketPermissions(0o666, GROUP), os.umask(0)
    try:
        with listening(unix, permissions), listening_locally(unix, False, permissions):
            assert [*map(ownership, unix.socket_path.parent.iterdir())] == [(0o666, GROUP)] * 2
    finally:
        os.umask(umask)
    assert before == [0o600] * 2


def test_a_group_that_cannot_be_given_stops_the_service(unix, monkeypatch):
    def deny(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "chown", deny)
    with (
        refused("is this user in the group", "DEVICE_UNAVAILABLE"),
        listening(unix, SocketPermissions(0o660, GROUP)),
    ):
        pass
    assert not unix.socket_path.exists()


def test_a_link_in_the_place_of_the_socket_is_not_followed(tmp_path):
    (tmp_path / "secret").touch(0o600)
    (tmp_path / "nn.sock").symlink_to("secret")
    with pytest.raises(OSError, match="non-socket"):
        SocketPermissions(0o666).apply(tmp_path / "nn.sock")
    assert ownership(tmp_path / "secret")[0] == 0o600


def test_the_options():
    assert socket_permissions(UNIX, "0666", None) == SocketPermissions(0o666)
    assert socket_permissions(UNIX, "620", grp.getgrgid(0).gr_name) == SocketPermissions(0o620, 0)
    for mode in ("", "rw", "668", "4660", "060"):
        with refused("--socket-mode"):
            socket_permissions(UNIX, mode, None)
    for group in ("", "no such group", str(2**32 - 1)):
        with refused("there is no such group"):
            socket_permissions(UNIX, None, group)
    with refused("need --listen unix:PATH"):
        socket_permissions(Address.parse("127.0.0.1:0"), "660", None)
