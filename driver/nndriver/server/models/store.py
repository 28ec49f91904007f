"""Uploaded models on disk, each in a file that is named by the SHA-256 of its content."""

import hashlib
import logging
from pathlib import Path

from nndriver import limits
from nndriver.storage import BoundedFolder

_FORMAT = "v1"

_log = logging.getLogger(__name__)


class Store:
    """Several services may share a folder. Failing to keep a model never fails a call."""

    def __init__(self, folder: Path) -> None:
        self._folder = BoundedFolder(folder / _FORMAT)

    def get(self, digest: bytes) -> bytes | None:
        content = self._folder.read(digest.hex(), limits.active.store_bytes)
        if content is not None and hashlib.sha256(content).digest() != digest:
            _log.warning("%s is damaged until it is sent again", self._folder.path / digest.hex())
            return None
        return content

    def put(self, digest: bytes, content: bytes) -> None:
        if self._folder.read(digest.hex(), len(content)) == content:
            return
        try:
            self._folder.write(digest.hex(), [content], len(content), limits.active.store_bytes)
        except OSError as error:
            _log.warning("cannot keep a model in %s: %s", self._folder.path, error.strerror)
