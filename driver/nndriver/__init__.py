"""Runs TFLite and NNAPI models, in this process or through a service. See docs/python.md."""

from nndriver.client.aio import AsyncDevice, connect_async
from nndriver.client.device import connect
from nndriver.engine.device import open_device as open
from nndriver.engine.outputs import ShortOutputError
from nndriver.errors import DriverError, ErrorStatus
from nndriver.formats.model import Model
from nndriver.graph.batching import with_batch
from nndriver.interface import (
    Burst,
    Device,
    FallbackWarning,
    PreparedModel,
    Priority,
    Stream,
)
from nndriver.interpreter import Interpreter
from nndriver.libraries import delegate_path, nnapi_path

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
    "delegate_path",
    "nnapi_path",
    "open",
    "with_batch",
]
