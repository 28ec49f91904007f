"""Work on all cores, with results in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_AHEAD = 3  # Items for each thread, so that a slow one does not leave the others idle.


def in_order(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int | None = None
) -> Iterator[_Result]:
    """Like `Executor.map`, but it takes items only a little ahead, so that memory is bounded."""
    threads = threads or len(os.sched_getaffinity(0))
    pool, pending = ThreadPoolExecutor(threads), deque[Future[_Result]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= _AHEAD * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
