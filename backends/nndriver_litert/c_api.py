"""The part of LiteRT's C API that the backend uses, from the library in its wheel.

Unlike LiteRT's Python bindings, ctypes releases the GIL during every call.

Run as a script, it fills a weight cache. To start quickly, it imports only the standard library.
"""

import ctypes
import mmap
import resource
import sys
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint, c_uint32, c_void_p
from typing import Any

CPU = 1
MAX_RANK = 8
_COLLECT_ERRORS = "error_reporter_mode = 2"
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
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dimensions[: self.rank])


class TensorType(ctypes.Structure):
    _fields_ = (("element_type", c_int), ("layout", Layout))


class _EnvironmentOption(ctypes.Structure):
    _fields_ = (("tag", c_int), ("padding", c_int), ("type", c_int), ("value", c_int64))


_library: ctypes.CDLL | None = None


def open_library(path: str) -> None:
    """Comes before any other call."""
    global _library
    _library = ctypes.CDLL(path)


def function(name: str) -> Any:
    return getattr(_library, f"LiteRt{name}")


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


def compile_model(
    owner: ExitStack,
    address: int,
    size: int,
    threads: int = 1,
    xnnpack: bool = True,
    cache_path: str = "",
    only_signature: str = "",
) -> tuple[c_void_p, c_void_p]:
    """The model and the compiled model, which read the file in place until `owner` closes."""
    environment = create_environment(owner)
    place = c_void_p(address), c_size_t(size)
    model = create(owner, "Model", environment, *place, source="FromBuffer")
    options = create(owner, "Options")
    call("SetOptionsHardwareAccelerators", options, CPU)
    settings = [f"num_threads = {threads}"]
    settings += [] if xnnpack else ['kernel_mode = "builtin"']
    settings += [f'weight_cache_file_path = "{cache_path}"'] if cache_path else []
    add_options(options, "cpu_options", "\n".join(settings))
    selection = [f'selected_signature_keys = ["{only_signature}"]'] if only_signature else []
    add_options(options, "runtime_options_string", "\n".join([_COLLECT_ERRORS, *selection, ""]))
    return model, create(owner, "CompiledModel", environment, model, options)


def error_messages(compiled_model: c_void_p) -> str:
    messages = c_char_p()
    function("CompiledModelGetErrorMessages")(compiled_model, byref(messages))
    text = (messages.value or b"").decode(errors="replace")
    _libc.free(messages)
    return text


def output_shapes(
    compiled_model: c_void_p, signature: c_size_t, count: int
) -> list[tuple[int, ...]]:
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


def _fill_cache(library: str, descriptor: str, cache_path: str, most_bytes: str) -> None:
    content = mmap.mmap(int(descriptor), 0, mmap.MAP_PRIVATE)  # ctypes takes only writable ones.
    open_library(library)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for kind, used in ((resource.RLIMIT_DATA, len(content)), (resource.RLIMIT_FSIZE, 0)):
        most, hard = used + int(most_bytes), resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard < 0 else min(most, hard), hard))
    with ExitStack() as owner:
        address = ctypes.addressof(ctypes.c_char.from_buffer(content))
        compile_model(owner, address, len(content), cache_path=cache_path)


if __name__ == "__main__":
    _fill_cache(*sys.argv[1:])
