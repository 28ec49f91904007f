"""The part of LiteRT's C API that the backend uses, from the library in its wheel.

Unlike LiteRT's Python bindings, ctypes releases the GIL during every call.
"""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint, c_uint32, c_void_p
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ai_edge_litert

from nndriver.model.types import Shape

CPU = 1
MAX_RANK = 8
_KNOWN_VERSIONS = ("2.4.",)  # Releases have changed its signatures, and a wrong one would crash.
_ACCELERATORS_TAG, _LOG_LEVEL_TAG, _INTEGER, _SILENT = 24, 25, 2, 4

_libc = ctypes.CDLL(None)
_libc.strdup.restype = c_void_p


class Layout(ctypes.Structure):
    _fields_ = (
        ("rank", c_uint, 7),
        ("has_strides", c_uint, 1),
        ("dimensions", c_int32 * MAX_RANK),
        ("strides", c_uint32 * MAX_RANK),
    )

    @property
    def shape(self) -> Shape:
        return tuple(self.dimensions[: self.rank])


class TensorType(ctypes.Structure):
    _fields_ = (("element_type", c_int), ("layout", Layout))


class _EnvironmentOption(ctypes.Structure):
    _fields_ = (("tag", c_int), ("padding", c_int), ("type", c_int), ("value", c_int64))


@cache
def library() -> ctypes.CDLL | None:
    """None unless this is a release whose C API is known."""
    path = Path(ai_edge_litert.__file__).with_name("libLiteRt.so")
    is_known = version("ai-edge-litert").startswith(_KNOWN_VERSIONS) and path.exists()
    return ctypes.CDLL(str(path)) if is_known else None


def function(name: str) -> Any:
    return getattr(library(), f"LiteRt{name}")


def call(name: str, *arguments: object) -> None:
    if status := function(name)(*arguments):
        raise RuntimeError(f"LiteRt{name} failed with status {status}")


def get(name: str, *arguments: object) -> c_void_p:
    """Calls a function whose last parameter receives a handle."""
    call(name, *arguments, byref(handle := c_void_p()))
    return handle


def create(owner: ExitStack, kind: str, *arguments: object, source: str = "") -> c_void_p:
    """An object that is destroyed when `owner` closes."""
    handle = get(f"Create{kind}{source}", *arguments)
    owner.callback(function(f"Destroy{kind}"), handle)
    return handle


def create_environment(owner: ExitStack) -> c_void_p:
    """A quiet one, which loads no GPU or NPU library."""
    options = (_EnvironmentOption * 2)(
        _EnvironmentOption(_ACCELERATORS_TAG, 0, _INTEGER, CPU),
        _EnvironmentOption(_LOG_LEVEL_TAG, 0, _INTEGER, _SILENT),
    )
    return create(owner, "Environment", len(options), options)


def add_options(options: c_void_p, group: str, toml: str) -> None:
    payload = c_void_p(_libc.strdup(toml.encode()))
    call(
        "AddOpaqueOptions", options, get("CreateOpaqueOptions", group.encode(), payload, _libc.free)
    )


def error_messages(compiled_model: c_void_p) -> str:
    messages = c_char_p()
    function("CompiledModelGetErrorMessages")(compiled_model, byref(messages))
    text = (messages.value or b"").decode(errors="replace")
    _libc.free(messages)
    return text


def output_shapes(compiled_model: c_void_p, signature: c_size_t, count: int) -> list[Shape]:
    layouts = (Layout * count)()
    call(
        "GetCompiledModelOutputTensorLayouts",
        compiled_model,
        signature,
        c_size_t(count),
        layouts,
        1,
    )
    return [each.shape for each in layouts]
