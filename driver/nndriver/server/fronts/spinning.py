"""Keeps a front awake while its runs come one at a time.

Waking a process can take half as long as a quick run, and a run wakes a front twice: for its
request and for its answer. Under load a front never spins, since others need the core.
"""

import asyncio
from time import perf_counter

from nndriver.transport.slot import FRONT_SPIN_SECONDS, RELAY_SPIN_SECONDS, SlotEnd, SpinBackoff

_LONE_RUNS_BEFORE_SPINNING = 16
_LOOKS_PER_TURN = range(200)  # Since a turn of the event loop takes a system call.


class Spinner:
    """Used on the event loop, whose other work goes on during a spin."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lone_runs = 0
        self._for_answers, self._for_runs = SpinBackoff(), SpinBackoff()
        self._next_turn: asyncio.Handle | None = None

    def run_began(self, is_alone: bool) -> None:
        self._lone_runs = self._lone_runs + 1 if is_alone else 0
        if self._next_turn:
            self._next_turn.cancel()
            self._next_turn = None
            self._for_runs.succeeded()

    def run_ended(self) -> None:
        if self._lone_runs > _LONE_RUNS_BEFORE_SPINNING and self._for_runs.allows():
            self._await_run(perf_counter() + FRONT_SPIN_SECONDS)

    def may_await_answer(self) -> bool:
        return self._lone_runs > _LONE_RUNS_BEFORE_SPINNING and self._for_answers.allows()

    async def await_answer(self, end: SlotEnd) -> bool:
        """False if it gave up."""
        deadline = perf_counter() + RELAY_SPIN_SECONDS
        while self._lone_runs and perf_counter() < deadline:
            for _ in _LOOKS_PER_TURN:
                if end.has_message():
                    self._for_answers.succeeded()
                    return True
            await asyncio.sleep(0)
        self._for_answers.failed()
        return False

    def _await_run(self, deadline: float) -> None:
        """While a callback is due, the loop looks at its sockets without sleeping."""
        if perf_counter() < deadline:
            self._next_turn = self._loop.call_soon(self._await_run, deadline)
        else:
            self._next_turn = None
            self._for_runs.failed()
