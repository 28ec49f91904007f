"""Builds programs, or finds them built. Drivers compile one program at a time in a process, so a
long list is shared with other processes.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress

import cachetools
import pyopencl as cl

from nndriver_opencl import build_worker
from nndriver_opencl.cache import Cache, digest

_PROGRAMS_IN_MEMORY = 1024
_SOURCE_PER_WORKER = 40_000
"""Characters that take about as long to build as a worker takes to start."""
_DEVICE_BYTES_PER_WORKER = 2**32  # Each has a context, which can take half a GiB.

_Job = tuple[str, "Future[bytes | None]"]
"""A source, and the binary that a worker made of it, or None."""


class Compiler:
    def __init__(self, context: cl.Context, cache: Cache) -> None:
        self._context = context
        self._cache = cache
        (device,) = context.devices
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        names = (device.platform.version, device.name, device.driver_version, *self._options)
        self._identity = repr(names).encode()
        self._built = cachetools.LRUCache[str, cl.Program](_PROGRAMS_IN_MEMORY)
        self._lock = threading.Lock()
        self.most_workers = 0
        if not device.type & cl.device_type.CPU:
            spare_cores = len(os.sched_getaffinity(0)) - 1
            self.most_workers = min(spare_cores, device.global_mem_size // _DEVICE_BYTES_PER_WORKER)

    def programs(self, sources: Iterable[str]) -> dict[str, cl.Program]:
        with self._lock:
            known = {source: self._built.get(source) for source in sources}
        programs = {
            source: program
            for source, held in known.items()
            if (program := held or self._load(self._cache.get(self._key(source))))
        }
        programs |= self._build_all([source for source in known if source not in programs])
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
            self._cache.put(self._key(source), program.binaries[0])
        return program

    def _build_all(self, sources: list[str]) -> dict[str, cl.Program]:
        """This process builds too, so workers that start late or fail lose no time."""
        jobs: list[_Job] = [(source, Future()) for source in sorted(sources, key=len)]
        waiting, built = deque(jobs), {}
        workers = min(
            self.most_workers, len(jobs) - 1, sum(map(len, sources)) // _SOURCE_PER_WORKER
        )
        for _ in range(workers):
            threading.Thread(target=self._feed_worker, args=(waiting,), daemon=True).start()
        try:
            while job := _take(waiting):
                built[job[0]] = self._build(job[0])
        finally:
            waiting.clear()
        for source, result in jobs:
            if source not in built:
                built[source] = self._load(result.result()) or self._build(source)
        return built

    def _feed_worker(self, waiting: deque[_Job]) -> None:
        ours, theirs = multiprocessing.Pipe()
        device, job = self._context.devices[0], None
        arguments = [str(theirs.fileno()), device.name, *self._options]
        with (
            suppress(OSError, EOFError),
            ours,
            theirs,
            subprocess.Popen(
                [sys.executable, "-P", build_worker.__file__, *arguments],
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            ) as process,
        ):
            try:
                theirs.close()
                ours.recv_bytes()
                while job := _take(waiting):
                    ours.send_bytes(job[0].encode())
                    binary = ours.recv_bytes()
                    self._cache.put(self._key(job[0]), binary)
                    job[1].set_result(binary)
            finally:
                process.kill()
                if job:
                    job[1].set_result(None)


def _take(waiting: deque[_Job]) -> _Job | None:
    try:
        return waiting.pop()
    except IndexError:
        return None
