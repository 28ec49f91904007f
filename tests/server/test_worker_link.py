"""A front's runs while its worker dies, whose sockets do not all close at once."""

import asyncio

import pytest

from nndriver.server.calls.preparation import Caller
from nndriver.server.fronts import worker_link
from nndriver.server.fronts.slot import WorkerGone


class Session:
    """The first is a dying worker's: it fails every call, and ends some time after the first."""

    def __init__(self, is_dying, has_idle_slot):
        self.is_dying, self.has_idle_slot, self.ended = is_dying, has_idle_slot, asyncio.Event()

    def take_idle(self, *_):
        return self if self.has_idle_slot else None

    async def open_slot(self, _):
        await self.run()
        return self

    async def run(self, *_):
        if self.is_dying:
            asyncio.get_running_loop().call_later(0.02, self.ended.set)
            raise WorkerGone
        return "answer"

    def give_back(self, _):
        pass

    async def close(self, _):
        pass


@pytest.mark.parametrize(
    ("has_idle_slot", "expected"), [(True, ["gone", "answer"]), (False, ["answer", "answer"])]
)
def test_only_a_run_that_may_have_begun_is_lost(monkeypatch, has_idle_slot, expected):
    lives = iter([True, False])
    monkeypatch.setattr(worker_link, "ask", lambda *_: "granted")
    monkeypatch.setattr(worker_link, "_DYING_SECONDS", 60)
    monkeypatch.setattr(
        worker_link, "WorkerSession", lambda *_: Session(next(lives), has_idle_slot)
    )

    async def outcome(link):
        try:
            return await link.run("infer", b"", [], Caller("a client", True), None, str)
        except WorkerGone:
            return "gone"

    async def two_runs():
        link = worker_link.WorkerLink("path", "secret")
        connecting = asyncio.create_task(link.keep_connected())
        outcomes = [await outcome(link), await outcome(link)]
        connecting.cancel()
        return outcomes

    assert asyncio.run(two_runs()) == expected
