"""Which models the ends of workers are held against."""

import threading
import time

import pytest

from nndriver import DriverError, ErrorStatus
from nndriver.backend.context import RunLimits
from nndriver.server.monitoring.ledger import Entry
from nndriver.server.monitoring.watch import Watch
from nndriver.server.supervision.crash_history import (
    CRASHES_BEFORE_REFUSAL,
    HISTORY_SECONDS,
    CrashHistory,
    WorkerExit,
)

KILLER, BYSTANDER, OTHER = (bytes([each]) * 32 for each in range(3))


def crash(*digests):
    jobs = [Entry(1, each, True, True) for each in digests]
    return WorkerExit("crash", "crashed", jobs, jobs)


def test_a_crash_with_two_suspects_counts_against_neither():
    history = CrashHistory()
    for _ in range(2 * CRASHES_BEFORE_REFUSAL):
        verdicts = history.record(crash(KILLER, BYSTANDER))
    assert not verdicts.refused
    for _ in range(CRASHES_BEFORE_REFUSAL):
        verdicts = history.record(crash(KILLER))
    assert [*verdicts.refused] == [KILLER.hex()]


def test_a_repeat_suspect_is_blamed_before_a_newcomer():
    history = CrashHistory()
    for number in range(CRASHES_BEFORE_REFUSAL + 1):
        verdicts = history.record(crash(KILLER, bytes([9 + number]) * 32))
    assert [*verdicts.refused] == [KILLER.hex()]


def test_crashes_and_refusals_expire(monkeypatch):
    history = CrashHistory()
    for _ in range(CRASHES_BEFORE_REFUSAL):
        watch = Watch(verdicts=history.record(crash(KILLER)))
    with pytest.raises(DriverError, match="keeps crashing"):
        watch.admit(KILLER, False)
    later = time.monotonic() + HISTORY_SECONDS + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    watch.admit(KILLER, False)
    assert not history.record(crash(KILLER)).refused


def test_only_a_repeat_of_an_interrupted_call_is_turned_away():
    watch = Watch(verdicts=CrashHistory().record(crash(KILLER)))
    watch.admit(KILLER, False)
    watch.admit(OTHER, True)
    with pytest.raises(DriverError, match="crashed during this call") as caught:
        watch.admit(KILLER, True)
    assert caught.value.status is ErrorStatus.DEVICE_UNAVAILABLE


def test_suspects_never_run_together():
    watch = Watch(verdicts=CrashHistory().record(crash(KILLER, BYSTANDER)))
    seen = []

    def look():
        time.sleep(0.002)
        seen.append({each.digest for each in watch.ledger.entries()})

    def work(digest):
        monitor = watch.monitor(digest)
        for _ in range(50):
            monitor.begin(run := RunLimits())
            look()
            monitor.end(run, None)

    threads = [threading.Thread(target=work, args=[each]) for each in (KILLER, BYSTANDER, OTHER)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert len(seen) == 150 and not any({KILLER, BYSTANDER} <= each for each in seen)
    assert not watch.ledger.entries()
