"""Bursts in shared memory that plain `execute` borrows, so that it does not pay for gRPC."""

import os
import time
import weakref
from typing import TYPE_CHECKING

from nndriver.client.burst import SharedBurst, open_shared_burst
from nndriver.client.session import Session
from nndriver.client.sharing import MOST_IDLE_TRAY_BYTES
from nndriver.errors import DriverError
from nndriver.interface import Inputs
from nndriver.model.types import Array

if TYPE_CHECKING:
    from nndriver.client.model import RemotePreparedModel

RUNS_BEFORE_A_LANE = 3
MOST_LANES = 16
"""Of a session, which leaves most of its descriptors to pools and the user's own bursts."""
_RUNS_AFTER_A_REFUSAL = 256
_STALE_SECONDS = 5.0


class Lanes:
    """Of one model in one session. They close when this is dropped."""

    def __init__(self, session: Session, handle: str) -> None:
        self._session, self._handle = session, handle
        self._owner = os.getpid()
        self._idle: list[SharedBurst] = []
        self._is_open = True
        self._runs_to_wait = RUNS_BEFORE_A_LANE
        self._last_use = 0.0

    def execute(self, prepared: "RemotePreparedModel", inputs: Inputs) -> list[Array] | None:
        """None where no lane can be had, and nothing has run."""
        if os.getpid() != self._owner:
            return None
        try:
            lane = self._idle.pop()
        except IndexError:
            if (opened := self._open(prepared)) is None:
                return None
            lane = opened
        try:
            return lane.run(inputs)
        except DriverError:
            raise
        except BaseException:
            lane.close()
            raise
        finally:
            self._give_back(lane)

    def close(self) -> None:
        """A run in flight finishes. Otherwise the service has let go of the model on return."""
        self._is_open = False
        for lane in self._take_idle():
            lane.close_and_wait()

    def give_way(self) -> bool:
        """So that a model that is no longer used does not keep the session's lanes."""
        is_stale = time.monotonic() - self._last_use > _STALE_SECONDS
        lanes = self._take_idle() if is_stale else []
        for lane in lanes:
            self._drop(lane)
        return bool(lanes)

    def _open(self, prepared: "RemotePreparedModel") -> SharedBurst | None:
        session = self._session
        if self._runs_to_wait > 0 or not session.shares_memory:
            self._runs_to_wait -= 1
            return None
        with session.lanes_lock:
            if len(session.lanes) >= MOST_LANES and not any(
                each.give_way() for each in session.lane_holders
            ):
                return None
            # Only a proxy, or the model and its lanes would keep each other.
            lane = open_shared_burst(weakref.proxy(prepared), session.sharing, self._handle)
            if lane is None:
                self._runs_to_wait = _RUNS_AFTER_A_REFUSAL
                return None
            session.lanes.add(lane)
            session.lane_holders.add(self)
        return lane

    def _give_back(self, lane: SharedBurst) -> None:
        if lane.is_open and lane.tray.size <= MOST_IDLE_TRAY_BYTES:
            self._last_use = time.monotonic()
            self._idle.append(lane)
            if not self._is_open:
                self.close()
        else:
            self._drop(lane)

    def _drop(self, lane: SharedBurst) -> None:
        lane.close()
        self._runs_to_wait = RUNS_BEFORE_A_LANE

    def _take_idle(self) -> list[SharedBurst]:
        """One by one, since other threads take them too."""
        taken = []
        try:
            while True:
                taken.append(self._idle.pop())
        except IndexError:
            return taken
