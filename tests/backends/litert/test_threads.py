"""The choice of the number of threads, on stated timings."""

import os
from types import SimpleNamespace

import pytest

import nndriver
from nndriver_litert import threads, workload
from nndriver_litert.session import InterpreterSession
from nndriver_litert.threads import Load, ThreadSearch
from tests.support.graphs import from_net
from tests.support.models import noise

LIGHT, HEAVY = 0, 10**12


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))


@pytest.mark.parametrize(
    ("work", "milliseconds", "tried", "best"),
    [
        (LIGHT, {1: 0.05}, [1], 1),
        (LIGHT, {1: 1, 2: 1.1, 4: 1}, [1, 2, 4], 1),
        (LIGHT, {1: 1, 2: 1.1, 4: 0.5, 8: 0.495, 16: 2}, [1, 2, 4, 8, 16], 4),
        (HEAVY, {4: 90, 8: 50, 16: 30}, [8, 4, 16], 16),
        (HEAVY, {1: 40, 2: 30, 4: 90, 8: 200}, [8, 4, 2, 1], 2),
    ],
)
def test_it_ends_at_the_best(work, milliseconds, tried, best):
    search, counts = ThreadSearch(work), []
    while not search.is_over:
        counts.append(search.threads)
        search.record(search.threads, milliseconds[search.threads] / 1e3)
    assert ([*dict.fromkeys(counts)], search.threads) == (tried, best)


@pytest.mark.parametrize("disturbed", [range(5), range(30, 1000)], ids=["at first", "later"])
def test_a_disturbance_does_not_decide(disturbed):
    search, runs = ThreadSearch(HEAVY), 0
    while not search.is_over:
        seconds = 0.02 if search.threads != 8 else 0.03 if runs in disturbed else 0.01
        search.record(search.threads, seconds)
        runs += 1
    assert search.threads == 8


def test_a_count_is_kept_until_its_runs_outweigh_a_new_session():
    search = ThreadSearch(HEAVY)
    for _ in range(15):
        search.record(8, 0.5, opening_seconds=1)
    search.record(2, 100)  # From a session that is older than the count.
    assert search.threads == 8
    search.record(8, 0.5, opening_seconds=1)
    assert search.threads == 4


def test_a_heavy_file_is_timed_only_in_its_callers_runs(monkeypatch):
    def noted(self, inputs):
        counts.append(self.threads)
        return run(self, inputs)

    counts, run, x = [], InterpreterSession.run, noise((4, 4))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(2))
    monkeypatch.setattr(InterpreterSession, "run", noted)
    for name, value in {"_LIGHT_WORK": 0, "_WORK_PER_THREAD": 1, "_RUNNING_PER_OPENING": 0}.items():
        monkeypatch.setattr(threads, name, value)
    model = from_net(
        lambda n: n.op("FULLY_CONNECTED", n.input((4, 4)), x, None, table="FullyConnected")
    )
    prepared = nndriver.open("litert").prepare(model)
    assert not counts
    for _ in range(100):
        assert prepared.execute([x])[0] == pytest.approx(x @ x.T, abs=1e-5)
    assert (len(counts), counts[0], {*counts}, len({*counts[80:]})) == (100, 2, {1, 2}, 1)


@pytest.mark.parametrize(
    ("spacing", "length", "calls"), [(1, 1, 1), (9, 1, 1), (1, 1.2, 1), (1, 2, 2), (1, 5, 5)]
)
def test_load_is_the_number_of_calls_at_once(spacing, length, calls):
    load = Load()
    alone = [load.record(n * spacing, n * spacing + length, opening_seconds=1) for n in range(40)]
    assert (load.calls, all(alone[1:])) == (calls, length <= spacing)


def test_idle_time_does_not_hide_bursts():
    load = Load()
    for start in range(0, 2000, 100):
        for row in range(7):
            load.record(start, start + row + 1, opening_seconds=2)
    assert load.calls == 4


def test_runs_share_the_cores_while_they_overlap(monkeypatch):
    def timed(self, inputs):
        counts.append(self.threads)
        clock.now += calls - 1 + (1 / self.threads if calls == 1 else 1)
        return run(self, inputs)

    counts, run, x = [], InterpreterSession.run, noise((4, 4))
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(workload, "time", clock)
    monkeypatch.setattr(InterpreterSession, "run", timed)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(4))
    monkeypatch.setattr(threads, "_LIGHT_WORK", 0)
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 1)
    model = from_net(
        lambda n: n.op("FULLY_CONNECTED", n.input((4, 4)), x, None, table="FullyConnected")
    )
    prepared = nndriver.open("litert").prepare(model)
    for calls, share in ((1, 4), (2, 2), (8, 1), (1, 4)):
        for _ in range(12):
            clock.now -= calls - 1  # It began before the last one ended.
            assert prepared.execute([x])[0] == pytest.approx(x @ x.T, abs=1e-5)
        assert counts[-1] == share
