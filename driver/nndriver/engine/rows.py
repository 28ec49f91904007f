"""A request with several rows becomes one request for each row, which are batched like any."""

from collections.abc import Callable

import numpy as np

from nndriver.engine.request import Request
from nndriver.errors import detached


def split_rows(request: Request) -> list[Request]:
    """Their inputs are views of the request's. They have no client until they are admitted."""
    return [
        Request(
            request.model,
            [each[row : row + 1] for each in request.inputs],
            priority=request.priority,
            shared_inputs=request.shared_inputs,
            model_name=request.model_name,
            arrival_ns=request.arrival_ns,
            deadline=request.deadline,
            loop_timeout=request.loop_timeout,
            while_compiling=request.while_compiling,
        )
        for row in range(request.rows)
    ]


def join_when_done(request: Request, finish: Callable[[Request], None]) -> None:
    """After its last row, the request gets their joined outputs or first error, and is finished."""
    remaining = [*range(len(request.parts))]

    def row_done(_: Request) -> None:
        if remaining.pop() == 0:  # A pop is atomic, so one thread takes the last.
            _join(request)
            finish(request)

    for part in request.parts:
        part.client, part.done = request.client, row_done
    request.model_name = None  # The metrics count its rows.


def _join(request: Request) -> None:
    parts = request.parts
    request.start_ns = min(each.start_ns for each in parts)
    request.error = next((each.error for each in parts if each.error), None)
    if request.error is None:
        by_output = zip(*(each.outputs for each in parts), strict=True)
        try:
            request.outputs = [np.concatenate(rows) for rows in by_output]
        except Exception as cause:
            request.error = detached(cause)
    for part in parts:
        part.error = part.outputs = None
