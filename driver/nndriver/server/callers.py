"""Who is calling, as far as taking turns goes. It grants nothing."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import grpc

from nndriver.backend.context import Terms
from nndriver.transport import wire


class Caller(NamedTuple):
    identify: Callable[[], Hashable]
    """Only calls without a session need it."""
    is_wanted: Callable[[], bool]


def stated_client(context: grpc.ServicerContext) -> Hashable:
    stated = (value for key, value in context.invocation_metadata() if key == wire.CLIENT_KEY)
    return next(stated, None)


def caller_of(context: grpc.ServicerContext) -> Caller:
    return Caller(partial(_client_of, context), context.is_active)


def terms_of(context: grpc.ServicerContext) -> Terms:
    return Terms(_client_of(context), is_wanted=context.is_active)


def _client_of(context: grpc.ServicerContext) -> Hashable:
    return stated_client(context) or context.peer()
