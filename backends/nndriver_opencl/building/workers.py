"""Processes that build programs. Within one process, drivers compile one at a time."""

import math
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

import pyopencl as cl

from nndriver_opencl.building import build_worker

_IDLE_SECONDS = 5
_DEVICE_BYTES_EACH = 2**32  # Each has a context, which can take half a GiB.
_SOURCE_PER_START = 20_000
"""Characters that build in the time by which one more worker delays the start of all."""


class Workers:
    """A pool of build processes that take sources from one queue, and end when idle."""

    def __init__(self, device: cl.Device, options: list[str]) -> None:
        self._arguments = [device.name, *options]
        self._offers: SimpleQueue[tuple[str, Future[bytes | None]]] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self.most = 0
        if not device.type & cl.device_type.CPU:
            spare_cores = len(os.sched_getaffinity(0)) - 1
            self.most = min(spare_cores, device.global_mem_size // _DEVICE_BYTES_EACH)

    def expect(self, programs: int, characters: int) -> None:
        """Starts as many as that much source is worth. They end when they have nothing to do."""
        wanted = min(self.most, programs - 1, math.isqrt(characters // _SOURCE_PER_START))
        with self._lock:
            self._threads = [each for each in self._threads if each.is_alive()]
            if not self._threads:  # Whatever is still on offer, its owner will build.
                self._offers = SimpleQueue()
            while len(self._threads) < wanted:
                self._threads.append(threading.Thread(target=self._run_one, daemon=True))
                self._threads[-1].start()

    def offer(self, source: str) -> "Future[bytes | None]":
        """Cancel it to do the work yourself: none may ever take it. None is a failed build."""
        binary: Future[bytes | None] = Future()
        if self._threads:
            self._offers.put((source, binary))
        return binary

    def _run_one(self) -> None:
        with suppress(OSError, EOFError, Empty):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                script = [sys.executable, "-P", build_worker.__file__, str(theirs.fileno())]
                process = subprocess.Popen(
                    [*script, *self._arguments],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            with ours, process:
                try:
                    self._feed(ours)
                finally:
                    process.kill()

    def _feed(self, worker: Connection) -> None:
        worker.recv_bytes()
        while True:
            source, offer = self._offers.get(timeout=_IDLE_SECONDS)
            if offer.set_running_or_notify_cancel():
                binary = None
                try:
                    worker.send_bytes(source.encode())
                    binary = worker.recv_bytes()
                finally:
                    offer.set_result(binary)
