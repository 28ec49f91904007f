"""The HAL's requests, as a client makes them. The service checks them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nndriver.client.session import Session
from nndriver.errors import invalid, require
from nndriver.interface import Timing
from nndriver.model.types import Array, Shape
from nndriver.transport import wire
from nndriver.transport.memory import SharedMemory
from nndriver.v1 import driver_pb2 as pb

UNLIMITED = -1


@dataclass(frozen=True)
class Argument:
    pool: int = 0
    offset: int = 0
    length: int = 0
    padding: int = 0
    dimensions: Sequence[int] = ()
    """0 is an unknown extent, and none at all means the model's."""
    has_no_value: bool = False


@dataclass(frozen=True)
class Request:
    inputs: Sequence[Argument]
    outputs: Sequence[Argument]
    pools: Sequence[SharedMemory | int]
    """An int is a buffer's token."""


@dataclass(frozen=True)
class Options:
    measure_timing: bool = False
    deadline_ns: int = UNLIMITED
    """On this host's boot clock."""
    loop_timeout_ns: int = UNLIMITED
    """-1 is the model's default."""


DEFAULT_OPTIONS = Options()


@dataclass(frozen=True)
class OutputShape:
    shape: Shape
    is_sufficient: bool


@dataclass(frozen=True)
class Result:
    sufficient: bool
    shapes: list[OutputShape]
    timing: Timing | None
    fenced_timing: Timing | None
    """From when the awaited fences fired, where `timing` is from the launch."""


def optional_ns(nanoseconds: int, name: str) -> int | None:
    require(UNLIMITED <= nanoseconds < 2**63, f"{nanoseconds} is not {name}")
    return None if nanoseconds == UNLIMITED else nanoseconds


def time_left_ns(deadline_ns: int) -> int | None:
    if optional_ns(deadline_ns, "a deadline") is None:
        return None
    return max(deadline_ns - time.clock_gettime_ns(time.CLOCK_BOOTTIME), 0)


@contextmanager
def encoding() -> Iterator[None]:
    """Protocol Buffers refuses numbers that do not fit their fields."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise invalid(f"an argument cannot be sent: {error}") from None


class BoundRequest:
    """A request as a message. It keeps the memory alive, and copies what the service cannot map."""

    def __init__(self, session: Session, handle: str, request: Request, options: Options) -> None:
        self._pools = pools = [*request.pools]
        with encoding():
            self.message = pb.ExecuteRequest(
                handle=handle,
                session=session.name,
                measure_timing=options.measure_timing,
                timeout_ns=time_left_ns(options.deadline_ns),
                loop_timeout_ns=optional_ns(options.loop_timeout_ns, "a loop timeout"),
                request=pb.Request(pools=[_encode_pool(session, each) for each in pools]),
            )
            self._sent = self._add(request.inputs, is_input=True)
            self._received = self._add(request.outputs, is_input=False)

    def contents(self) -> list[bytes]:
        wire.check_fits_message(self._sent)
        return [region.tobytes() for region in self._sent]

    def result(self, response: pb.ExecuteResponse) -> Result:
        for region, content in zip(self._received, response.contents, strict=False):
            region[: len(content)] = np.frombuffer(content, np.uint8)
        shapes = [OutputShape(tuple(s.shape), s.is_sufficient) for s in response.output_shapes]
        return Result(
            all(each.is_sufficient for each in shapes),
            shapes,
            wire.decode_timing(response.timing) if response.HasField("timing") else None,
            wire.decode_timing(response.fenced_timing)
            if response.HasField("fenced_timing")
            else None,
        )

    def _add(self, arguments: Sequence[Argument], is_input: bool) -> list[Array]:
        """Gives the regions that must travel."""
        request, regions = self.message.request, []
        for argument in arguments:
            message = (request.inputs if is_input else request.outputs).add(**vars(argument))
            if argument.has_no_value or not 0 <= argument.pool < len(self._pools):
                continue
            pool = self._pools[argument.pool]
            # So that the service sees an overlap even in memory that is listed twice.
            message.pool = self._pools.index(pool)
            if isinstance(pool, SharedMemory) and request.pools[message.pool].HasField("size"):
                regions.append(pool.array[argument.offset :][: argument.length])
        return regions


def _encode_pool(session: Session, pool: SharedMemory | int) -> pb.Pool:
    if not isinstance(pool, SharedMemory):
        return pb.Pool(token=pool)
    handle = session.slots.pools.handle_of(pool.mapping) if session.slots and pool.size else None
    return pb.Pool(shared=handle) if handle else pb.Pool(size=pool.size)
