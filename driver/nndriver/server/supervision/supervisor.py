"""Starts a worker for each device, and stops them all."""

import threading
import time
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from nndriver.backend.contract import DEVICE_VARIABLE
from nndriver.server.access.binding import check_is_free
from nndriver.server.settings import DRAIN_SECONDS
from nndriver.server.supervision.blame import Blame
from nndriver.server.supervision.keeper import Keeper
from nndriver.server.supervision.messages import Order, Post, Started
from nndriver.server.supervision.process import SIGNAL_CHECK_SECONDS
from nndriver.server.supervision.relay import Relay
from nndriver.transport.address import Address

_EXIT_SECONDS = 3


class Supervisor:
    def __init__(self, order: Order, address: Address, workers: int | None) -> None:
        self._order, self._count = order, workers or 0
        self.address = address
        """With the real port, once started."""
        self.devices: dict[str, str] = {}
        """By backend."""
        self.keepers: list[Keeper] = []
        self.may_log = threading.Event()
        """Workers keep their logs back until this is set."""
        self._blame = Blame()
        self._held = ExitStack()
        self._relay_folder: Path | None = None

    def start(self, stop: threading.Event) -> bool:
        """Waits until every worker is ready. False if `stop` came first."""
        self._add_keeper(self._order, {})
        if not _comes(self.keepers[0].first_listening, stop):
            return False
        started, address = self.keepers[0].first_listening.result()
        self.devices = started.devices
        if self._relay_folder:
            self._held.enter_context(Relay(self.address, self.keepers))
        else:
            self.address = address
        for number in range(1, self._count):
            order = replace(self._order, number=number, compute=",".join(started.devices))
            device = {DEVICE_VARIABLE: str(number % started.peers)} if started.peers > 1 else {}
            self._add_keeper(order, device)
        return all(_comes(keeper.first_ready, stop) for keeper in self.keepers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        end = time.monotonic() + DRAIN_SECONDS + _EXIT_SECONDS
        self.may_log.set()
        with self._held:
            for keeper in self.keepers:
                keeper.ask_to_stop()
            for keeper in self.keepers:
                keeper.wait_until_stopped(max(end - time.monotonic(), 0))

    def _add_keeper(self, order: Order, environment: dict[str, str]) -> None:
        find_post = partial(self._post, order.number)
        self.keepers.append(Keeper(order, environment, find_post, self._blame, self.may_log))

    def _post(self, number: int, started: Started) -> Post:
        self._count = self._count or started.peers
        if number == 0 and self._count > 1:
            check_is_free(self.address)
            if self.address.socket_path:  # Processes can share a port, but not a socket's path.
                temporary = TemporaryDirectory(prefix="nndriver-")
                self._relay_folder = Path(self._held.enter_context(temporary))
        folder = self._relay_folder
        return Post(Address(folder / str(number)) if folder else self.address, self._count)


def _comes(future: Future[Any], stop: threading.Event) -> bool:
    """Raises what it raises."""
    while wait([future], SIGNAL_CHECK_SECONDS).not_done:
        if stop.is_set():
            return False
    future.result()
    return True
