"""Translates a request in the HAL's form, whose arguments lie in pools and buffers."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nndriver.backend.contract import DeviceTensor
from nndriver.backend.residency import Resident, on_host
from nndriver.engine.buffers import Buffer, Role, cleared_on_failure, combined, from_dimensions
from nndriver.engine.request import Request
from nndriver.errors import DriverError, ErrorStatus, invalid, located, require
from nndriver.model.structure import check_size
from nndriver.model.subgraph import array_from_bytes
from nndriver.model.types import Array, Shape, fits, is_known, shape_text
from nndriver.server.calls.execution import ClientModel, Execution
from nndriver.server.calls.sessions import Sessions
from nndriver.transport import wire
from nndriver.transport.memory import Pool, check_region
from nndriver.v1 import driver_pb2 as pb

_Source = Pool | Buffer | int
"""An int is the size of memory that stays with the client."""


@dataclass(frozen=True)
class _Argument:
    dtype: np.dtype[Any]
    shape: Shape | None
    """All that the model, the request and a buffer say of it."""
    owner: Hashable
    """The same for arguments in the same memory."""
    offset: int
    length: int
    region: Array | None = None
    buffer: Buffer | None = None

    @property
    def travels(self) -> bool:
        return self.region is None and self.buffer is None


@dataclass(frozen=True)
class _Delivery:
    """A response, with the shapes that it reports and the places of the outputs, by position."""

    response: pb.ExecuteResponse
    shapes: list[Shape]
    views: list[tuple[int, Array]]


def _check_overlaps(
    outputs: Sequence[_Argument | None], inputs: Sequence[_Argument | None]
) -> None:
    """Only inputs may share memory. A buffer counts as one byte."""
    spans = sorted(
        (each.offset, each.offset + (1 if each.buffer else each.length), position, each.owner)
        for position, each in enumerate([*outputs, *inputs])
        if each and (each.buffer or each.length)
    )
    furthest: dict[Hashable, tuple[int, int]] = {}
    for start, end, position, owner in spans:
        reach, earlier = furthest.get(owner, (0, 0))
        if start < reach and (first := min(position, earlier)) < len(outputs):
            raise invalid(f"output {first} shares memory with another argument")
        furthest[owner] = max((reach, earlier), (end, position))


def _source(sessions: Sessions, session: str, pool: pb.Pool) -> _Source:
    kind = pool.WhichOneof("kind")
    if kind == "shared":
        return sessions.named(session).find(pool.shared, Pool)
    if kind == "token":
        buffer = sessions.named(session).buffers.get(pool.token)
        if buffer is None:
            raise invalid(f"this session has no buffer with the token {pool.token}")
        return buffer
    require(kind, "a pool is of no kind")
    return pool.size


def _bind(given: pb.Argument, role: Role, sources: Sequence[_Source]) -> _Argument | None:
    extent = (given.offset, given.length, given.padding)
    if given.has_no_value:
        is_bare = not (given.pool or any(extent) or given.dimensions)
        require(is_bare, "it is omitted, but has a location or dimensions")
        return None
    operand = role.operand()
    dtype, shape = operand.type.dtype, combined(operand.shape, from_dimensions(given.dimensions))
    require(not dtype.hasobject, "strings cannot lie in a pool")
    require(0 <= given.pool < len(sources), f"there is no pool {given.pool}")
    source = sources[given.pool]
    if isinstance(source, Buffer):
        require(not any(extent), "in a buffer, its offset, length and padding must be 0")
        source.check_role(role)
        return _Argument(dtype, combined(shape, source.shape), source, 0, 0, buffer=source)
    require(min(extent) >= 0, "its offset, length or padding is negative")
    size = len(source) if isinstance(source, Pool) else source
    check_region(given.offset, given.length + given.padding, size)
    if is_known(shape):
        check_size(shape, dtype.itemsize)
        wanted = math.prod(shape) * dtype.itemsize
        require(given.length == wanted, f"it takes {wanted} bytes, not {given.length}")
    else:
        require(not role.is_input, f"its shape is still {shape_text(shape)}")
    if isinstance(source, Pool):
        region = source.array[given.offset : given.offset + given.length]
        return _Argument(dtype, shape, source, given.offset, given.length, region)
    return _Argument(dtype, shape, given.pool, given.offset, given.length)


class HalExecution(Execution):
    """It may be kept under a handle, and run many times."""

    def __init__(self, sessions: Sessions, owner: ClientModel, message: pb.ExecuteRequest) -> None:
        super().__init__(owner, message)
        require(message.HasField("request"), "this call needs a request in the HAL's form")
        plain = message.inputs or message.stream or message.output_sizes
        require(
            not (plain or message.HasField("output_place")),
            "a request in the HAL's form takes no inputs, stream, output_sizes or output_place",
        )
        sources = [_source(sessions, message.session, pool) for pool in message.request.pools]
        self._inputs = self._bind_all(message, sources, is_input=True)
        self._outputs = self._bind_all(message, sources, is_input=False)
        _check_overlaps(self._outputs, self._inputs)
        self._written = [each.buffer for each in self._outputs if each and each.buffer]
        self._has_buffers = any(each and each.buffer for each in (*self._inputs, *self._outputs))
        self._shared = [at for at, x in enumerate(self._inputs) if x and x.region is not None]
        self.is_kept = False
        """Under a handle, so that its runs must follow one another."""
        self._repeatable: _Delivery | None = None

    def check_fenced(self) -> None:
        """A fence can report no shapes."""
        for position, output in enumerate(self._outputs):
            require(
                output is None or (is_known(output.shape) and math.prod(output.shape)),
                f"output {position}: a fenced run needs a shape that is known and not empty",
            )

    def clear_outputs(self) -> None:
        """In the HAL, a run that fails leaves its output buffers empty."""
        for buffer in self._written:
            buffer.clear()

    def request(self, timeout: float | None, contents: Sequence[bytes]) -> Request:
        lengths = [each.length for each in self._inputs if each and each.travels]
        require([*map(len, contents)] == lengths, f"contents must have the lengths {lengths}")
        inputs, remaining = [], iter(contents)
        with cleared_on_failure(self._written):
            for position, argument in enumerate(self._inputs):
                with located(f"input {position}"):
                    inputs.append(None if argument is None else _read(argument, remaining))
        request = self._new_request(inputs, timeout)
        request.shared_inputs, request.message_bytes = self._shared, 2 * sum(lengths)
        request.sequence = self if self.is_kept else None
        request.output_room = self._room if self._has_buffers else None
        return request

    def response(self, request: Request) -> pb.ExecuteResponse:
        """While the outputs keep their shapes, and lie in pools, it is the very same object."""
        last = self._repeatable
        if last and not request.error and last.shapes == [each.shape for each in request.outputs]:
            for position, view in last.views:
                view[...] = request.outputs[position]
            return last.response
        with cleared_on_failure(self._written):
            response = self._annotated(self._deliver(results := request.result()), request)
        is_sufficient = all(each.is_sufficient for each in response.output_shapes)
        if is_sufficient and not (self._is_timed or self._has_buffers or response.contents):
            views = [
                (at, np.ndarray(results[at].shape, output.dtype, output.region))
                for at, output in enumerate(self._outputs)
                if output
            ]
            self._repeatable = _Delivery(response, [each.shape for each in results], views)
        return response

    def _bind_all(
        self, message: pb.ExecuteRequest, sources: Sequence[_Source], is_input: bool
    ) -> list[_Argument | None]:
        executable, side = self.owner.model.executable, "input" if is_input else "output"
        given = message.request.inputs if is_input else message.request.outputs
        count = len(executable.inputs if is_input else executable.outputs)
        require(len(given) == count, f"the model has {count} {side}(s), not {len(given)}")
        arguments = []
        for position, each in enumerate(given):
            with located(f"{side} {position}"):
                role = Role(message.handle, executable, is_input, position)
                arguments.append(_bind(each, role, sources))
        return arguments

    def _room(self, position: int, shape: Shape) -> DeviceTensor | None:
        output = self._outputs[position] if position < len(self._outputs) else None
        if output and output.buffer and fits(shape, output.shape):
            return output.buffer.room(shape)
        return None

    def _deliver(self, results: Sequence[Resident]) -> pb.ExecuteResponse:
        response, pairs = pb.ExecuteResponse(), [*zip(self._outputs, results, strict=True)]
        for position, (output, result) in enumerate(pairs):
            if output and not fits(result.shape, output.shape):
                raise DriverError(
                    ErrorStatus.GENERAL_FAILURE,
                    f"output {position} comes out as {shape_text(result.shape)}, "
                    f"which does not fit {shape_text(output.shape)}",
                )
            size = math.prod(result.shape) * result.dtype.itemsize
            fitted = not output or output.buffer is not None or size <= output.length
            response.output_shapes.add(shape=result.shape, is_sufficient=fitted)
        if not all(each.is_sufficient for each in response.output_shapes):
            self.clear_outputs()
            return response
        wire.check_fits_message(on_host(x) for output, x in pairs if output and output.travels)
        for output, result in pairs:
            if output and output.buffer:
                output.buffer.keep(result)
            elif output and output.region is not None:
                content = np.ascontiguousarray(on_host(result)).reshape(-1).view(np.uint8)
                output.region[: content.size] = content
            elif output:
                response.contents.append(on_host(result).tobytes())
        return response


def _read(argument: _Argument, contents: Iterator[bytes]) -> Resident:
    if argument.buffer:
        value = argument.buffer.value()
        combined(value.shape, argument.shape)
        return value
    if argument.region is None:
        return array_from_bytes(next(contents), argument.dtype).reshape(argument.shape or ())
    return argument.region.view(argument.dtype).reshape(argument.shape or ())
