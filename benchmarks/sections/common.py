"""The settings of a benchmark run, and a model with the answer that it must give."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import suite
from ai_edge_litert.interpreter import OpResolverType
from litert_peer import litert_cpu

import nndriver
from nndriver.cli.files import random_inputs
from nndriver.compiler.executable import describe_model


class WrongOutput(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    models: list[Path]
    speed_models: list[Path]
    image: Path | None
    compute: str
    tuning: Path | None
    scratch: Path
    batches: list[int]
    bandwidth_mib: int
    row_seconds: float

    def use_folders(self, name, *, tuned=False):
        """For backends that start after this. Sections share each model's binaries."""
        empty = self.scratch / "untuned"
        os.environ["NNDRIVER_TUNING_DIR"] = str(self.tuning if tuned and self.tuning else empty)
        os.environ["NNDRIVER_CACHE_DIR"] = str(self.scratch / "cache" / name)

    def open_variants(self, name):
        """Our devices, untuned and, where there is a tuning, tuned."""
        devices = {}
        for variant in ("untuned", "tuned") if self.tuning else ("untuned",):
            self.use_folders(name, tuned=variant == "tuned")
            devices[variant] = nndriver.open(self.compute)
        return devices


class Case:
    """A file, an input, and what LiteRT's reference kernels make of it."""

    def __init__(self, settings, path):
        self.model = nndriver.Model.load(path)
        has_manifest = (path.parent / "manifest.json").exists()
        self._entry = suite.read_manifest(path.parent).get(path.stem, {}) if has_manifest else {}
        wanted, _ = describe_model(self.model)
        image = settings.image or path.parent / "photo_cat.png"
        if suite.takes_photos(wanted) and (settings.image or image.exists()):
            self.inputs = suite.photo_inputs(self._entry, image, wanted)
        else:
            self.inputs = (
                suite.random_inputs(self._entry, 0) if self._entry else random_inputs(wanted)
            )
        answer = settings.scratch / f"{path.stem}.npz"  # The reference kernels take seconds.
        if not answer.exists():
            np.savez(answer, *self._reference_answer(path))
        self.expected = list(np.load(answer).values())

    def check(self, outputs):
        try:
            suite.assert_within_bounds(self._entry, outputs, self.expected)
            if any(each.type == suite.BOX_SELECTION for each in self.model.main.operations):
                suite.assert_same_strong_detections(outputs, self.expected)
        except AssertionError as error:
            raise WrongOutput(str(error)) from None

    def agrees(self, outputs):
        try:
            self.check(outputs)
        except WrongOutput:
            return False
        return True

    def _reference_answer(self, path):
        try:
            return litert_cpu(path, kernels=OpResolverType.BUILTIN_REF)(self.inputs)
        except RuntimeError:  # Some custom operators exist only in XNNPACK.
            return litert_cpu(path)(self.inputs)
