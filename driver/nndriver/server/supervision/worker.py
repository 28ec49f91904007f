"""The worker: the backends and the gRPC server, in a process that may be lost."""

import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from nndriver import limits
from nndriver.backend.discovery import Backends, start_backends
from nndriver.engine.device import LocalDevice
from nndriver.errors import DriverError
from nndriver.interface import FallbackWarning
from nndriver.server.monitoring import logs, metrics
from nndriver.server.monitoring.ledger import Ledger
from nndriver.server.monitoring.watch import Watch
from nndriver.server.server import Server
from nndriver.server.supervision.messages import (
    Listening,
    Order,
    Post,
    Ready,
    Started,
    receive,
    send,
)
from nndriver.server.supervision.process import DEVICE_LOST, HEARTBEAT_SECONDS, SIGNAL_CHECK_SECONDS

_SET_PARENT_DEATH_SIGNAL = 1

_log = logging.getLogger("nndriver.server.supervision.worker")


def main() -> None:
    _prepare_process()
    descriptors = [*map(int, sys.argv[1:])]
    for each in descriptors:
        os.set_inheritable(each, False)
    link: Connection = Connection(descriptors[0])
    scrapes: Connection = Connection(descriptors[1])
    ledger = Ledger(descriptors[2])
    with suppress(EOFError, BrokenPipeError):  # The supervisor has gone.
        order = receive(link, Order)
        held = logs.configure(order.log_format, order.verbose, hold=True, worker=order.number)
        try:
            _serve(order, link, scrapes, ledger, held)
        except DriverError as error:
            held.release_records()
            send(link, error)


def _prepare_process() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the supervisor too.
    with suppress(OSError):  # When memory runs out, Linux should take this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable(all_threads=False)
    warnings.simplefilter("always", FallbackWarning)
    warnings.showwarning = _log_warning


def _serve(
    order: Order, link: Connection, scrapes: Connection, ledger: Ledger, held: logs.Hold
) -> None:
    backends = start_backends(order.compute)
    threading.Thread(None, _beat, "nndriver-heartbeat", (ledger,), daemon=True).start()
    # After the backends have started, because an OpenCL compiler installs handlers of its own.
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    device = LocalDevice(
        backends,
        fp16_enabled=order.fp16_enabled,
        by_cost=order.by_cost,
        concurrent_runs=order.concurrent_runs,
    )
    devices = {name: backend.device for name, backend in backends.items()}
    send(link, Started(devices, max(backend.peers for backend in backends.values())))
    post = receive(link, Post)
    watch = Watch(ledger, order.verdicts, partial(_end_if_lost, backends))
    if order.is_metered:
        metrics.switch_on()
        threading.Thread(None, _answer, "nndriver-metrics", (scrapes,), daemon=True).start()
    most = order.settings.limits
    with (
        limits.applied(replace(most, memory_bytes=most.memory_bytes // post.workers)),
        device,
        Server(
            device, post.address, order.settings, watch, is_one_of_many=post.workers > 1
        ) as server,
    ):
        send(link, Listening(server.address))
        server.load_models(strict=not order.is_restart)
        send(link, Ready())
        receive(link, Ready)
        held.release_records()
        # A signal that lands on another thread does not interrupt an endless wait.
        while not stop.wait(SIGNAL_CHECK_SECONDS):
            pass


def _beat(ledger: Ledger) -> None:
    while True:
        ledger.beat()
        time.sleep(HEARTBEAT_SECONDS)


def _answer(scrapes: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            scrapes.recv_bytes()
            scrapes.send_bytes(metrics.exposition())


def _end_if_lost(backends: Backends) -> None:
    """A GPU's context that has faulted fails every later call, and only a new process heals it."""
    if any(backend.is_lost() for backend in backends.values()):
        os._exit(DEVICE_LOST)


def _log_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    if category is FallbackWarning:
        metrics.FALLBACKS.labels("failed").inc()
    _log.warning("%s", message)


if __name__ == "__main__":
    main()
