"""Runs TFLite and NNAPI models, in this process or through a service. See docs/python.md."""

from nndriver.errors import DriverError, ErrorStatus
from nndriver.formats.model import Model
from nndriver.graph.batching import with_batch
from nndriver.interpreter import Interpreter
from nndriver.runtime.interface import (
    Burst,
    Device,
    FallbackWarning,
    PreparedModel,
    Priority,
    Stream,
)
from nndriver.runtime.local import open_device as open
from nndriver.runtime.outputs import ShortOutputError
from nndriver.service.aio import AsyncDevice, connect_async
from nndriver.service.client import connect

__all__ = [
    "AsyncDevice",
    "Burst",
    "Device",
    "DriverError",
    "ErrorStatus",
    "FallbackWarning",
    "Interpreter",
    "Model",
    "PreparedModel",
    "Priority",
    "ShortOutputError",
    "Stream",
    "connect",
    "connect_async",
    "open",
    "with_batch",
]
