"""Owns a service's listening sockets, starts its workers and fronts, and stops them all."""

import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

from nndriver.backend.contract import DEVICE_VARIABLE
from nndriver.cores import usable_cores
from nndriver.server.access.binding import listening
from nndriver.server.access.local_socket import LocalSocket, listening_locally
from nndriver.server.settings import DRAIN_SECONDS
from nndriver.server.supervision.child import SIGNAL_CHECK_SECONDS
from nndriver.server.supervision.crash_history import CrashHistory
from nndriver.server.supervision.dispatcher import Dispatcher
from nndriver.server.supervision.front_count import default_fronts
from nndriver.server.supervision.front_supervisor import FrontSupervisor
from nndriver.server.supervision.messages import Assignment, FrontConfig, Started, WorkerConfig
from nndriver.server.supervision.process import END_STREAMS
from nndriver.server.supervision.worker_supervisor import WorkerSupervisor
from nndriver.transport.address import Address

_EXIT_SECONDS = 3
# gRPC accepts all that waits in a queue. With many, connections that arrive together seldom share
# one, so the dispatcher can give each to another front.
_QUEUES_PER_FRONT, _MOST_QUEUES = 8, 64


class Supervisor:
    """The whole service, as `nndriver serve` runs it. Leaving it drains and stops the workers."""

    def __init__(
        self,
        config: WorkerConfig,
        address: Address,
        worker_count: int | None,
        http_address: Address | None = None,
        front_count: int | None = None,
    ) -> None:
        """Without a `worker_count`, there is one worker for each like device."""
        self._config, self._worker_count = config, worker_count or 0
        self._front_count, self._front_secret = front_count, secrets.token_hex(16)
        self.address = address
        """Once started, it has the real port where 0 asked for any."""
        self.http_address = http_address
        """Likewise."""
        self.frigate_address = config.settings.frigate
        """Likewise."""
        self.devices: dict[str, str] = {}
        """The first worker's hardware, by backend."""
        self.workers: list[WorkerSupervisor] = []
        self.fronts: list[FrontSupervisor] = []
        self.may_log = threading.Event()
        """Workers keep their logs back until this is set."""
        self._history = CrashHistory()
        self._listeners: list[socket.socket] = []
        self._http_listeners: list[socket.socket] = []
        self._frigate_listeners: list[socket.socket] = []
        self._local_sockets: list[LocalSocket] = []
        """For shared memory: one for each worker, which its successors inherit."""
        self._listening, self._listening_locally = ExitStack(), ExitStack()

    def start(self, stop: threading.Event) -> bool:
        """Waits until every worker and front is ready. False if `stop` was set first."""
        first = self._add_worker(self._config, {})
        if not _wait_for(first.first_listening, stop):
            return False
        started = first.first_listening.result()
        self.devices = started.devices
        for number in range(1, self._worker_count):
            config = replace(self._config, number=number, compute=",".join(started.devices))
            device = {DEVICE_VARIABLE: str(number % started.peers)} if started.peers > 1 else {}
            self._add_worker(config, device)
        self.fronts += map(self._new_front, range(self._front_count or 0))
        sockets = self._listeners, self._http_listeners, self._local_sockets
        self._listening.enter_context(Dispatcher(*sockets, self.workers, self.fronts))
        ready = [x.first_ready for x in self.workers] + [x.first_ready for x in self.fronts]
        return all(_wait_for(each, stop) for each in ready)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        end = time.monotonic() + DRAIN_SECONDS + _EXIT_SECONDS
        self.may_log.set()
        for front in self.fronts:
            front.ask_to_stop()
        for worker in self.workers:
            worker.ask_to_stop(END_STREAMS if self.fronts else signal.SIGTERM)
        self._listening.close()  # Now, so that new clients are refused and not kept waiting.
        if self.fronts:  # They need their workers until their last calls have been answered.
            for front in self.fronts:
                front.wait_until_stopped(max(end - _EXIT_SECONDS / 2 - time.monotonic(), 0))
            for worker in self.workers:
                worker.ask_to_stop()
        self._listening_locally.close()
        for worker in self.workers:
            worker.wait_until_stopped(max(end - time.monotonic(), 0))
        self._listening.close()  # A worker that was still starting may have had them bound.
        self._listening_locally.close()

    def _add_worker(self, config: WorkerConfig, environment: dict[str, str]) -> WorkerSupervisor:
        assign = partial(self._assign, config.number)
        worker = WorkerSupervisor(config, environment, assign, self._history, self.may_log)
        self.workers.append(worker)
        return worker

    def _new_front(self, number: int) -> FrontSupervisor:
        config, worker = self._config, number % self._worker_count
        limits = config.settings.limits
        front = FrontConfig(
            number,
            len(self._listeners),
            bool(self._http_listeners),
            os.fsdecode(self._local_sockets[worker].listener.getsockname()),
            self._front_secret,
            config.settings.access,
            replace(limits, memory_bytes=limits.memory_bytes // self._worker_count),
            config.log_format,
            config.verbose,
        )
        return FrontSupervisor(front, self._listeners, self.workers[worker], self.may_log)

    def _assign(self, number: int, started: Started) -> tuple[Assignment, Sequence[socket.socket]]:
        """The address is bound only when the first worker has shown that its backends work."""
        if not self._listeners:
            self._worker_count = self._worker_count or started.peers
            permissions = self._config.settings.access.socket
            if (fronts := self._front_count) is None:
                fronts = default_fronts(usable_cores(), started.has_gpu)
            self._front_count = fronts and max(fronts, self._worker_count)
            queues = min(_QUEUES_PER_FRONT * fronts, _MOST_QUEUES) if fronts > 1 else 1
            self._listeners, self.address = self._listen(self.address, queues)
            if self.http_address:
                self._http_listeners, self.http_address = self._listen(self.http_address)
            if self.frigate_address:
                self._frigate_listeners, self.frigate_address = self._listen(self.frigate_address)
            for worker in range(self._worker_count):
                binding = listening_locally(self.address, worker > 0, permissions)
                self._local_sockets.append(self._listening_locally.enter_context(binding))
        local = self._local_sockets[number]
        # One worker has all of Frigate's detectors, so that it knows all their models.
        frigate = self._frigate_listeners if number == 0 else []
        grpc, http = ([], []) if self._front_count else (self._listeners, self._http_listeners)
        assignment = Assignment(
            self.address,
            self._worker_count,
            len(grpc),
            local.name,
            len(http),
            len(frigate),
            self._front_secret if self._front_count else "",
        )
        return assignment, [*grpc, local.listener, *http, *frigate]

    def _listen(self, address: Address, queues: int = 1) -> tuple[list[socket.socket], Address]:
        """Its sockets, and the address with the port that they took."""
        permissions = self._config.settings.access.socket
        listeners = self._listening.enter_context(listening(address, permissions, queues))
        port = 0 if address.socket_path else listeners[0].getsockname()[1]
        return listeners, replace(address, port=port)


def _wait_for(future: Future[Any], stop: threading.Event) -> bool:
    """False if `stop` is set first. It raises the future's exception."""
    while wait([future], SIGNAL_CHECK_SECONDS).not_done:
        if stop.is_set():
            return False
    future.result()
    return True
