"""Which models the ends of workers are held against."""

import threading
import time

import pytest

from nndriver import DriverError, ErrorStatus
from nndriver.backend.context import Terms
from nndriver.engine.scheduler import Scheduler
from nndriver.server.monitoring.ledger import Entry
from nndriver.server.monitoring.watch import Watch
from nndriver.server.supervision.blame import MEMORY_SECONDS, STRIKES, Blame, Ending

KILLER, BYSTANDER, OTHER = (bytes([each]) * 32 for each in range(3))


def crash(*digests):
    jobs = [Entry(1, each, True, True) for each in digests]
    return Ending("crash", "crashed", jobs, jobs)


def test_company_is_not_guilt():
    blame = Blame()
    for _ in range(2 * STRIKES):
        verdicts = blame.judge(crash(KILLER, BYSTANDER))
    assert not verdicts.refused
    for _ in range(STRIKES):
        verdicts = blame.judge(crash(KILLER))
    assert [*verdicts.refused] == [KILLER.hex()]


def test_a_repeat_suspect_is_blamed_before_a_newcomer():
    blame = Blame()
    for number in range(STRIKES + 1):
        verdicts = blame.judge(crash(KILLER, bytes([9 + number]) * 32))
    assert [*verdicts.refused] == [KILLER.hex()]


def test_strikes_and_refusals_lapse(monkeypatch):
    blame = Blame()
    for _ in range(STRIKES):
        watch = Watch(verdicts=blame.judge(crash(KILLER)))
    with pytest.raises(DriverError, match="keeps crashing"):
        watch.admit(KILLER, False)
    later = time.monotonic() + MEMORY_SECONDS + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    watch.admit(KILLER, False)
    assert not blame.judge(crash(KILLER)).refused


def test_only_a_repeat_of_an_interrupted_call_is_turned_away():
    watch = Watch(verdicts=Blame().judge(crash(KILLER)))
    watch.admit(KILLER, False)
    watch.admit(OTHER, True)
    with pytest.raises(DriverError, match="crashed during this call") as caught:
        watch.admit(KILLER, True)
    assert caught.value.status is ErrorStatus.DEVICE_UNAVAILABLE


def test_suspects_never_run_together():
    watch, scheduler = Watch(verdicts=Blame().judge(crash(KILLER, BYSTANDER))), Scheduler(3)
    seen = []

    def look():
        time.sleep(0.002)
        seen.append({each.digest for each in watch.ledger.entries()})

    def work(digest):
        terms = Terms(guard=watch.guard(digest, is_run=True))
        for _ in range(50):
            scheduler.run(terms, look)

    threads = [threading.Thread(target=work, args=[each]) for each in (KILLER, BYSTANDER, OTHER)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert len(seen) == 150 and not any({KILLER, BYSTANDER} <= each for each in seen)
    assert not watch.ledger.entries()
