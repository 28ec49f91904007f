"""Wakes a front once for all the answers of a batch, since each wake-up is a system call."""

import ctypes
import os
import weakref

# Unlike os.eventfd_write it keeps the GIL, whose handover to another thread costs more than this.
_eventfd_write = ctypes.PyDLL(None).eventfd_write
_eventfd_write.argtypes = ctypes.c_int, ctypes.c_uint64


class Notifier:
    """A front's eventfd. Once woken, the front looks at every slot that has a run in flight."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def notify(self) -> None:
        _eventfd_write(self._descriptor, 1)
