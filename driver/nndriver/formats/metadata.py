"""What a .tflite file's TFLITE_METADATA says about preparing its input and reading its outputs.

LiteRT's package has no reader for this flatbuffer. The numbers here are the positions of fields in
TFLite Support's metadata_schema.fbs, and in MediaPipe's object_detector_metadata_schema.fbs.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nndriver.errors import DriverError, require
from nndriver.formats.labels import Warn
from nndriver.formats.model import Model, TfliteSource
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import TfliteFile, reporting_damage, text
from nndriver.model.types import Array

_AUDIO_PROPERTIES = 4
_NORMALIZATION, _THRESHOLDING = 1, 3
_LABEL_FILE_TYPES = (2, 3)


@dataclass(frozen=True)
class Anchors:
    """The boxes that a detector's outputs are offsets from."""

    boxes: Array
    """Rows of centre x and y, width and height, as fractions of the frame."""
    scales: tuple[float, ...]
    """What the offsets of x, y, width and height are divided by."""
    is_x_first: bool
    has_log_sizes: bool
    has_logits: bool


@dataclass(frozen=True)
class Metadata:
    """Of the first subgraph, and its first input."""

    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and the standard deviation of pixels from 0 to 255, for all channels or for each."""
    sample_rate: int | None = None
    channels: int | None = None
    label_files: tuple[str, ...] = ()
    min_score: float | None = None
    anchors: Anchors | None = None


class _Table:
    """A flatbuffer's table. An absent field reads as 0, or as empty."""

    def __init__(self, data: bytes, reference: int = 0) -> None:
        self._data = data
        self._start = self._follow(reference)

    def number(self, field: int, code: str) -> Any:
        return self._read(at, code) if (at := self._find(field)) else 0

    def vector(self, field: int, code: str) -> Array:
        start, count = self._extent(field)
        return np.frombuffer(self._data, f"<{code}", count, start)

    def string(self, field: int) -> str:
        return text(self.vector(field, "B").tobytes())

    def table(self, field: int) -> Self | None:
        return type(self)(self._data, at) if (at := self._find(field)) else None

    def tables(self, field: int) -> Iterator[Self]:
        start, count = self._extent(field)
        return (type(self)(self._data, start + 4 * each) for each in range(count))

    def union(self, kind: int) -> Self | None:
        """The value of a union that is the first field, if it is of this kind."""
        return self.table(1) if self.number(0, "B") == kind else None

    def _read(self, at: int, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, at)[0]

    def _follow(self, at: int) -> int:
        return int(at + self._read(at, "I"))

    def _find(self, field: int) -> int:
        vtable, entry = self._start - self._read(self._start, "i"), 4 + 2 * field
        offset = self._read(vtable + entry, "H") if entry < self._read(vtable, "H") else 0
        return int(offset and self._start + offset)

    def _extent(self, field: int) -> tuple[int, int]:
        if not (at := self._find(field)):
            return 0, 0
        return self._follow(at) + 4, self._read(self._follow(at), "I")


def read_metadata(model: Model, warn: Warn) -> Metadata:
    """Damaged metadata counts as none, since the model itself may be whole."""
    if not isinstance(model.source, TfliteSource):
        return Metadata()
    try:
        with reporting_damage():
            file = TfliteFile(model.source.content, shared=True)
            signature = model.source.signature
            if signature is not None and file.signatures[signature].subgraph:
                return Metadata()
            for entry in file.root.metadata or ():
                if entry.name == b"TFLITE_METADATA":
                    holder = schema.TensorT()  # Metadata is stored as a tensor's value is.
                    holder.buffer = entry.buffer
                    for subgraph in _Table(bytes(file.stored_bytes(holder))).tables(3):
                        return _of_subgraph(subgraph)
    except DriverError as error:
        warn(f"the model's metadata is ignored: {error.message}")
    return Metadata()


def _of_subgraph(subgraph: _Table) -> Metadata:
    first, outputs = next(subgraph.tables(2), None), [*subgraph.tables(3)]
    content = first and first.table(3)
    audio = content and content.union(_AUDIO_PROPERTIES)
    scaling = first and _process_unit(first, _NORMALIZATION)
    thresholds = filter(None, (_process_unit(each, _THRESHOLDING) for each in outputs))
    files = [file for each in outputs for file in each.tables(6)]
    detectors = (x for x in subgraph.tables(9) if x.string(0) == "DETECTOR_METADATA")
    return Metadata(
        _normalization(scaling) if scaling else None,
        (audio and audio.number(0, "I")) or None,
        (audio and audio.number(1, "I")) or None,
        tuple(each.string(0) for each in files if each.number(2, "b") in _LABEL_FILE_TYPES),
        next((each.number(0, "f") for each in thresholds), None),
        next((_anchors(_Table(each.vector(1, "B").tobytes())) for each in detectors), None),
    )


def _process_unit(tensor: _Table, kind: int) -> _Table | None:
    return next(filter(None, (unit.union(kind) for unit in tensor.tables(4))), None)


def _normalization(options: _Table) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean, deviation = options.vector(0, "f"), options.vector(1, "f")
    is_usable = mean.size and deviation.size and deviation.all()
    require(is_usable and np.isfinite([*mean, *deviation]).all(), "its normalization is not usable")
    return tuple(mean.tolist()), tuple(deviation.tolist())


def _anchors(detector: _Table) -> Anchors | None:
    options, decoding = detector.table(1), detector.table(2)
    fixed = options and options.table(0)
    if not (fixed and decoding):
        return None
    boxes = [[each.number(field, "f") for field in range(4)] for each in fixed.tables(0)]
    return Anchors(
        np.array(boxes, np.float32).reshape(-1, 4),
        tuple(decoding.number(field, "f") for field in range(6, 10)),
        is_x_first=False,
        has_log_sizes=decoding.number(10, "?"),
        has_logits=decoding.number(11, "?"),
    )
