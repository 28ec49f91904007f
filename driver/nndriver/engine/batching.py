"""Gathers waiting requests into a batch, for a thread that the scheduler has given a turn."""

import time
from collections.abc import Sequence
from typing import Protocol

from nndriver.engine.batch_sizes import BatchSizes
from nndriver.engine.execution import run_alone, run_batch
from nndriver.engine.request import Request
from nndriver.engine.step_batches import StepBatches

_POLL_SECONDS = 50e-6


class Waiting(Protocol):
    """The scheduler's queue, as a batch sees it."""

    def take_rows(self, like: Request, most: int) -> Sequence[Request]:
        """Requests that can share a batch with this one."""

    def take_steps(self, like: Request) -> Sequence[Request]:
        """The next step of each other stream of its model. Each then has its stream's turn."""

    def await_steps(self, steps: StepBatches, seconds: float) -> None:
        """Until it is worth looking for the awaited steps again, and for no longer than this."""

    def put_back(self, requests: list[Request]) -> None:
        """They were taken and did not run."""


def run_as_batch(requests: list[Request], batches: BatchSizes, waiting: Waiting) -> list[Request]:
    """Gives those that are done. The others are back in the queue."""
    with batches.filling:
        _fill(requests, batches, waiting)
    try:
        size = batches.size_for(len(requests))
        requests, surplus = requests[:size], requests[size:]
        if surplus:
            waiting.put_back(surplus)
        batches.last_size = len(requests)
        has_run = run_batch(requests, batches, size)
    finally:
        batches.running.release()
    with batches.filling:  # Lets the next batch start, or the device would idle during the answers.
        pass
    return requests if has_run else _run_again_alone(requests, waiting)


def gather_steps(requests: list[Request], steps: StepBatches, waiting: Waiting) -> None:
    """Adds the waiting steps of other streams, and those that come while that is worth a wait."""
    awaited, has_waited, has_paid = steps.awaited, False, False
    awaited.difference_update([id(each.state) for each in requests])
    now = latest = time.perf_counter()
    while True:
        is_complete = not awaited  # Read first, since a step leaves it when it is queued.
        if arrived := waiting.take_steps(requests[0]):
            requests += arrived
            awaited.difference_update([id(each.state) for each in arrived])
            latest, has_paid = now, has_waited
        if is_complete or (seconds := latest + steps.wait_seconds - now) <= 0:
            break
        if awaited:
            waiting.await_steps(steps, seconds)
            now, has_waited = time.perf_counter(), True
    if has_waited:
        steps.note_wait(has_paid or not awaited)


def _fill(requests: list[Request], batches: BatchSizes, waiting: Waiting) -> None:
    """Adds requests until it holds `batches.running`.

    So a batch grows only while the device is busy, and never waits for a request to arrive.
    """
    most, has_turn = batches.largest, batches.running.acquire(blocking=False)
    while True:
        requests += waiting.take_rows(requests[0], most - len(requests))
        if has_turn:
            return
        has_turn = batches.running.acquire(timeout=_POLL_SECONDS if len(requests) < most else -1)


def _run_again_alone(requests: list[Request], waiting: Waiting) -> list[Request]:
    """So that only the request at fault fails."""
    first, *others = requests
    for request in requests:
        request.is_batchable = False
    waiting.put_back(others)
    run_alone(first)
    return [first]
