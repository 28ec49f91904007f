"""Saves the tensors of each run, for whoever is debugging a client."""

import io
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO

import numpy as np

from nndriver.errors import invalid
from nndriver.runtime.backend import KernelTime
from nndriver.runtime.resident import Resident, on_host

_log = logging.getLogger(__name__)


class Dumps:
    def __init__(self, folder: Path, profile: bool) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise invalid(f"cannot keep dumps in {folder}: {error.strerror}") from None
        self._folder = folder
        self.profile = profile

    def save(self, prefix: str, tensors: Sequence[Resident | None]) -> None:
        for position, tensor in enumerate(tensors):
            if tensor is not None:
                array = on_host(tensor)
                with self._file(f"{prefix}_{position}.npy") as file:
                    plain = array.astype(bytes) if array.dtype.hasobject else array
                    np.save(file, plain, allow_pickle=False)

    def save_profile(self, prefix: str, kernels: Sequence[KernelTime]) -> None:
        with self._file(f"{prefix}_profile.json") as file:
            file.write(json.dumps([*map(asdict, kernels)]).encode())

    @contextmanager
    def _file(self, name: str) -> Iterator[IO[bytes]]:
        """A full disk does not fail a run."""
        path, content = self._folder / name, io.BytesIO()
        yield content
        try:
            path.unlink(missing_ok=True)  # So that neither its mode nor a link carries over.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content.getbuffer())
        except OSError as error:
            _log.warning("cannot write %s: %s", path, error.strerror)
