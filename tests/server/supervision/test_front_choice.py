"""Which front gets each connection."""

import math
from types import SimpleNamespace

import pytest

from nndriver.server.supervision import front_supervisor
from nndriver.server.supervision.dispatcher import Dispatcher


class Front(front_supervisor.FrontSupervisor):
    """It starts no process."""

    def __init__(self, number, connections, woken, silence=0):
        super().__init__(SimpleNamespace(number=number), [], SimpleNamespace(is_ready=True), None)
        self._process = SimpleNamespace(silence=silence, wake=lambda _: woken.append(number))
        self._is_up, self._connections = True, connections

    def _run(self):
        pass


@pytest.mark.parametrize(
    ("burst_seconds", "expected"), [(math.inf, [1, 2, 0, 1]), (0, [1, 1, 2, 1])]
)
def test_connections_that_arrive_together_go_to_different_fronts(
    monkeypatch, burst_seconds, expected
):
    monkeypatch.setattr(front_supervisor, "_BURST_SECONDS", burst_seconds)
    woken = []
    fronts = [Front(number, count, woken) for number, count in enumerate([9, 0, 2])]
    dispatcher = Dispatcher([None], [], [], [], [*fronts, Front(3, 0, woken, silence=60)])
    for _ in expected:
        dispatcher._dispatch(0, is_overdue=False)
    assert woken == expected
