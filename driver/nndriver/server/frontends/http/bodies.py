"""Reads a request's body within the limits, and handles compression in both directions."""

import re
import zlib
from collections.abc import Hashable
from functools import lru_cache
from http import HTTPStatus

from aiohttp import HttpVersion11, hdrs, web
from aiohttp.http import HttpProcessingError

from nndriver import budget, limits
from nndriver.errors import ErrorStatus, OverLimit, invalid, require
from nndriver.server.frontends.http.errors import HttpError
from nndriver.server.frontends.http.offloading import offload
from nndriver.server.settings import ENVELOPE_BYTES, largest_message

SMALL_BYTES = ENVELOPE_BYTES
"""A body up to this size is within any limit, and is held so briefly that it is not charged."""

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_ZERO_WEIGHT = re.compile(r"\s*q=0(\.0*)?\s*")


async def read_body(request: web.BaseRequest, client: Hashable) -> bytes:
    """Decompressed. One that states too large a size is refused before any of it is read."""
    headers = request.headers
    if (stated := request.content_length or 0) > SMALL_BYTES:
        _check_size(stated)
    encoding = headers.get(hdrs.CONTENT_ENCODING, "identity").lower()
    if encoding != "identity" and encoding not in _WINDOW_BITS:
        message = f"Content-Encoding must be gzip or deflate, not {encoding[:40]!r}"
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    if headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body, content = _Body(client), request.content
    try:
        while not content.at_eof():
            body.append((await content.readchunk())[0])
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise invalid("the body is cut short, or its chunks are malformed") from None
    if encoding != "identity":
        # Always on a thread, since a small body may expand a thousand times.
        body = await offload(SMALL_BYTES, _decompress, body, encoding, _Body(client))
    if body.size > SMALL_BYTES:
        return await offload(body.size, body.join)
    return body.join()


@lru_cache(maxsize=64)
def accepted_encoding(accept_encoding: str) -> str | None:
    """The first that a client's Accept-Encoding lists and the service has."""
    for choice in accept_encoding.lower().split(","):
        name, _, weight = choice.partition(";")
        if name.strip() in _WINDOW_BITS and not _ZERO_WEIGHT.fullmatch(weight):
            return name.strip()
    return None


def compress(body: bytes, encoding: str) -> bytes:
    return zlib.compress(body, zlib.Z_BEST_SPEED, _WINDOW_BITS[encoding])


class _Body:
    """The pieces of a body, which count towards the limits as they arrive."""

    def __init__(self, client: Hashable) -> None:
        self._client = client
        self._pieces: list[bytes] = []
        self._charge: budget.Charge | None = None
        self.size = 0

    def append(self, piece: bytes) -> None:
        self.size += len(piece)
        if self.size > SMALL_BYTES:
            _check_size(self.size)
            self._charge = self._charge or budget.Charge(account=budget.Account(0, self._client))
            self._charge.resize(self.size, "the request's body")
        self._pieces.append(piece)

    def join(self) -> bytes:
        """It copies nothing if the body came in one piece."""
        return b"".join(self._pieces)


def _decompress(compressed: _Body, encoding: str, body: _Body) -> _Body:
    stream, content = zlib.decompressobj(_WINDOW_BITS[encoding]), memoryview(compressed.join())
    try:
        for start in range(0, len(content), SMALL_BYTES):
            rest: bytes | memoryview = content[start : start + SMALL_BYTES]
            while piece := stream.decompress(rest, SMALL_BYTES):
                body.append(piece)
                rest = b"" if stream.eof else stream.unconsumed_tail
            require(not stream.unused_data, f"the body goes on after its {encoding} stream")
    except zlib.error as error:
        raise invalid(f"the body is not valid {encoding}: {error}") from None
    require(stream.eof, f"the body's {encoding} stream is cut short")
    return body


def _check_size(size: int) -> None:
    if size > (most := min(limits.active.request_bytes + ENVELOPE_BYTES, largest_message())):
        raise OverLimit(
            ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
            f"the body is over {most} bytes, the most that the service's limits allow",
        )
