"""Decides which child accepts each new connection, and how long connections wait for one."""

import select
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from nndriver.server.access.inherited import close_waiting_connections
from nndriver.server.access.local_socket import LocalSocket
from nndriver.server.supervision.front_supervisor import FrontSupervisor
from nndriver.server.supervision.worker_supervisor import WorkerSupervisor

_RETRY_SECONDS, _IDLE_SECONDS = 0.02, 0.25
_ACCEPT_SECONDS = 0.25  # A worker that takes longer to accept may be hung.
_MOST_AT_ONCE = 1024  # So that a flood of HTTP connections does not hold up gRPC's.

_Child = WorkerSupervisor | FrontSupervisor


class Dispatcher:
    """Watches the listening sockets, and wakes the child that has the fewest connections.

    That is a front if there are any, and otherwise a worker. It accepts by itself, so no data
    passes through this process. Until one does, a connection waits in the kernel's backlog.
    """

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        http_listeners: Sequence[socket.socket],
        local_sockets: Sequence[LocalSocket],
        workers: Sequence[WorkerSupervisor],
        fronts: Sequence[FrontSupervisor],
    ) -> None:
        """Workers need no waking for `http_listeners`, nor for their own of `local_sockets`."""
        self._listeners = [*listeners, *(http_listeners if fronts else ())]
        self._shared_listeners = () if fronts else http_listeners
        self._first_http = len(listeners)
        self._local_sockets, self._workers = local_sockets, workers
        self._children: list[_Child] = [*(fronts or workers)]
        """The one that was last given a connection comes last, and so loses a tie."""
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
            retry_at: dict[int, float] = {}
            while not self._stopped.is_set():
                arrived = dict(arrivals.poll(_RETRY_SECONDS if waiting_since else _IDLE_SECONDS))
                now = time.monotonic()
                waiting_since = {
                    position: waiting_since.get(position, now)
                    for position in _with_connections(self._listeners)
                }
                for position, since in waiting_since.items():
                    is_new = self._listeners[position].fileno() in arrived
                    if is_new or now >= retry_at.get(position, now):
                        retry_at[position] = now + _RETRY_SECONDS
                        self._dispatch(position, is_overdue=now - since > _ACCEPT_SECONDS)
                for worker, local in zip(self._workers, self._local_sockets, strict=True):
                    if not (worker.is_listening or worker.is_awaited):
                        close_waiting_connections(local.listener)
                if not any(each.is_listening or each.is_awaited for each in self._workers):
                    for listener in self._shared_listeners:
                        close_waiting_connections(listener)

    def _dispatch(self, position: int, is_overdue: bool) -> None:
        children = [each for each in self._children if each.is_ready]
        if not children and any(each.is_awaited for each in self._children):
            return
        children = children or [each for each in self._children if each.is_listening]
        if not children:
            close_waiting_connections(self._listeners[position])
        elif position >= self._first_http:
            self._hand_over(self._listeners[position], children)
        else:
            for child in children if is_overdue else [self._least_busy(children)]:
                child.wake(position)

    def _hand_over(self, listener: socket.socket, fronts: list[_Child]) -> None:
        """Unlike gRPC, the HTTP server can adopt a connection, so each is placed by itself."""
        with suppress(OSError):
            for _ in range(_MOST_AT_ONCE):
                with listener.accept()[0] as connection:
                    for _ in fronts:
                        front = self._least_busy(fronts)
                        if isinstance(front, FrontSupervisor) and front.hand_over(connection):
                            break
                        fronts = [each for each in fronts if each is not front]
                if not fronts:
                    return

    def _least_busy(self, children: list[_Child]) -> _Child:
        if len(children) == 1:
            return children[0]
        chosen = min((x for x in self._children if x in children), key=lambda x: x.load())
        self._children.remove(chosen)
        self._children.append(chosen)
        return chosen


def _with_connections(listeners: Sequence[socket.socket]) -> list[int]:
    """Their positions."""
    poll = select.poll()
    for listener in listeners:
        poll.register(listener, select.POLLIN)
    ready = dict(poll.poll(0))
    return [position for position, each in enumerate(listeners) if each.fileno() in ready]
