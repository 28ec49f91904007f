"""The weight store: one packed copy of each weight on a device, shared by every plan that uses it.

A backend gives the store its way to allocate and write device memory, and its packed layouts.
"""

import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from nndriver.budget import Charge, check_room
from nndriver.model.content import SealedBytes, memory_behind
from nndriver.model.types import Array

PIECE_BYTES = 2**22
"""Weights are packed and uploaded in pieces of about this size, so the host never holds a model."""
_BLOCK_BYTES = 2**23
"""Smaller weights share allocations of at most this size, since drivers are slow to make them."""
_LEAST_THREADED_BYTES, _HASHED_BYTES_PER_THREAD, _MOST_HASHING_THREADS = 2**16, 2**22, 8
_SUBJECT = "the weights"

_Buffer = TypeVar("_Buffer")


class Packing(Hashable, Protocol):
    """A layout of a weight on a device. Equal packings make equal bytes from equal weights."""

    @property
    def nbytes(self) -> int:
        """The size of the packed weight."""

    def pack(self, data: Array) -> Iterator[Array]:
        """The packed weight in order, as contiguous pieces."""


@dataclass(frozen=True)
class Verbatim:
    """The packing that leaves a constant in row-major order."""

    nbytes: int

    def pack(self, data: Array) -> Iterator[Array]:
        return contiguous_pieces(data)


class Block(Generic[_Buffer]):
    """One allocation on the device. It is freed, with its weights, when nothing refers to it."""

    def __init__(self, size: int, allocate: Callable[[int], _Buffer]) -> None:
        self._charge = Charge(size, _SUBJECT)
        self.size = size
        self.buffer = allocate(size)
        self.offsets: dict[Hashable, int] = {}


class StoredWeight(NamedTuple, Generic[_Buffer]):
    """Where a packed weight lies. Hold this for as long as kernels may read it."""

    block: Block[_Buffer]
    offset: int


class WeightStore(Generic[_Buffer]):
    """The packed weights of one device, by content and packing. It charges their memory."""

    def __init__(
        self,
        allocate: Callable[[int], _Buffer],
        write: Callable[[_Buffer, int, Array], None],
        alignment: int,
    ) -> None:
        """`write` copies an array to an offset in a buffer, and returns once it is there."""
        self._allocate, self._write, self._alignment = allocate, write, alignment
        self._blocks = weakref.WeakValueDictionary[Hashable, Block[_Buffer]]()
        self._filling = threading.Lock()

    def load(self, weights: Sequence[tuple[Array, Packing]]) -> list[StoredWeight[_Buffer]]:
        """Finds each weight, and packs and uploads only those that the store lacks."""
        digests = zip(content_digests([data for data, _ in weights]), weights, strict=True)
        keys = [(digest, data.dtype.str, packing) for digest, (data, packing) in digests]
        wanted: dict[Hashable, tuple[Array, Packing]] = dict(zip(keys, weights, strict=True))
        found = self._find(list(wanted))
        missing = {key: self._size(each[1]) for key, each in wanted.items() if key not in found}
        check_room(sum(missing.values()), _SUBJECT)
        for together in _share_blocks(missing):
            # For one block at a time, so that a small model does not wait for all of a large one.
            with self._filling:
                found |= self._find(together)  # Another thread may have loaded them meanwhile.
                if new := {key: wanted[key] for key in together if key not in found}:
                    found |= dict.fromkeys(new, self._fill(new))
        return [StoredWeight(found[key], found[key].offsets[key]) for key in keys]

    def _find(self, keys: list[Hashable]) -> dict[Hashable, Block[_Buffer]]:
        return {key: block for key in keys if (block := self._blocks.get(key))}

    def _size(self, packing: Packing) -> int:
        return -(-packing.nbytes // self._alignment) * self._alignment

    def _fill(self, weights: dict[Hashable, tuple[Array, Packing]]) -> Block[_Buffer]:
        block = Block(sum(self._size(packing) for _, packing in weights.values()), self._allocate)
        start = 0
        for key, (data, packing) in weights.items():
            offset = block.offsets[key] = start
            for piece in packing.pack(data):
                self._write(block.buffer, offset, piece)
                offset += piece.nbytes
            assert offset == start + packing.nbytes, "part of a weight was left unwritten"
            start += self._size(packing)
        self._blocks.update(dict.fromkeys(weights, block))  # Only once it is whole.
        return block


def _share_blocks(sizes: dict[Hashable, int]) -> Iterator[list[Hashable]]:
    """The keys for each new block. A large weight is alone, and so is freed with its last user."""
    shared: list[Hashable] = []
    used = 0
    for key, size in sizes.items():
        if size >= _BLOCK_BYTES // 4:
            yield [key]
            continue
        if used + size > _BLOCK_BYTES:
            yield shared
            shared, used = [], 0
        shared.append(key)
        used += size
    if shared:
        yield shared


def contiguous_pieces(array: Array) -> Iterator[Array]:
    """The elements in row-major order, as flat arrays. Only a strided array's are copies."""
    if array.nbytes <= PIECE_BYTES:
        yield np.ascontiguousarray(array).reshape(-1)
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = PIECE_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from contiguous_pieces(array[start : start + rows] if rows else array[start])


_digests: dict[int, dict[Hashable, bytes]] = {}
"""By the id of the object that owns the memory, and then by the view of it."""


def content_digest(constant: Array) -> bytes:
    """The SHA-256 of its elements. Constants never change, so each is read only once."""
    known, view = _place_of_digest(constant)
    if view not in known:
        total = hashlib.sha256()
        for piece in contiguous_pieces(constant):
            total.update(piece.view(np.uint8).data)
        known[view] = total.digest()
    return known[view]


def content_digests(constants: Sequence[Array]) -> list[bytes]:
    """Each one's `content_digest`. The large ones are read on several cores."""
    unknown = {}
    for each in constants:
        if each.nbytes >= _LEAST_THREADED_BYTES:
            known, view = _place_of_digest(each)
            if view not in known:
                unknown[view] = each
    large = sorted(unknown.values(), key=lambda each: -each.nbytes)
    worth = sum(each.nbytes for each in large) // _HASHED_BYTES_PER_THREAD
    if (threads := min(worth, len(os.sched_getaffinity(0)), _MOST_HASHING_THREADS)) > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(content_digest, large))
    return [*map(content_digest, constants)]


def _place_of_digest(constant: Array) -> tuple[dict[Hashable, bytes], Hashable]:
    owner = _owner(constant)
    known = _digests.get(id(owner))
    if known is None:
        weakref.finalize(owner, _digests.pop, id(owner), None).atexit = False
        known = _digests[id(owner)] = {}
    return known, (constant.ctypes.data, constant.shape, constant.strides, constant.itemsize)


def _owner(array: Array) -> object:
    """What keeps the array's memory alive and unchanged: a model's mapping, or another array."""
    if isinstance(content := memory_behind(array), SealedBytes):
        return content
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
