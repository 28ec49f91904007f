"""Runs TFLite and NNAPI models, in this process or through a service. See docs/python.md."""

from nndriver.errors import DriverError, ErrorStatus
from nndriver.formats.model import Model
from nndriver.graph.batching import with_batch
from nndriver.interpreter import Interpreter
from nndriver.runtime.interface import Device, FallbackWarning, PreparedModel, Stream
from nndriver.runtime.local import open_device as open
from nndriver.runtime.outputs import ShortOutputError
from nndriver.service.client import connect

__all__ = [
    "Device",
    "DriverError",
    "ErrorStatus",
    "FallbackWarning",
    "Interpreter",
    "Model",
    "PreparedModel",
    "ShortOutputError",
    "Stream",
    "connect",
    "open",
    "with_batch",
]
