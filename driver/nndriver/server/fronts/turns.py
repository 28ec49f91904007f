"""Shares a front's slots among its clients, and bounds the calls that wait for one."""

import asyncio
from collections import deque
from collections.abc import Hashable

from nndriver import limits
from nndriver.budget import Account, Charge
from nndriver.errors import DriverError
from nndriver.server.monitoring import metrics


class Turns:
    """A semaphore at which clients take turns, and of which none can hold more than half."""

    def __init__(self, count: int) -> None:
        self._count, self._share = count, max(count // 2, 1)
        self.taken = 0
        self._held: dict[Hashable, int] = {}
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}
        """The client whose turn is next comes first."""

    def try_take(self, client: Hashable) -> bool:
        held = self._held.get(client, 0)
        if self.taken >= self._count or held >= self._share:
            return False
        self.taken += 1
        self._held[client] = held + 1
        return True

    async def wait(self, client: Hashable, message_bytes: int) -> None:
        """After `try_take` has failed. It returns with a turn taken."""
        try:
            waiting = len(self._waiting.get(client, ())) + 1
            limits.check("queue_length", waiting, "this client's waiting calls", transient=True)
            charge = Charge(message_bytes, "the request's message", Account(client=client))
        except DriverError:
            metrics.count_refusal("admission")
            raise
        turn = asyncio.get_running_loop().create_future()
        queue = self._waiting.setdefault(client, deque())
        queue.append(turn)
        try:
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if turn.done():
                self.give_back(client)
            else:
                queue.remove(turn)
                if not queue:
                    del self._waiting[client]
            raise
        finally:
            charge.release()

    def give_back(self, client: Hashable) -> None:
        self.taken -= 1
        if held := self._held.pop(client) - 1:
            self._held[client] = held
        for each in self._waiting:
            if self.try_take(each):
                queue = self._waiting.pop(each)
                queue.popleft().set_result(None)
                if queue:
                    self._waiting[each] = queue
                return
