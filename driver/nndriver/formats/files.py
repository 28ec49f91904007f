"""Reads a model file into content, so that later changes to the file do not reach the model."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from weakref import WeakValueDictionary

from nndriver.budget import Charge
from nndriver.errors import invalid, require
from nndriver.model.content import CHUNK_BYTES, Content, ContentWriter, SealedBytes, chunks_of

_loaded: WeakValueDictionary[bytes, SealedBytes] = WeakValueDictionary()
"""Content in use, by the digest of its first chunk. A file that is loaded again, as for another
signature, shares it."""


def read_model_file(path: str | os.PathLike[str]) -> Content:
    """Reads it once from start to end, so it may be a pipe."""
    try:
        with Path(path).open("rb") as file:
            chunks = iter(partial(file.read, CHUNK_BYTES), b"")
            first = next(chunks, b"")
            require(first, "the file is empty")
            if len(first) < CHUNK_BYTES:
                return first
            key = hashlib.sha256(first).digest()
            chunks = chain([first], chunks)
            if (known := _loaded.get(key)) is not None:
                if (different := _unless_equal(chunks, known)) is None:
                    return known
                chunks = different
            content = _seal(chunks, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise invalid(f"cannot read the model: {error.strerror}") from None
    if isinstance(content, SealedBytes):
        _loaded[key] = content
    return content


def _unless_equal(chunks: Iterator[bytes], known: SealedBytes) -> Iterator[bytes] | None:
    """None if the chunks are the known content. Otherwise all of them again, from the start."""
    starts, view = range(0, len(known), CHUNK_BYTES), memoryview(known)
    others = (view[start : start + CHUNK_BYTES] for start in starts)
    for count, (chunk, other) in enumerate(zip_longest(chunks, others, fillvalue=b"")):
        if len(chunk) != len(other) or not chunk.startswith(other):  # `==` goes byte by byte.
            return chain(islice(chunks_of(known), count), [chunk], chunks)
    return None


def _seal(chunks: Iterable[bytes], expected_size: int) -> Content:
    writer, size = ContentWriter(), 0
    with Charge(expected_size, "the file") as charge:
        for chunk in chunks:
            size += len(chunk)
            charge.resize(max(size, expected_size), "the file")  # A pipe states no size.
            writer.write(chunk)
    return writer.finish()
