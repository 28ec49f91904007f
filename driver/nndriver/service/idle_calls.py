"""Streams that wait for their clients. They never end by themselves, and would hold up a stop."""

from collections.abc import Iterator
from typing import TypeVar

import grpc

from nndriver.errors import DriverError, ErrorStatus
from nndriver.service.failures import abort

_Message = TypeVar("_Message")


class IdleCalls:
    def __init__(self) -> None:
        self._waiting: set[grpc.ServicerContext] = set()
        self._stopping = False

    def end(self) -> None:
        self._stopping = True
        for context in self._waiting.copy():
            context.cancel()

    def each(
        self, requests: Iterator[_Message], context: grpc.ServicerContext
    ) -> Iterator[_Message]:
        """A stop ends the call with an error, since the client may have sent more."""
        while True:
            self._waiting.add(context)
            try:
                if self._stopping:
                    stop = DriverError(ErrorStatus.DEVICE_UNAVAILABLE, "the service is stopping")
                    abort(context, stop)
                request = next(requests, None)
            except grpc.RpcError as error:
                error.__traceback__ = None  # gRPC keeps it in a cycle.
                return
            finally:
                self._waiting.remove(context)
            if request is None:
                return
            yield request
