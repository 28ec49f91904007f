"""Runs TFLite and NNAPI models, in this process or through a service. See docs/python.md."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    from nndriver.interpreter import (
        CompiledModel,
        Interpreter,
        OpResolverType,
        TensorBuffer,
        load_delegate,
    )
    from nndriver.libraries import delegate_path, nnapi_path

__all__ = [
    "AsyncDevice",
    "Burst",
    "CompiledModel",
    "Device",
    "DriverError",
    "ErrorStatus",
    "FallbackWarning",
    "Interpreter",
    "Model",
    "OpResolverType",
    "PreparedModel",
    "Priority",
    "ShortOutputError",
    "Stream",
    "TensorBuffer",
    "connect",
    "connect_async",
    "delegate_path",
    "load_delegate",
    "nnapi_path",
    "open",
    "with_batch",
]

# Each is imported on first use, so that a client does not load the engine, nor the engine gRPC.
_SOURCES = {
    "AsyncDevice": "client.aio:AsyncDevice",
    "Burst": "interface:Burst",
    "CompiledModel": "interpreter:CompiledModel",
    "Device": "interface:Device",
    "DriverError": "errors:DriverError",
    "ErrorStatus": "errors:ErrorStatus",
    "FallbackWarning": "interface:FallbackWarning",
    "Interpreter": "interpreter:Interpreter",
    "Model": "formats.model:Model",
    "OpResolverType": "interpreter:OpResolverType",
    "PreparedModel": "interface:PreparedModel",
    "Priority": "interface:Priority",
    "ShortOutputError": "engine.outputs:ShortOutputError",
    "Stream": "interface:Stream",
    "TensorBuffer": "interpreter:TensorBuffer",
    "connect": "client.device:connect",
    "connect_async": "client.aio:connect_async",
    "delegate_path": "libraries:delegate_path",
    "load_delegate": "interpreter:load_delegate",
    "nnapi_path": "libraries:nnapi_path",
    "open": "engine.device:open_device",
    "with_batch": "graph.batching:with_batch",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _SOURCES:
            module, attribute = _SOURCES[name].split(":")
            found = globals()[name] = getattr(import_module(f"{__name__}.{module}"), attribute)
            return found
        if name.isidentifier() and name[0] != "_" and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
