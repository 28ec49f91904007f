"""OpenCL does not survive `fork`: the child has the driver's state but none of its threads.

So a child of a process that has loaded the drivers never calls them, not even to free an object.
"""

import ctypes
import os
import weakref

from nndriver.errors import DriverError, ErrorStatus

_has_loaded_drivers = False
_is_inherited = False
_holders = weakref.WeakValueDictionary[int, object]()


def note_drivers_loaded() -> None:
    global _has_loaded_drivers
    _has_loaded_drivers = True


def is_inherited() -> bool:
    """Whether this process was forked from one that had loaded the drivers."""
    return _is_inherited


def refuse_if_inherited() -> None:
    if _is_inherited:
        raise DriverError(
            ErrorStatus.DEVICE_UNAVAILABLE,
            "OpenCL cannot be used in a process that was forked after its parent had started "
            'OpenCL. Use the "spawn" start method of multiprocessing, open the device only after '
            "the fork, or share the device through a service (nndriver serve)",
        )


def keep_in_children(holder: object) -> None:
    """A forked child never frees the holder, and so never the OpenCL objects that it refers to."""
    _holders[id(holder)] = holder


def _after_fork_in_child() -> None:
    global _is_inherited
    _is_inherited = _has_loaded_drivers
    # A reference that nothing owns, since Python clears every module when the child exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_holders.values())))


os.register_at_fork(after_in_child=_after_fork_in_child)
