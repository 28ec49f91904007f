"""Keeps on disk what is slow to make. Any entry may be lost or damaged: it is then made again."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import platformdirs
import pyopencl

from nndriver.storage import BoundedFolder

_MOST_BYTES = 2**31
_SUFFIX = ".entry"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: bytes | memoryview) -> bytes:
    total = hashlib.sha256()
    for part in parts:
        total.update(len(part).to_bytes(8))
        total.update(part)
    return total.digest()


class Cache:
    """Entries by key, each with a checksum, in a folder of bounded size."""

    def __init__(self, folder: Path | None, most_bytes: int = _MOST_BYTES) -> None:
        """With no folder, it keeps nothing."""
        self.folder = None if folder is None else BoundedFolder(folder)
        self._most_bytes = most_bytes

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Cache":
        folder = environment.get("NNDRIVER_CACHE_DIR", platformdirs.user_cache_dir("nndriver"))
        return cls(Path(folder) / "opencl" if folder else None)

    def get(self, key: bytes) -> memoryview | None:
        entry = self.folder and self.folder.read(key.hex() + _SUFFIX, self._most_bytes)
        if not entry:
            return None
        content = memoryview(entry)[_CHECKSUM_BYTES:]
        return content if entry[:_CHECKSUM_BYTES] == digest(key, content) else None

    def put(self, key: bytes, content: bytes) -> None:
        """A full or read-only disk costs only time."""
        if self.folder is None or len(content) > self._most_bytes // 2:
            return
        with suppress(OSError):
            parts = digest(key, content), content
            self.folder.write(key.hex() + _SUFFIX, parts, sum(map(len, parts)), self._most_bytes)


def _keep_pyopencl_off_the_disk() -> None:
    """Its own caches are pickles that others can read, and a damaged one fails every kernel.

    Without them it writes and keeps a Python module for each kernel object, so those are shared.
    """
    os.environ["PYOPENCL_NO_CACHE"] = "1"  # For build workers.
    pyopencl._PYOPENCL_NO_CACHE = True
    invoker: Any = import_module("pyopencl.invoker")  # Only now: importing it makes a folder.
    write_module = invoker._generate_enqueue_and_set_args_module
    invoker._generate_enqueue_and_set_args_module = cache(write_module)


NO_CACHE = Cache(None)
_keep_pyopencl_off_the_disk()
