"""Shares cases among processes, each with a device of its own.

Threads would not do: OpenCL drivers build one program at a time in a process, and a backend that
crashes or hangs must cost one case and not the whole report.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Self

from nndriver.errors import DriverError, ErrorStatus
from nndriver.interface import Capabilities, Device
from nndriver.tools.conformance.cases import Case
from nndriver.tools.conformance.example import SIGNED, UNSIGNED
from nndriver.tools.conformance.runs import Outcome, Result, check_case, runs_of
from nndriver.tools.conformance.variants import Run

Opener = Callable[[], Device]
"""Opens the device under test. Each worker calls it, so it must be picklable."""

_device: Device  # Set only in a worker.


def _exit_with_parent() -> None:
    """Leaves Ctrl-C to the parent, and exits when the parent ends for any reason."""

    def watch_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch_parent, daemon=True).start()


def _open_device(opener: Opener) -> tuple[int, Capabilities]:
    global _device
    _device = opener()
    return os.getpid(), _device.get_capabilities()


def _check_case(case: Case, runs: Collection[Run]) -> list[Result]:
    return check_case(_device, case, runs)


def batches(cases: Iterable[Case]) -> list[list[Case]]:
    """Cases that are likely to share kernels, longest batch first.

    The variations of an example end in the same operation and outputs. A signed case goes with
    the unsigned one, whose twin it often is.
    """
    groups: defaultdict[Hashable, list[Case]] = defaultdict(list)
    for case in cases:
        outputs = (
            (UNSIGNED if kind == SIGNED else kind, *sorted(shape)) for kind, shape in case.outputs
        )
        groups[case.document["main"]["operations"][-1]["type"], *outputs].append(case)
    return sorted(groups.values(), key=len, reverse=True)


class _Worker:
    """One process with an open device. It is restarted after a crash or a timeout."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self.cases: deque[Case] = deque()
        """The rest of its batch of cases. The first is the one that it is running."""
        self.since = 0.0
        self.start()

    def start(self) -> None:
        # Spawned, because neither gRPC nor OpenCL survives a fork.
        self._process = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _exit_with_parent
        )
        self._opened = self._process.submit(_open_device, self._opener)
        self._task: Future[list[Result]] | None = None

    def capabilities(self) -> Capabilities:
        try:
            return self._opened.result()[1]
        except BrokenProcessPool:
            message = "a worker crashed while it opened the device"
            raise DriverError(ErrorStatus.DEVICE_UNAVAILABLE, message) from None

    def begin(self, runs: Collection[Run]) -> Future[list[Result]]:
        self.capabilities()
        self.since = time.monotonic()
        self._task = self._process.submit(_check_case, self.cases[0], runs)
        return self._task

    def stop(self) -> None:
        if self._task is not None and not self._task.done():
            with suppress(ProcessLookupError):
                os.kill(self._opened.result()[0], signal.SIGKILL)
        self._process.shutdown()


class Workers:
    """A pool of processes that run conformance cases."""

    def __init__(self, opener: Opener, count: int) -> None:
        self._workers = [_Worker(opener) for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.stop()

    def capabilities(self) -> Capabilities:
        return self._workers[0].capabilities()

    def check(
        self, cases: Iterable[Case], runs: Collection[Run], timeout: float
    ) -> Iterator[list[Result]]:
        """The results of each case, as it ends. `timeout` is in seconds, for all of its runs."""
        waiting = deque(batches(cases))
        busy: dict[Future[list[Result]], _Worker] = {}

        def start_next_case(worker: _Worker) -> None:
            if waiting and not worker.cases:
                worker.cases.extend(waiting.popleft())
            if worker.cases:
                busy[worker.begin(runs)] = worker

        for worker in self._workers:
            start_next_case(worker)
        while busy:
            deadline = min(worker.since for worker in busy.values()) + timeout
            wait(busy, max(deadline - time.monotonic(), 0), FIRST_COMPLETED)
            for task, worker in list(busy.items()):
                if task.done() or time.monotonic() - worker.since >= timeout:
                    del busy[task]
                    results = _collect(task, worker, runs)
                    start_next_case(worker)
                    yield results


def _collect(task: Future[list[Result]], worker: _Worker, runs: Collection[Run]) -> list[Result]:
    case, seconds = worker.cases.popleft(), time.monotonic() - worker.since
    try:
        return task.result(timeout=0)
    except BrokenProcessPool:
        reason = "the process crashed during this case"
    except TimeoutError:
        reason = f"the case did not end in {seconds:.0f} s"
    worker.stop()
    worker.start()
    lost = runs_of(case, runs)
    return [
        Result(case.spec, case.name, run, Outcome.FAILED, reason, seconds / len(lost))
        for run in lost
    ]
