"""`BoundedFolder` and `locked`, without a service."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import tracemalloc

import pytest

from nndriver import storage
from nndriver.storage import BoundedFolder, locked

MIB = 2**20


@pytest.fixture(params=["O_TMPFILE", "no O_TMPFILE"])
def folder(request, tmp_path, monkeypatch):
    real_open = os.open

    def open_as_on_nfs(path, flags, *arguments, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return real_open(path, flags, *arguments, **options)

    if request.param != "O_TMPFILE":
        monkeypatch.setattr(os, "open", open_as_on_nfs)
    return BoundedFolder(tmp_path)


def names(folder):
    return {path.name for path in folder.path.iterdir()} - {".tally"}


def is_locked(path):
    """As a released version finds out: with `flock` itself."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_large_file_is_never_whole_in_memory(folder):
    tracemalloc.start()
    try:
        folder.write("large", (bytes([n]) * MIB for n in range(32)), 32 * MIB, 64 * MIB)
        with folder.open("large", 32 * MIB) as file:
            assert all(file.read(MIB) == bytes([n]) * MIB for n in range(32))
            assert not file.read()
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()
    assert folder.open("large", 32 * MIB - 1) is None
    assert (folder.path / "large").stat().st_mode & 0o777 == 0o600


def test_others_write_while_a_writer_is_under_way(folder):
    def parts():
        yield b"first "
        folder.write("other", [b"other"], 5, MIB)
        assert names(folder) == {"other"}
        yield memoryview(b"second")

    folder.write("slow", parts(), 12, MIB)
    assert folder.read("slow", MIB) == b"first second"
    assert folder.read("other", MIB) == b"other"


def test_a_source_that_fails_leaves_the_old_file(folder):
    def parts():
        yield bytes(MIB)
        raise EOFError

    folder.write("name", [b"old"], 3, 4 * MIB)
    with pytest.raises(EOFError):
        folder.write("name", parts(), 2 * MIB, 4 * MIB)
    assert names(folder) == {"name"} and folder.read("name", MIB) == b"old"


def test_opening_counts_as_a_use_and_outlasts_eviction(folder):
    for age, name in enumerate("abc"):
        folder.write(name, [name.encode() * MIB], MIB, 8 * MIB)
        os.utime(folder.path / name, (age, age))
    with folder.open("a", MIB) as file:
        folder.write("d", [bytes(MIB)], MIB, 3 * MIB)
        assert names(folder) == {"a", "d"}
        folder.write("e", [bytes(3 * MIB)], 3 * MIB, 3 * MIB)
        assert names(folder) == {"e"} and file.read() == b"a" * MIB


KILLED_WRITER = """
import os, pathlib, signal, sys
from nndriver.storage import BoundedFolder

def parts():
    yield bytes(2**20)
    os.kill(os.getpid(), signal.SIGKILL)

BoundedFolder(pathlib.Path(sys.argv[1])).write("half", parts(), 2**21, 2**22)
"""


def test_a_writer_that_is_killed_halfway_leaves_nothing(tmp_path):
    ended = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path])
    assert ended.returncode == -signal.SIGKILL and not any(tmp_path.iterdir())


def test_the_lock_is_an_flock_that_keeps_its_file_s_content(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_LOCK_SECONDS", 0.05)
    path = tmp_path / "lock"
    path.write_bytes(b"count")
    with locked(path) as descriptor:
        assert is_locked(path) and os.pread(descriptor, 9, 0) == b"count"
    with path.open("rb") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(TimeoutError, match="holds its lock"), locked(path):
            pass
    assert path.read_bytes() == b"count"


def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    path, (reader, writer) = tmp_path / "lock", os.pipe()
    with locked(path):
        if (child := os.fork()) == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        assert is_locked(path)
    try:
        assert not is_locked(path)
    finally:
        os.close(writer)
        os.close(reader)
        os.waitpid(child, 0)
