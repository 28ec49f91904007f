"""What passes to and from a child that runs LiteRT: a header in JSON, then the arrays' bytes."""

import json
import socket
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nndriver.model.structure import check_size
from nndriver.model.types import Array

Header = dict[str, Any]
"""A file descriptor under the key "descriptor" is passed to the receiver, who must close it."""
Waiting = Callable[[], None]
"""Called whenever the socket times out. It raises to give up."""

_LENGTH_BYTES = 8
_JOINED_BYTES = 2**16


def send(peer: socket.socket, header: Header, arrays: Sequence[Array], waiting: Waiting) -> None:
    layouts = [
        (each.dtype.str, each.shape, [s.decode("latin-1") for s in each.flat])
        if each.dtype.hasobject
        else (each.dtype.str, each.shape, None)
        for each in arrays
    ]
    text = json.dumps((header, layouts)).encode()
    parts = [memoryview(len(text).to_bytes(_LENGTH_BYTES) + text)]
    parts += [_bytes_of(np.ascontiguousarray(x)) for x in arrays if not x.dtype.hasobject]
    if sum(map(len, parts)) < _JOINED_BYTES:
        parts = [memoryview(b"".join(parts))]
    for part in parts:
        _move(peer.send, part, waiting)
    if (descriptor := header.get("descriptor")) is not None:
        _move(lambda byte: socket.send_fds(peer, [byte], [descriptor]), memoryview(b"d"), waiting)


def receive(peer: socket.socket, waiting: Waiting, *, checked: bool) -> tuple[Header, list[Array]]:
    """With `checked`, an array that is over the limit `tensor_bytes` is refused unread."""

    def read(size: int) -> bytearray:
        _move(peer.recv_into, memoryview(content := bytearray(size)), waiting)
        return content

    header, layouts = json.loads(read(int.from_bytes(read(_LENGTH_BYTES))))
    arrays = []
    for dtype, shape, strings in layouts:
        if checked:
            check_size(shape, np.dtype(dtype).itemsize)
        arrays.append(array := np.zeros(shape, dtype))
        if array.dtype.hasobject:
            array.reshape(-1)[:] = [each.encode("latin-1") for each in strings]
        else:
            _move(peer.recv_into, _bytes_of(array), waiting)
    if "descriptor" in header:
        (header["descriptor"],) = socket.recv_fds(peer, 1, 1)[1]
    return header, arrays


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _move(step: Callable[[memoryview], int], rest: memoryview, waiting: Waiting) -> None:
    while rest:
        try:
            count = step(rest)
        except TimeoutError:
            waiting()
            continue
        if not count:
            raise EOFError
        rest = rest[count:]
