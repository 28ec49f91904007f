"""A client's side of shared memory: it sends pools, and moves tensors through them."""

import socket
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from nndriver.errors import DriverError
from nndriver.model.types import Array
from nndriver.transport import wire
from nndriver.transport.memory import Mapping, SharedMemory, aligned, place_of
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import local_pb2

LEAST_SHARED_BYTES = 2**14
"""Fewer travel sooner inside a call."""
LEAST_IN_PLACE_BYTES = 2**18
"""Fewer are copied sooner than a burst can be told of a new place."""
_MOST_TRAYS = 16
MOST_IDLE_TRAY_BYTES = 2**28
_ANSWER_SECONDS = 10


class Sharing:
    """Of one session. Where anything fails, its callers fall back to gRPC."""

    def __init__(self, session: str, path: str | None, release: Callable[[str], None]) -> None:
        self.session = session
        self._path = path
        self._release = release
        self._lock = threading.Lock()
        self._pools: weakref.WeakKeyDictionary[Mapping, str] = weakref.WeakKeyDictionary()
        self._trays: weakref.WeakSet[Tray] = weakref.WeakSet()
        self._idle: list[Tray] = []

    @property
    def is_possible(self) -> bool:
        return self._path is not None

    def close(self) -> None:
        self._path = None
        self._idle.clear()

    def pool(self, mapping: Mapping) -> str | None:
        """Its handle. The service keeps it for as long as this process does."""
        with self._lock:
            if mapping not in self._pools and (answer := self.ask("", [mapping.descriptor])):
                link, response, _ = answer
                link.close()
                self._pools[mapping] = response.handle
                weakref.finalize(mapping, self._release, response.handle).atexit = False
            return self._pools.get(mapping)

    def ask(
        self, burst_of: str, descriptors: list[int]
    ) -> tuple[socket.socket, local_pb2.ShareResponse, list[int]] | None:
        path, link = self._path, None
        if path is None:
            return None
        request = local_pb2.ShareRequest(session=self.session, burst_of=burst_of)
        try:
            link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            link.settimeout(_ANSWER_SECONDS)
            link.connect(path)
            if descriptors:
                socket.send_fds(link, [request.SerializeToString()], descriptors)
            else:
                link.send(request.SerializeToString(), socket.MSG_NOSIGNAL)
            packet, received, _, _ = socket.recv_fds(link, wire.MAX_PACKET_BYTES, 1)
            response = local_pb2.ShareResponse.FromString(packet)
            if received if burst_of else response.handle:
                link.settimeout(None)
                return link, response, received
        except (FileNotFoundError, ConnectionRefusedError, PermissionError):
            self._path = None  # Another host or container, after all.
        except OSError:
            pass
        if link:
            link.close()
        return None

    def take_tray(self) -> "Tray | None":
        """Give it back only after an answer: a run that was given up may still write to it."""
        try:
            return self._idle.pop()
        except IndexError:
            if len(self._trays) >= _MOST_TRAYS:
                return None
        self._trays.add(tray := Tray())
        return tray

    def give_back(self, tray: "Tray") -> None:
        if tray.size <= MOST_IDLE_TRAY_BYTES:
            self._idle.append(tray)


class Tray:
    """Carries the tensors of one run at a time: the inputs, and after them the outputs."""

    def __init__(self) -> None:
        self._memory: SharedMemory | None = None
        self._pool = ""
        self.size = 0

    def load(
        self,
        sharing: Sharing,
        request: pb.ExecuteRequest,
        arrays: Sequence[Array | None],
        output_bytes: int,
    ) -> list[Array]:
        """Gives the copies that it made. Other inputs stay in place, or go in the request."""
        places = [_own_place(sharing, each) for each in arrays]
        loose = (each for each, place in zip(arrays, places, strict=True) if place is None)
        needed = sum(aligned(each.nbytes) for each in loose if each is not None) + output_bytes
        memory = self._room(sharing, needed)
        if memory is None:
            load_inline(request, arrays)
            return []
        offset, copies = 0, []
        for array, place in zip(arrays, places, strict=True):
            if array is None or array.dtype.hasobject:
                wire.fill_tensor(request.inputs.add(), array)
                continue
            if place is None:
                place = self._pool, offset
                copies.append(np.ndarray(array.shape, array.dtype, memory.array, offset))
                copies[-1][...] = array
                offset += aligned(array.nbytes)
            wire.fill_placed_tensor(request.inputs.add(), array, *place)
        request.session = sharing.session
        request.output_place.pool, request.output_place.offset = self._pool, offset
        return copies

    def view(self, tensor: pb.Tensor) -> Array:
        if self._memory and tensor.HasField("place"):
            return wire.view_placed_tensor(tensor, self._memory.array)
        return wire.decode_tensor(tensor)

    def _room(self, sharing: Sharing, size: int) -> SharedMemory | None:
        if self._memory is None or self.size < size:
            try:
                # Pages that are never touched cost nothing.
                memory = SharedMemory(max(2 * size, LEAST_SHARED_BYTES))
            except DriverError:
                return None
            if (pool := sharing.pool(memory.mapping)) is None:
                return None
            self._memory, self._pool, self.size = memory, pool, memory.size
        return self._memory


def load_inline(request: pb.ExecuteRequest, arrays: Sequence[Array | None]) -> None:
    wire.check_fits_message(arrays)
    for array in arrays:
        wire.fill_tensor(request.inputs.add(), array)


def _own_place(sharing: Sharing, array: Array | None) -> tuple[str, int] | None:
    if array is None or array.nbytes < LEAST_IN_PLACE_BYTES or not (place := place_of(array)):
        return None
    pool = sharing.pool(place[0])
    return None if pool is None else (pool, place[1])
