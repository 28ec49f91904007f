"""Saves the tensors of each run, for whoever is debugging a client."""

import io
import json
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from nndriver.backend.contract import KernelTime
from nndriver.backend.residency import Resident, on_host
from nndriver.errors import invalid
from nndriver.storage import make_folder, replacing

_log = logging.getLogger(__name__)


class Dumps:
    def __init__(self, folder: Path, profile: bool) -> None:
        try:
            make_folder(folder)
        except OSError as error:
            raise invalid(f"cannot keep dumps in {folder}: {error.strerror}") from None
        self._folder = folder
        # Each worker counts models from 1, and must not overwrite what led to another's crash.
        self._worker = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{os.getpid()}"
        self.profile = profile

    def save(self, prefix: str, tensors: Sequence[Resident | None]) -> None:
        for position, tensor in enumerate(tensors):
            if tensor is not None:
                array, content = on_host(tensor), io.BytesIO()
                plain = array.astype(bytes) if array.dtype.hasobject else array
                np.save(content, plain, allow_pickle=False)
                self._write(f"{prefix}_{position}.npy", content.getbuffer())

    def save_profile(self, prefix: str, kernels: Sequence[KernelTime]) -> None:
        self._write(f"{prefix}_profile.json", json.dumps([*map(asdict, kernels)]).encode())

    def _write(self, name: str, content: bytes | memoryview) -> None:
        """A full disk does not fail a run."""
        path = self._folder / f"{self._worker}-{name}"
        try:
            with replacing(path) as file:
                file.write(content)
        except OSError as error:
            _log.warning("cannot write %s: %s", path, error.strerror)
