"""Which models detectors have announced on an endpoint, kept on disk for the next worker."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cattrs import BaseValidationError
from cattrs.preconf.json import make_converter

from nndriver.storage import BoundedFolder

MOST_MODELS = 8
_FOLDER_BYTES = 2**20

_json = make_converter()
_log = logging.getLogger(__name__)


class Choice(NamedTuple):
    """A named model, or the key of an uploaded one."""

    text: str
    is_upload: bool


class History:
    """Its methods use the disk. Without a store, it lasts only as long as the worker."""

    def __init__(self, store: Path | None, endpoint: str) -> None:
        self._folder = BoundedFolder(store / "frigate") if store else None
        self._name = hashlib.sha256(os.fsencode(endpoint)).hexdigest()
        self.choices = self._read()
        """The latest last."""

    def add(self, choice: Choice) -> None:
        if self.choices[-1:] == [choice]:
            return
        # Replicas may share the store, and use the same endpoint.
        others = dict.fromkeys(each for each in (*self._read(), *self.choices) if each != choice)
        self.choices = [*others, choice][-MOST_MODELS:]
        if self._folder:
            content = _json.dumps(self.choices, list[Choice]).encode()
            try:
                self._folder.write(self._name, [content], len(content), _FOLDER_BYTES)
            except OSError as error:
                _log.warning("cannot write to %s: %s", self._folder.path, error.strerror)

    def _read(self) -> list[Choice]:
        if self._folder and (content := self._folder.read(self._name, _FOLDER_BYTES)):
            with suppress(ValueError, TypeError, BaseValidationError):
                return _json.loads(content, list[Choice])
        return []
