"""Saves the tensors of each run, for whoever is debugging a client."""

import io
import json
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path

import numpy as np

from nndriver.backend.residency import Resident, on_host
from nndriver.compiler.context import RunContext, Stopwatch
from nndriver.errors import invalid
from nndriver.storage import make_folder, replacing

_log = logging.getLogger(__name__)


class DumpFolder:
    def __init__(self, folder: Path, profile: bool) -> None:
        """`profile` adds the time of each kernel."""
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
                self.write(f"{prefix}_{position}.npy", content.getbuffer())

    def write(self, name: str, content: bytes | memoryview) -> None:
        """A full disk does not fail a run."""
        path = self._folder / f"{self._worker}-{name}"
        try:
            with replacing(path) as file:
                file.write(content)
        except OSError as error:
            _log.warning("cannot write %s: %s", path, error.strerror)


class Dumps:
    """Of one model. Inputs are saved before the run, so those of a run that fails are there too."""

    def __init__(self, folder: DumpFolder, model_number: int) -> None:
        self._folder, self._model_number, self._runs = folder, model_number, count(1)

    def begin(self, inputs: Sequence[Resident | None], context: RunContext) -> str:
        """Gives the start of the names of this run's files."""
        prefix = f"{self._model_number}_{next(self._runs)}"
        self._folder.save(f"{prefix}_input", inputs)
        if self._folder.profile:
            context.stopwatch = Stopwatch(per_kernel=True)
        return prefix

    def end(self, prefix: str, outputs: Sequence[Resident], context: RunContext) -> None:
        self._folder.save(f"{prefix}_output", outputs)
        if self._folder.profile and context.stopwatch:
            kernels = [*map(asdict, context.stopwatch.kernels)]
            self._folder.write(f"{prefix}_profile.json", json.dumps(kernels).encode())
