"""Files that only their owner can read, and that a crash or a full disk leaves whole or absent."""

import fcntl
import os
import secrets
import shutil
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import tenacity

_FOLDER_MODE, _FILE_MODE = 0o700, 0o600
_LOCK_SECONDS = 10  # Its holder may be a process that somebody has stopped.
_BLOCK_BYTES = 4096
_SPARE_SHARE = 8  # A sweep frees this fraction as well, so that sweeps are rare.
_DRAFT, _TALLY = ".draft", ".tally"
_COUNT_TWICE = struct.Struct("<QQ")  # So that damage shows.


def make_folder(folder: Path) -> None:
    """Every folder that it has to make is private. One that exists stays as its owner set it."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(_FOLDER_MODE, exist_ok=True)
            each.chmod(_FOLDER_MODE)  # The umask may have taken too much.


@contextmanager
def replacing(path: Path, *, durable: bool = False, draft: str = "") -> Iterator[BinaryIO]:
    """Readers see the old file or the new one. `durable` makes that hold after a loss of power."""
    unfinished = path.with_name(draft or f".{secrets.token_hex(8)}{_DRAFT}")
    try:
        with os.fdopen(_open_privately(unfinished, os.O_WRONLY | os.O_EXCL), "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Excludes other threads and processes, and gives the file's descriptor."""
    descriptor = _open_privately(path, os.O_RDWR)
    try:
        tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(BlockingIOError),
            wait=tenacity.wait_random_exponential(0.001, max=0.05),
            stop=tenacity.stop_after_delay(_LOCK_SECONDS),
            reraise=True,
        )(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
    finally:
        os.close(descriptor)


class BoundedFolder:
    """Files that can be had again, of which the least recently used go. Processes may share it.

    Nothing is flushed to the disk, so check what you read: a loss of power can damage the newest.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, name: str, most_bytes: int) -> bytes | None:
        """It counts as a use. What another user has put there is not believed."""
        try:
            descriptor = os.open(self.path / name, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return None
        try:
            status = os.fstat(descriptor)
            is_ours = stat.S_ISREG(status.st_mode) and status.st_uid in (os.geteuid(), 0)
            if not is_ours or status.st_size > most_bytes:
                return None
            with suppress(OSError):
                os.utime(descriptor)
            with open(descriptor, "rb", closefd=False) as file:
                return file.read()
        except OSError:
            return None
        finally:
            os.close(descriptor)

    def write(self, name: str, *parts: bytes, most_bytes: int) -> None:
        """Room is made afterwards, so that a write which fails costs no other file."""
        size = _on_disk(sum(map(len, parts)))
        if size > most_bytes:
            return
        make_folder(self.path)
        if self.path.stat().st_mode & 0o077:
            self.path.chmod(_FOLDER_MODE)
        _remove_if_odd(self.path / _TALLY)
        with locked(self.path / _TALLY) as tally:
            _remove(self.path / _DRAFT)  # A writer that was killed left it.
            _remove_if_odd(self.path / name)
            # The tally goes up first, so a failure leaves it too high, which only hastens a count.
            used = _read_count(tally)
            used = size + (sum(self._sizes().values()) if used is None else used)
            _write_count(tally, used)
            with replacing(self.path / name, draft=_DRAFT) as file:
                file.writelines(parts)
            if used > most_bytes:
                _write_count(tally, self._sweep(name, most_bytes))

    def _sizes(self) -> dict[str, int]:
        """The least recently used first."""
        with os.scandir(self.path) as entries:
            found = {x.name: x.stat(follow_symlinks=False) for x in entries if x.name != _TALLY}
        names = sorted(found, key=lambda name: found[name].st_mtime_ns)
        return {name: _on_disk(found[name].st_size) for name in names}

    def _sweep(self, newest: str, most_bytes: int) -> int:
        sizes = self._sizes()
        used = sum(sizes.values())
        goal = used if used <= most_bytes else most_bytes - most_bytes // _SPARE_SHARE
        for name, size in sizes.items():
            if used > goal and name != newest:
                _remove(self.path / name)
                used -= size
        return used


def _open_privately(path: Path, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, _FILE_MODE)
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(descriptor, _FILE_MODE)
    return descriptor


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except IsADirectoryError:
        shutil.rmtree(path)


def _remove_if_odd(path: Path) -> None:
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.lstat().st_mode):
            _remove(path)


def _read_count(tally: int) -> int | None:
    with suppress(struct.error):
        count, again = _COUNT_TWICE.unpack(os.pread(tally, _COUNT_TWICE.size, 0))
        if count == again and 0 < count < 2**62:
            return int(count)
    return None


def _write_count(tally: int, count: int) -> None:
    os.pwrite(tally, _COUNT_TWICE.pack(count, count), 0)


def _on_disk(size: int) -> int:
    return max(-(-size // _BLOCK_BYTES), 1) * _BLOCK_BYTES
