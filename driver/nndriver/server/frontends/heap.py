"""Keeps the C heap from returning each large message's pages to the system."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Of glibc's mallopt.
_KEPT_BYTES, _LARGEST_ON_HEAP = 2**26, 2**25  # The most to which glibc raises them by itself.


def keep_freed_memory() -> None:
    """Or the pages fault in again for the next message, which doubles a call's cost."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
