"""When a front spins, on a clock that each look moves on."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from nndriver.server.fronts import spinning
from nndriver.transport import slot

TURNS = 5


@pytest.fixture
def clock(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(spinning, "perf_counter", ticks.__next__)
    for module, name in (spinning, "FRONT_SPIN"), (spinning, "RELAY_SPIN"), (slot, "SPIN"):
        monkeypatch.setattr(module, f"{name}_SECONDS", TURNS)
    return ticks


def after_lone_runs():
    spinner = spinning.Spinner()
    for _ in range(spinning._LONE_RUNS_BEFORE_SPINNING + 1):
        assert not spinner.may_await_answer()
        spinner.run_began(is_alone=True)
    return spinner


@pytest.mark.parametrize(
    ("then", "looks"),
    [
        (lambda spinner: None, TURNS + 1),
        (lambda spinner: spinner.run_began(is_alone=True), 2),
    ],
    ids=["no run comes", "a run comes"],
)
def test_the_spin_for_the_next_run_ends(clock, then, looks):
    async def spin():
        (spinner := after_lone_runs()).run_ended()
        then(spinner)
        for _ in range(4 * TURNS):
            await asyncio.sleep(0)

    asyncio.run(spin())
    assert next(clock) == looks


def test_the_spin_for_an_answer_ends_and_load_stops_all_spins(clock):
    async def spin():
        spinner = after_lone_runs()
        assert spinner.may_await_answer()
        for has_come in (True, False):
            end = SimpleNamespace(has_message=has_come.__bool__)
            assert await spinner.await_answer(end) is has_come
        before = next(clock)
        spinner.run_began(is_alone=False)
        spinner.run_ended()
        assert not spinner.may_await_answer() and next(clock) == before + 1

    asyncio.run(spin())
