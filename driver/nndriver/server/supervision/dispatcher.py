"""Decides which worker accepts each new connection, and how long connections wait for one."""

import select
import socket
import threading
import time
from collections.abc import Sequence
from typing import Self

from nndriver.server.access.inherited import close_waiting_connections
from nndriver.server.access.local_socket import LocalSocket
from nndriver.server.supervision.worker_supervisor import WorkerSupervisor

_RETRY_SECONDS, _IDLE_SECONDS = 0.02, 0.25
_ACCEPT_SECONDS = 0.25  # A worker that takes longer to accept may be hung.


class Dispatcher:
    """Watches the listening sockets, and wakes the worker that has the fewest connections.

    The worker accepts by itself, so no data passes through this process. Until one does, a
    connection waits in the kernel's backlog.
    """

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        local_sockets: Sequence[LocalSocket],
        workers: Sequence[WorkerSupervisor],
        shared_listeners: Sequence[socket.socket] = (),
    ) -> None:
        """Workers need no waking for `shared_listeners`, nor for their own of `local_sockets`."""
        self._shared_listeners = shared_listeners
        self._listeners, self._local_sockets, self._workers = listeners, local_sockets, workers
        self._stopped = threading.Event()
        self._thread = threading.Thread(None, self._run, "nndriver-dispatcher", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        with select.epoll() as arrivals:
            for listener in self._listeners:
                arrivals.register(listener, select.EPOLLIN | select.EPOLLET)
            waiting_since: dict[int, float] = {}  # By the listener's position.
            while not self._stopped.is_set():
                arrivals.poll(_RETRY_SECONDS if waiting_since else _IDLE_SECONDS)
                now = time.monotonic()
                waiting_since = {
                    position: waiting_since.get(position, now)
                    for position, listener in enumerate(self._listeners)
                    if _has_connections(listener)
                }
                for position, since in waiting_since.items():
                    self._dispatch(position, is_overdue=now - since > _ACCEPT_SECONDS)
                for worker, local in zip(self._workers, self._local_sockets, strict=True):
                    if not (worker.is_listening or worker.is_awaited):
                        close_waiting_connections(local.listener)
                if not any(each.is_listening or each.is_awaited for each in self._workers):
                    for listener in self._shared_listeners:
                        close_waiting_connections(listener)

    def _dispatch(self, position: int, is_overdue: bool) -> None:
        workers = [each for each in self._workers if each.is_ready]
        if not workers and any(each.is_awaited for each in self._workers):
            return
        workers = workers or [each for each in self._workers if each.is_listening]
        if not workers:
            close_waiting_connections(self._listeners[position])
        if len(workers) > 1 and not is_overdue:
            workers = [min(workers, key=WorkerSupervisor.count_sockets)]
        for worker in workers:
            worker.wake(position)


def _has_connections(listener: socket.socket) -> bool:
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    return bool(poll.poll(0))
