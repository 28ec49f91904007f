"""Reads each run's outputs as one kind of result."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from nndriver.decoding.values import dequantized
from nndriver.errors import DriverError, located, require
from nndriver.interface import TensorInfo
from nndriver.model.types import Array, shape_text
from nndriver.tools.inputs.samples import Sample
from nndriver.tools.results.classes import read_classes
from nndriver.tools.results.detections import LAYOUTS, read_detections
from nndriver.tools.results.kind import Kind
from nndriver.tools.results.landmarks import read_landmarks
from nndriver.tools.results.masks import read_image, read_mask
from nndriver.tools.results.recognition import possible_kinds
from nndriver.tools.results.result import Reading, Result
from nndriver.tools.results.tensors import Anomaly, Tensors

_READERS: dict[Kind, Callable[[Sequence[Array], Sample, Reading], Result]] = {
    Kind.CLASSES: read_classes,
    Kind.MASK: read_mask,
    Kind.LANDMARKS: read_landmarks,
    Kind.IMAGE: read_image,
    **{kind: partial(read_detections, kind) for kind in (*LAYOUTS, Kind.ANCHORS)},
}


class ResultReader:
    """Unless the user has named the kind, the first run decides it."""

    def __init__(
        self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], reading: Reading
    ) -> None:
        self._inputs, self._outputs, self.reading = inputs, outputs, reading
        self.kind = reading.kind
        self.doubt = ""
        """Why outputs that may have a meaning are left as numbers."""

    def read(self, outputs: Sequence[Array], sample: Sample) -> Result:
        with np.errstate(all="ignore"):
            if self.kind is None:
                self.kind = self._decide(outputs, sample)
            return self._read_as(self.kind, outputs, sample)

    def _decide(self, outputs: Sequence[Array], sample: Sample) -> Kind:
        if not outputs or any(each.dtype.kind not in "fiu" for each in outputs):
            return Kind.RAW
        kinds = possible_kinds(self._real(outputs), sample, self.reading)
        if len(kinds) > 1:
            shapes = ", ".join(shape_text(each.shape) for each in outputs)
            self.doubt = (
                f"outputs of {shapes} are ambiguous: choose --kind {' or --kind '.join(kinds)}"
            )
        elif kinds:
            try:
                self._read_as(kinds[0], outputs, sample)
                return kinds[0]
            except DriverError as error:
                self.doubt = error.message
        return Kind.RAW

    def _read_as(self, kind: Kind, outputs: Sequence[Array], sample: Sample) -> Result:
        if kind is Kind.RAW:
            return Tensors(outputs)
        with located(f"reading the outputs as --kind {kind}"):
            real = self._real(outputs)
            if kind is not Kind.ANOMALY:
                return _READERS[kind](real, sample, self.reading)
            is_alike = sample.arrays and real[0].shape == sample.arrays[0].shape
            require(is_alike, "the output does not have the shape of the input")
            given = dequantized(sample.arrays[0], self._inputs[0])
            return Anomaly(float(np.mean((real[0] - given) ** 2)))

    def _real(self, outputs: Sequence[Array]) -> list[Array]:
        """Plain integers stay, since they are classes and not scores."""
        return [
            array if array.dtype.kind in "iu" and not info.scale else dequantized(array, info)
            for array, info in zip(outputs, self._outputs, strict=True)
        ]
