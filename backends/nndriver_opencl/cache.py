"""Keeps on disk what is slow to make. Any entry may be lost or damaged: it is then made again."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_MOST_BYTES = 2**31
_SUFFIX = ".entry"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: bytes | memoryview) -> bytes:
    total = hashlib.sha256()
    for part in parts:
        total.update(len(part).to_bytes(8))
        total.update(part)
    return total.digest()


def write_atomically(path: Path, *parts: bytes | memoryview, durable: bool = False) -> None:
    """Readers see the old file or the new one. Only its owner may read it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(path.suffix + "~", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


class Cache:
    def __init__(self, folder: Path | None, most_bytes: int = _MOST_BYTES) -> None:
        """With no folder, it keeps nothing."""
        self.folder = folder
        self._most_bytes = most_bytes
        self._room = 0  # What may be written before the folder is measured again.

    @classmethod
    def from_environment(cls) -> "Cache":
        folder = os.environ.get("NNDRIVER_CACHE_DIR", platformdirs.user_cache_dir("nndriver"))
        return cls(Path(folder) / "opencl" if folder else None)

    def get(self, key: bytes) -> memoryview | None:
        if self.folder is None:
            return None
        path = self.folder / (key.hex() + _SUFFIX)
        try:
            entry = memoryview(path.read_bytes())
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        content = entry[_CHECKSUM_BYTES:]
        return content if entry[:_CHECKSUM_BYTES] == digest(key, content) else None

    def put(self, key: bytes, content: bytes) -> None:
        """A full or read-only disk costs only time."""
        if self.folder is None or len(content) > self._most_bytes // 2:
            return
        with suppress(OSError):
            write_atomically(self.folder / (key.hex() + _SUFFIX), digest(key, content), content)
            self._room -= len(content)
            if self._room < 0:
                self._drop_the_least_used(self.folder)

    def _drop_the_least_used(self, folder: Path) -> None:
        entries = [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}*")]
        self._room, kept = self._most_bytes // 8, 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            kept += status.st_size
            if kept > self._most_bytes - self._room:
                path.unlink(missing_ok=True)


NO_CACHE = Cache(None)
