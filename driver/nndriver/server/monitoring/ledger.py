"""What a worker is doing, in memory that its supervisor can read after a crash or during a hang."""

import mmap
import struct
import time
from typing import NamedTuple

_HEARTBEAT = struct.Struct("d")
_ENTRY = struct.Struct("d32s??6x")
_DEADLINE = struct.Struct("d")
_MOST_ENTRIES = 8192  # More than a server has threads.
LEDGER_BYTES = _HEARTBEAT.size + _MOST_ENTRIES * _ENTRY.size


class Entry(NamedTuple):
    deadline: float
    """On the monotonic clock, which processes share."""
    digest: bytes
    """Of the model."""
    is_run: bool
    has_run: bool
    """The model has finished a run in this worker."""


class Ledger:
    def __init__(self, descriptor: int = -1) -> None:
        """Without a descriptor, nobody else reads it."""
        self._memory = mmap.mmap(descriptor, LEDGER_BYTES)
        self._free = [*reversed(range(_HEARTBEAT.size, LEDGER_BYTES, _ENTRY.size))]
        self.take_place = self._free.pop

    def write(
        self, place: int, deadline: float, digest: bytes, is_run: bool, has_run: bool
    ) -> None:
        _ENTRY.pack_into(self._memory, place, deadline, digest, is_run, has_run)

    def strike_out(self, place: int) -> None:
        _DEADLINE.pack_into(self._memory, place, 0)
        self._free.append(place)

    def beat(self) -> None:
        self._memory[: _HEARTBEAT.size] = _HEARTBEAT.pack(time.monotonic())

    def last_beat(self) -> float:
        return float(_HEARTBEAT.unpack_from(self._memory)[0])

    def entries(self) -> list[Entry]:
        # Places are reused from the front, so the rest has never been written.
        content = self._memory[_HEARTBEAT.size :]
        used = -(-len(content.rstrip(b"\0")) // _ENTRY.size) * _ENTRY.size
        return [Entry(*each) for each in _ENTRY.iter_unpack(content[:used]) if each[0]]
