"""Event loops on threads of their own, so that no call needs a thread to wait."""

import asyncio
import os
import threading
from collections.abc import Callable

from nndriver.forking import new_lock

_loops: dict[tuple[str, int], asyncio.AbstractEventLoop] = {}
_lock = new_lock()


def background_loop(
    name: str, new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
) -> asyncio.AbstractEventLoop:
    """One for each name, for the life of the process. A forked child starts its own."""
    key = name, os.getpid()
    with _lock:
        if key not in _loops:
            loop = new_loop()
            threading.Thread(None, loop.run_forever, name, daemon=True).start()
            _loops[key] = loop
        return _loops[key]
