"""Uploaded models on disk, each in a file that is named by the SHA-256 of its content."""

import fcntl
import hashlib
import logging
import os
import threading
from contextlib import suppress
from pathlib import Path

from nndriver import limits

_FORMAT = "v1"
_BLOCK_BYTES = 4096
_SPARE_SHARE = 8  # A sweep frees this fraction as well, so that sweeps are rare.

_log = logging.getLogger(__name__)


class Store:
    """Several services may share a folder. Failing to keep a model never fails a call."""

    def __init__(self, folder: Path) -> None:
        self._root, self._folder = folder, folder / _FORMAT
        self._lock = threading.Lock()
        self._room = 0
        """What may be added before the folder is counted again."""

    def get(self, digest: bytes) -> bytes | None:
        path = self._folder / digest.hex()
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if hashlib.sha256(content).digest() != digest:
            _log.warning("removing the damaged %s", path)
            with suppress(OSError):
                path.unlink()
            return None
        with suppress(OSError):
            os.utime(path)
        return content

    def put(self, digest: bytes, content: bytes) -> None:
        path, size = self._folder / digest.hex(), _on_disk(len(content))
        if size > limits.active.store_bytes:
            return
        try:
            with self._lock:
                if path.exists() and path.stat().st_size == len(content):
                    return os.utime(path)
                for folder in (self._root, self._folder):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._write(path, content)
        except OSError as error:
            _log.warning("cannot keep a model in %s: %s", self._folder, error.strerror)

    def _write(self, path: Path, content: bytes) -> None:
        """One writer at a time, so there is one draft, and the next overwrites a killed one's."""
        draft, folder = self._folder / "draft", os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            with open(draft, "wb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
                file.write(content)
            draft.replace(path)
            self._room -= _on_disk(len(content))
            if self._room < 0:  # Only now, so that a write which fails costs no other model.
                self._sweep(path)
        finally:
            draft.unlink(missing_ok=True)
            os.close(folder)

    def _sweep(self, newest: Path) -> None:
        most, files = limits.active.store_bytes, [(x.stat(), x) for x in self._folder.iterdir()]
        used = sum(_on_disk(status.st_size) for status, _ in files)
        goal = most if used <= most else most - most // _SPARE_SHARE
        for status, path in sorted(files, key=lambda each: each[0].st_mtime_ns):
            if used > goal and path != newest:
                path.unlink(missing_ok=True)
                used -= _on_disk(status.st_size)
        self._room = min(most - used, most // _SPARE_SHARE)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
