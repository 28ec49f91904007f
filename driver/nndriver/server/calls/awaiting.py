"""Lets a coroutine wait for work on other threads, so that no call holds a thread of its own."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from nndriver.engine.request import Request
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, detached

_Response = TypeVar("_Response")


async def completed(
    scheduler: Scheduler, request: Request, respond: Callable[[Request], _Response]
) -> _Response:
    """Submits the request, and gives what `respond` makes of it. Cancelling cancels the request.

    `respond` runs on the thread that ran the request, where large copies hold up no other call.
    """
    loop = asyncio.get_running_loop()
    finished: asyncio.Future[None] = loop.create_future()
    outcome: list[_Response | DriverError] = []

    def done(request: Request) -> None:
        try:
            outcome.append(respond(request))
        except Exception as cause:
            outcome.append(detached(cause))
        loop.call_soon_threadsafe(lambda: None if finished.done() else finished.set_result(None))

    request.done = done
    scheduler.submit(request)
    try:
        await finished
    except asyncio.CancelledError:
        scheduler.cancel(request)
        raise
    if isinstance(outcome[0], DriverError):
        raise outcome.pop()  # type: ignore[misc]
    return outcome[0]


def free_in_background(objects: list[object]) -> asyncio.Future[None]:
    """Freeing a model can take a backend long. It is done even if the call is cancelled."""
    return asyncio.shield(asyncio.get_running_loop().run_in_executor(None, objects.clear))
