"""Checks a request once, before anything is allocated or compiled for it."""

import numpy as np

from nndriver import budget, limits
from nndriver.engine.inputs import checked_inputs
from nndriver.engine.outputs import check_output_sizes
from nndriver.engine.queue import RequestQueue
from nndriver.engine.request import Request
from nndriver.engine.rows import split_rows


def admit(request: Request, queue: RequestQueue) -> None:
    """Raises a DriverError to refuse it."""
    if request.read_inputs:
        request.inputs = request.read_inputs()
    model, inputs, client = request.model, request.inputs, request.client
    executable = model.executable
    if request.rows > 1:
        request.parts = split_rows(request)
        for part in request.parts:
            admit(part, queue)
    elif type(inputs) is list and executable.usual_inputs == [
        type(each) is np.ndarray and (each.dtype, each.shape) for each in inputs
    ]:
        request.is_usual = True
        request.is_batchable = (
            model.batches is not None
            and request.sequence is None
            and not (request.output_sizes or request.output_room or request.stopwatch)
        )
    else:
        inputs = request.inputs = checked_inputs(executable.input_operands, inputs)
    if request.output_sizes is not None:
        check_output_sizes(executable.output_operands, request.output_sizes)
    if client is None:  # A program's own requests are its own affair.
        return
    active = limits.active
    if not request.is_usual or model.usual_bytes > active.request_bytes:
        size = sum(each.nbytes for each in inputs if isinstance(each, np.ndarray))
        limits.check("request_bytes", size, "the inputs")
    if queue.clients and (waiting := queue.length_of(client) + request.rows) > active.queue_length:
        limits.check("queue_length", waiting, "this client's waiting calls", transient=True)
    if request.message_bytes:
        account = budget.Account(client=client)
        request.charge = budget.Charge(request.message_bytes, "the request's message", account)
