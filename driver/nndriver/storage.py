"""Files that only their owner can read, and that a crash or a full disk leaves whole or absent."""

import errno
import os
import secrets
import shutil
import stat
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import filelock

_FOLDER_MODE, _FILE_MODE = 0o700, 0o600
_LOCK_SECONDS = 10  # Its holder may be a process that somebody has stopped.
_LOCK_POLL_SECONDS = 0.005
_BLOCK_BYTES = 4096
_SPARE_SHARE = 8  # A sweep frees this fraction as well, so that sweeps are rare.
_DRAFT = ".draft"
_TALLY = ".tally"  # A folder's lock file. It holds the bytes in use, which saves listing them.
_COUNT_TWICE = struct.Struct("<QQ")  # So that damage shows.


def make_folder(folder: Path) -> None:
    """Creates a folder and its missing parents as private. Existing ones keep their modes."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(_FOLDER_MODE, exist_ok=True)
            each.chmod(_FOLDER_MODE)  # The umask may have taken too much.


@contextmanager
def replacing(path: Path, *, durable: bool = False, draft: str = "") -> Iterator[BinaryIO]:
    """Writes a file atomically. With `durable`, it is whole even after a loss of power."""
    unfinished = path.with_name(draft or f".{secrets.token_hex(8)}{_DRAFT}")
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=_FILE_MODE)) as file:
            _make_private(file)
            yield file
            if durable:
                file.flush()
                os.fsync(file)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Holds an `flock` on a private file, and gives its descriptor. The wait is bounded."""
    descriptors: list[int] = []
    lock = filelock.FileLock(
        path,
        timeout=_LOCK_SECONDS,
        mode=_FILE_MODE,
        poll_interval=_LOCK_POLL_SECONDS,
        preserve_lock_file=True,
        on_acquired=descriptors.append,
    )
    try:
        with lock:
            yield descriptors[0]
    except filelock.Timeout:  # It has no `strerror`, which callers report.
        raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock", str(path)) from None


class BoundedFolder:
    """A cache of files with a size limit, which evicts the least recently used.

    Processes may share it. Nothing is flushed to the disk, so check what you read: a loss of power
    can damage the newest files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, name: str, most_bytes: int) -> BinaryIO | None:
        """Opens a file for reading and marks it as used. Evicting it later does not affect this.

        None if it is absent, too large, not a regular file, or another user's.
        """
        try:
            descriptor = os.open(self.path / name, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return None
        with suppress(OSError):
            status = os.fstat(descriptor)
            is_ours = stat.S_ISREG(status.st_mode) and status.st_uid in (os.geteuid(), 0)
            if is_ours and status.st_size <= most_bytes:
                with suppress(OSError):
                    os.utime(descriptor)
                return os.fdopen(descriptor, "rb")
        os.close(descriptor)
        return None

    def read(self, name: str, most_bytes: int) -> bytes | None:
        """The whole content of what `open` gives."""
        if file := self.open(name, most_bytes):
            with suppress(OSError), file:
                return file.read()
        return None

    def write(
        self, name: str, parts: Iterable[bytes | memoryview], size: int, most_bytes: int
    ) -> None:
        """Stores `parts`, whose lengths add up to `size`, unless they alone exceed `most_bytes`.

        They go to an unnamed file without the lock, so a large or killed writer hinders no other.
        Eviction comes last, so a write that fails costs no other file.
        """
        if _on_disk(size) > most_bytes:
            return
        make_folder(self.path)
        if self.path.stat().st_mode & 0o077:
            self.path.chmod(_FOLDER_MODE)
        with tempfile.TemporaryFile(dir=self.path) as file:
            _make_private(file)
            file.writelines(parts)
            file.flush()
            self._add(name, file, most_bytes)

    def _add(self, name: str, file: BinaryIO, most_bytes: int) -> None:
        _remove_if_odd(self.path / _TALLY)
        with locked(self.path / _TALLY) as tally:
            _remove(self.path / _DRAFT)  # A writer that was killed left it.
            _remove_if_odd(self.path / name)
            # The tally goes up first, so a failure leaves it too high, which only hastens a sweep.
            used = _read_count(tally)
            used = _on_disk(file.tell()) + (sum(self._sizes().values()) if used is None else used)
            _write_count(tally, used)
            _give_name(file, self.path / name)
            if used > most_bytes:
                _write_count(tally, self._sweep(name, most_bytes))

    def _sizes(self) -> dict[str, int]:
        """The least recently used first."""
        found = {}
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Without O_TMPFILE, writers' files come and go.
                    found[entry.name] = entry.stat(follow_symlinks=False)
        found.pop(_TALLY, None)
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


def _make_private(file: BinaryIO) -> None:
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(file.fileno(), _FILE_MODE)


def _give_name(file: BinaryIO, path: Path) -> None:
    """Puts an unnamed file at `path`, atomically. The caller holds the folder's lock."""
    draft = path.with_name(_DRAFT)
    try:
        # Only with a `src_dir_fd` does Python call `linkat`, which can follow this link.
        os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
    except OSError:  # The file system has no O_TMPFILE, as NFS has none.
        file.seek(0)
        with replacing(path, draft=_DRAFT) as copy:
            shutil.copyfileobj(file, copy)
    else:
        draft.replace(path)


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
