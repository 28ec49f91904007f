"""Keeps work on large bodies off the event loop, which every other client needs."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

_INLINE_BYTES = 2**14  # JSON of this size takes less time than handing it to a thread and back.

# Few, because they share one interpreter, and parsed JSON takes many times the size of its text.
_threads = ThreadPoolExecutor(2, "nndriver-http")

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


async def offload(
    size: int, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments
) -> _Result:
    """Calls `work`, on another thread if the `size` in bytes of what it handles is large."""
    if size <= _INLINE_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_threads, work, *arguments)
