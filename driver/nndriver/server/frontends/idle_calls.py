"""Streams that wait for their clients. They never end by themselves, and would hold up a stop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import grpc

from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.frontends.failures import abort

_Message = TypeVar("_Message")


class IdleCalls:
    def __init__(self) -> None:
        self._ends: set[Callable[[], object]] = set()
        self.is_stopping = False

    def end(self) -> None:
        self.is_stopping = True
        for end in self._ends.copy():
            end()

    @contextmanager
    def ended_by(self, end: Callable[[], object]) -> Iterator[None]:
        """Look at `is_stopping` inside, before waiting."""
        self._ends.add(end)
        try:
            yield
        finally:
            self._ends.remove(end)

    def next(self, requests: Iterator[_Message], context: grpc.ServicerContext) -> _Message | None:
        """None once the client has finished or gone, or the service is stopping."""
        with self.ended_by(context.cancel):
            try:
                return None if self.is_stopping else next(requests, None)
            except grpc.RpcError as error:
                # gRPC keeps it in a cycle, and it holds the call's memory.
                error.__traceback__ = None
                return None

    def each(
        self, requests: Iterator[_Message], context: grpc.ServicerContext
    ) -> Iterator[_Message]:
        """A stop ends the call with an error, since the client may have sent more."""
        while (request := self.next(requests, context)) is not None:
            yield request
        if self.is_stopping:
            abort(context, DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping"))
