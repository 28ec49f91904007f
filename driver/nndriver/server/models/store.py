"""Uploaded models on disk, each in a file that is named by the SHA-256 of its content."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from nndriver import limits
from nndriver.storage import BoundedFolder
from nndriver.transport.uploads import Upload

_FORMAT = "v1"

_log = logging.getLogger(__name__)


class Store:
    """Several services may share a folder. Failing to keep a model never fails a call."""

    def __init__(self, folder: Path) -> None:
        self._folder = BoundedFolder(folder / _FORMAT)

    def get(self, digest: bytes) -> Upload | None:
        file = self._folder.open(digest.hex(), limits.active.store_bytes)
        if file is None:
            return None
        with file, suppress(ValueError, OSError):
            if (upload := Upload.read(file)).digest == digest:
                return upload
        _log.warning("%s is damaged until it is sent again", self._folder.path / digest.hex())
        return None

    def put(self, upload: Upload) -> None:
        name, pieces = upload.digest.hex(), upload.pieces()
        size = sum(map(len, pieces))
        try:
            if file := self._folder.open(name, size):
                with file:
                    if hashlib.file_digest(file, "sha256").digest() == upload.digest:  # type: ignore[call-overload]
                        return
            self._folder.write(name, pieces, size, limits.active.store_bytes)
        except OSError as error:
            _log.warning("cannot keep a model in %s: %s", self._folder.path, error.strerror)
