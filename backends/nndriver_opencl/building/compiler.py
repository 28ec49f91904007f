"""Builds programs, or finds them built."""

import ctypes
import threading
from collections.abc import Iterable
from contextlib import suppress

import cachetools
import pyopencl as cl

from nndriver_opencl.building.cache import Cache, digest
from nndriver_opencl.building.workers import Workers

_PROGRAMS_IN_MEMORY = 1024
_NEED_A_LATER_LANGUAGE = {"cl_khr_subgroups", "cl_khr_integer_dot_product"}


def _binary_of(program: cl.Program) -> bytes:
    """PoCL compiles to machine code when first asked for a binary's size, and pyopencl holds the
    GIL while it asks. So that question goes through ctypes first, which lets other threads run.
    """
    with suppress(OSError, AttributeError):
        size = ctypes.c_size_t()
        ctypes.CDLL(cl._cl.__file__).clGetProgramInfo(  # The loader that pyopencl is linked to.
            ctypes.c_void_p(program.int_ptr),
            ctypes.c_uint(cl.program_info.BINARY_SIZES),
            ctypes.c_size_t(ctypes.sizeof(size)),
            ctypes.byref(size),
            None,
        )
    return program.binaries[0]


def _language_options(device: cl.Device) -> list[str]:
    """Kernels are OpenCL C 1.2, but compilers offer some extensions only in a later language."""
    extensions, major = set(device.extensions.split()), device.version.removeprefix("OpenCL ")[:1]
    is_nvidia = "cl_nv_device_attribute_query" in extensions  # Its assembly does all that they do.
    if extensions & _NEED_A_LATER_LANGUAGE and major in ("2", "3") and not is_nvidia:
        return [f"-cl-std=CL{major}.0", "-cl-uniform-work-group-size"]
    return ["-cl-std=CL1.2"]


class Compiler:
    """Looks for a program in memory, then on disk, and only then builds it."""

    def __init__(self, context: cl.Context, cache: Cache) -> None:
        self._context = context
        self._cache = cache
        (device,) = context.devices
        self._options = [*_language_options(device), "-w"]
        exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.divides_exactly = bool(device.single_fp_config & exact)
        if self.divides_exactly:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if "cl_nv_compiler_options" in device.extensions.split():
            self._options.append("-cl-nv-maxrregcount=255")  # See persistent_kernel.cl.
        names = (device.platform.version, device.name, device.driver_version, *self._options)
        self._identity = repr(names).encode()
        self._built = cachetools.LRUCache[str, cl.Program](_PROGRAMS_IN_MEMORY)
        self._lock = threading.Lock()
        self.workers = Workers(device, self._options)

    def programs(self, sources: Iterable[str]) -> dict[str, cl.Program]:
        with self._lock:
            known = {source: self._built.get(source) for source in sources}
        programs = {
            source: program
            for source, held in known.items()
            if (program := held or self._load(self._cache.get(self._key(source))))
        }
        if missing := [source for source in known if source not in programs]:
            programs |= self._build_all(missing)
        with self._lock:
            self._built.update(programs)
        return programs

    def _key(self, source: str) -> bytes:
        return digest(self._identity, source.encode())

    def _load(self, binary: bytes | memoryview | None) -> cl.Program | None:
        if binary is None:
            return None
        try:
            program = cl.Program(self._context, self._context.devices, [bytes(binary)])
            program.build(self._options)
        except cl.Error:
            return None
        return program

    def _build(self, source: str) -> cl.Program:
        program = cl.Program(self._context, source)
        program.build(self._options)
        if self._cache.folder is not None:
            self._cache.put(self._key(source), _binary_of(program))
        return program

    def _build_all(self, sources: list[str]) -> dict[str, cl.Program]:
        """This process builds too, so workers that start late or fail lose no time."""
        self.workers.expect(len(sources), sum(map(len, sources)))
        first, *rest = sorted(sources, key=len, reverse=True)
        offers = {source: self.workers.offer(source) for source in rest}
        built = {first: self._build(first)}
        built |= {source: self._build(source) for source, offer in offers.items() if offer.cancel()}
        for source, offer in offers.items():
            if source not in built:
                if binary := offer.result():
                    self._cache.put(self._key(source), binary)
                built[source] = self._load(binary) or self._build(source)
        return built
