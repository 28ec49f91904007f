"""The messages of Frigate's plug-in: a JSON header, and for some a second part of bytes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import rapidjson

from nndriver.errors import invalid, require
from nndriver.model.types import Array, shape_text
from nndriver.server.frontends.json_documents import field, parse_object

ROWS = 20
"""Of an answer to a frame. Each is class, score, ymin, xmin, ymax, xmax, as float32."""
NO_DETECTIONS = np.zeros((ROWS, 6), np.float32).tobytes()
"""Also the answer to a frame that fails, since the protocol has no errors."""

_MAX_HEADER_BYTES = 4096
_DTYPES = ("uint8", "float32")


class ModelQuery(NamedTuple):
    """Asks whether the service has a model. If not, Frigate sends it."""

    name: str

    @staticmethod
    def answer(*, is_available: bool, is_loaded: bool) -> bytes:
        fields = {"model_available": is_available, "model_loaded": is_loaded}
        return rapidjson.dumps(fields).encode()

    def failure(self) -> bytes:
        return self.answer(is_available=True, is_loaded=False)


class ModelUpload(NamedTuple):
    name: str
    content: memoryview

    @staticmethod
    def answer(*, is_loaded: bool) -> bytes:
        return rapidjson.dumps({"model_saved": is_loaded, "model_loaded": is_loaded}).encode()

    def failure(self) -> bytes:
        return self.answer(is_loaded=False)


class Frame(NamedTuple):
    """One region of a camera's picture, to find objects in. It names no model."""

    pixels: Array
    model_type: str

    def failure(self) -> bytes:
        return NO_DETECTIONS


def parse(parts: Sequence[memoryview]) -> ModelQuery | ModelUpload | Frame:
    """What is wrong with a model's name or content is left to its loading, which can answer it."""
    require(1 <= len(parts) <= 2, f"a message has one or two parts, not {len(parts)}")
    require(len(parts[0]) <= _MAX_HEADER_BYTES, f"the header is over {_MAX_HEADER_BYTES} bytes")
    header, content = parse_object(parts[0]), parts[1] if parts[1:] else memoryview(b"")
    name = given if isinstance(given := header.get("model_name"), str) else ""
    if header.get("model_request"):
        return ModelQuery(name)
    if header.get("model_data"):
        return ModelUpload(name, content)
    shape, dtype = field(header, "shape", list), field(header, "dtype", str)
    require(
        len(shape) == 4 and all(type(each) is int and 0 < each < 2**31 for each in shape),
        "'shape' must be four positive integers",
    )
    require(dtype in _DTYPES, f"'dtype' must be {' or '.join(_DTYPES)}, not {dtype[:40]!r}")
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if len(content) != size:
        raise invalid(f"{dtype} {shape_text(tuple(shape))} takes {size} bytes, not {len(content)}")
    # The first version of the plug-in sends no type, and ssd is Frigate's default.
    return Frame(np.ndarray(shape, dtype, content), field(header, "model_type", str, "ssd"))
