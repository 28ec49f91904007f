"""The shared memory in which one slot's tensors lie: the inputs, and after them the outputs."""

import numpy as np

from nndriver.client.transports.base import Arrays, Fields
from nndriver.client.transports.rpc import inline_request
from nndriver.client.transports.shared_pools import SharedPools
from nndriver.errors import DriverError
from nndriver.model.types import Array
from nndriver.transport import wire
from nndriver.transport.memory import SharedMemory, aligned, place_of
from nndriver.v1 import driver_pb2 as pb

LEAST_IN_PLACE_BYTES = 2**18
"""A smaller input is copied sooner than the service can be told of a new place."""
_LEAST_POOL_BYTES = 2**20  # Pages that are never touched cost nothing.


class TensorPool:
    def __init__(self, pools: SharedPools) -> None:
        self._pools = pools
        self._memory: SharedMemory | None = None
        self._handle = ""
        self.size = 0

    def load(
        self, fields: Fields, inputs: Arrays, output_bytes: int
    ) -> tuple[pb.ExecuteRequest, list[Array]]:
        """The request, and the copies that it names. Other inputs lie in place or inline."""
        places = [self._own_place(each) for each in inputs]
        loose = (each for each, place in zip(inputs, places, strict=True) if place is None)
        needed = sum(aligned(each.nbytes) for each in loose if each is not None) + output_bytes
        memory = self._grown_to(needed)
        if memory is None:
            return inline_request(fields, inputs), []
        request, offset, copies = pb.ExecuteRequest(**fields), 0, []
        for array, place in zip(inputs, places, strict=True):
            if array is None or array.dtype.hasobject:
                wire.fill_tensor(request.inputs.add(), array)
                continue
            if place is None:
                place = self._handle, offset
                copies.append(np.ndarray(array.shape, array.dtype, memory.array, offset))
                copies[-1][...] = array
                offset += aligned(array.nbytes)
            wire.fill_placed_tensor(request.inputs.add(), array, *place)
        request.session = self._pools.session
        request.output_place.pool, request.output_place.offset = self._handle, offset
        return request, copies

    def view(self, tensor: pb.Tensor) -> Array:
        if self._memory and tensor.HasField("place"):
            return wire.view_placed_tensor(tensor, self._memory.array)
        return wire.decode_tensor(tensor)

    def _grown_to(self, size: int) -> SharedMemory | None:
        if self._memory is None or self.size < size:
            try:
                memory = SharedMemory(max(2 * size, _LEAST_POOL_BYTES))
            except DriverError:
                return None
            if (handle := self._pools.handle_of(memory.mapping)) is None:
                return None
            self._memory, self._handle, self.size = memory, handle, memory.size
        return self._memory

    def _own_place(self, array: Array | None) -> tuple[str, int] | None:
        """Where a host array lies."""
        if array is None or array.nbytes < LEAST_IN_PLACE_BYTES or not (place := place_of(array)):
            return None
        handle = self._pools.handle_of(place[0])
        return None if handle is None else (handle, place[1])
