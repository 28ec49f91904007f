"""The worker: the backends and the gRPC server, in a process that its supervisor can replace."""

import logging
import os
import signal
import socket
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from nndriver import limits
from nndriver.backend.contract import DeviceType
from nndriver.backend.discovery import Backends, start_backends
from nndriver.engine.device import LocalDevice
from nndriver.errors import DriverError
from nndriver.interface import FallbackWarning
from nndriver.server.access.inherited import InheritedListeners
from nndriver.server.access.local_socket import LocalSocket
from nndriver.server.frontends.heap import keep_freed_memory
from nndriver.server.monitoring import logs, metrics
from nndriver.server.monitoring.ledger import Ledger
from nndriver.server.monitoring.watch import Watch
from nndriver.server.server import Server
from nndriver.server.supervision.child import (
    HEARTBEAT_SECONDS,
    SIGNAL_CHECK_SECONDS,
    allow_all_descriptors,
    begin_as_child,
)
from nndriver.server.supervision.messages import (
    Assignment,
    Draining,
    Listening,
    Ready,
    Started,
    WorkerConfig,
    receive,
    receive_descriptor,
    send,
)
from nndriver.server.supervision.process import DEVICE_LOST, END_STREAMS

_log = logging.getLogger("nndriver.server.supervision.worker")


def main() -> None:
    link, descriptors = begin_as_child()
    _prepare_process()
    scrapes: Connection = Connection(descriptors[0])
    ledger = Ledger(descriptors[1])
    with suppress(EOFError, BrokenPipeError):  # The supervisor has gone.
        config = receive(link, WorkerConfig)
        log = logs.configure(config.log_format, config.verbose, hold=True, worker=config.number)
        try:
            _serve(config, link, scrapes, ledger, log)
        except DriverError as error:
            log.release_records()
            send(link, error)


def _prepare_process() -> None:
    with suppress(OSError):  # When memory runs out, Linux should take this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    warnings.simplefilter("always", FallbackWarning)
    warnings.showwarning = _log_warning


def _serve(
    config: WorkerConfig,
    link: Connection,
    scrapes: Connection,
    ledger: Ledger,
    log: logs.DeferredHandler,
) -> None:
    backends = start_backends(config.compute)
    threading.Thread(None, _send_heartbeats, "nndriver-heartbeat", (ledger,), daemon=True).start()
    # After the backends have started, because an OpenCL compiler installs handlers of its own.
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    device = LocalDevice(
        backends,
        fp16_enabled=config.fp16_enabled,
        by_cost=config.by_cost,
        concurrent_runs=config.concurrent_runs,
    )
    devices = {name: backend.device for name, backend in backends.items()}
    has_gpu = any(backend.device_type is not DeviceType.CPU for backend in backends.values())
    send(link, Started(devices, max(backend.peers for backend in backends.values()), has_gpu))
    assignment = receive(link, Assignment)
    if assignment.front_secret:
        allow_all_descriptors()
    descriptors = [receive_descriptor(link) for _ in range(assignment.listeners)]
    local = LocalSocket(socket.socket(fileno=receive_descriptor(link)), assignment.local_socket)
    http, frigate = (
        [socket.socket(fileno=receive_descriptor(link)) for _ in range(count)]
        for count in (assignment.http_listeners, assignment.frigate_listeners)
    )
    inherited = InheritedListeners(descriptors, local, http, frigate)
    watch = Watch(ledger, config.verdicts, partial(_exit_if_device_is_lost, backends))
    if config.is_metered:
        metrics.switch_on()
        threading.Thread(None, _answer_scrapes, "nndriver-metrics", (scrapes,), daemon=True).start()
    most = config.settings.limits
    with (
        limits.applied(replace(most, memory_bytes=most.memory_bytes // assignment.workers)),
        device,
        Server(
            device,
            assignment.address,
            config.settings,
            watch,
            inherited=inherited,
            front_secret=assignment.front_secret,
        ) as server,
    ):
        signal.signal(END_STREAMS, lambda *_: server.end_streams())
        try:
            send(link, Listening(), inherited.placeholders.values())
            server.load_models(strict=not config.is_restart)
            if not assignment.front_secret:
                keep_freed_memory()
            send(link, Ready())
            receive(link, Ready)
            log.release_records()
            # A signal that lands on another thread does not interrupt an endless wait.
            while not stop.wait(SIGNAL_CHECK_SECONDS):
                pass
            send(link, Draining())
        finally:
            inherited.detach()


def _send_heartbeats(ledger: Ledger) -> None:
    while True:
        ledger.beat()
        time.sleep(HEARTBEAT_SECONDS)


def _answer_scrapes(scrapes: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            scrapes.recv_bytes()
            scrapes.send_bytes(metrics.exposition())


def _exit_if_device_is_lost(backends: Backends) -> None:
    """A GPU context that has faulted fails every later call. Only a new process gets another."""
    if any(backend.is_lost() for backend in backends.values()):
        os._exit(DEVICE_LOST)


def _log_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    if category is FallbackWarning:
        metrics.FALLBACKS.labels("failed").inc()
    _log.warning("%s", message)


if __name__ == "__main__":
    main()
