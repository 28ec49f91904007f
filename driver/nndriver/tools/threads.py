"""Work on all cores, with results in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_AHEAD = 3  # Items for each thread, so that a slow one does not leave the others idle.


@contextmanager
def in_order(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    threads: int | None = None,
    ahead: int = 0,
) -> Iterator[Iterator[_Result]]:
    """Like `Executor.map`, but only `ahead` items, or a few for each thread, wait in memory.

    The work starts on entry, before a result is asked for, and stops on exit.
    """
    threads = threads or len(os.sched_getaffinity(0))
    pool, pending = ThreadPoolExecutor(threads), deque[Future[_Result]]()
    submitted = (pool.submit(function, item) for item in items)

    def results() -> Iterator[_Result]:
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(submitted, 1))

    try:
        pending.extend(islice(submitted, max(ahead, _AHEAD * threads)))
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
