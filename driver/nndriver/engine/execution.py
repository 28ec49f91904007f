"""Runs one request, or several as the rows of a batch. The scheduler has given it its turn."""

import math
import time
from collections.abc import Callable

import numpy as np

from nndriver.engine.batch_sizes import BatchSizes, by_row, run_rows
from nndriver.engine.model import QUICK_RUN_NS
from nndriver.engine.outputs import check_room
from nndriver.engine.request import Request
from nndriver.engine.step_batches import StepBatches
from nndriver.errors import DriverError, detached
from nndriver.model.types import Array


def run_alone(request: Request) -> None:
    """Leaves the outputs or the error in the request."""
    model, inputs = request.model, request.inputs
    executable, monitor, dumps = model.executable, model.monitor, model.dumps
    if monitor:
        monitor.begin(request)
    start = request.start_ns = time.perf_counter_ns()
    try:
        if request.is_cancelled or request.deadline < math.inf:
            request.check()
        shared = request.shared_inputs
        if shared and not (request.is_usual and model.inert_inputs.issuperset(shared)):
            inputs = _private_inputs(request)
        is_timed = request.stopwatch is not None
        dump = dumps and request.model_name is not None and dumps.begin(inputs, request)
        if request.state and executable.is_stateful:
            outputs = request.state.step(
                executable, inputs, request, request.output_sizes, request.is_usual
            )
        else:
            outputs = executable.run(inputs, request, request.output_room, request.is_usual)
            if request.output_sizes is not None:
                check_room(outputs, request.output_sizes)
        if dumps and dump:
            dumps.end(dump, outputs, request)
        end = request.end_ns = time.perf_counter_ns()
        if is_timed and request.stopwatch:
            request.timing = executable.timing(request.stopwatch, end - request.arrival_ns)
        request.outputs, request.batch_size, model.is_quick = outputs, 1, end - start < QUICK_RUN_NS
        if model.batches and request.is_batchable:
            model.batches.note_run(1, end - start)
    except Exception as cause:
        request.error = detached(cause)
    finally:
        if monitor:
            monitor.end(request, request.error)


def run_batch(requests: list[Request], batches: BatchSizes, size: int) -> bool:
    """False if it failed, and no request has a result."""
    start = time.perf_counter_ns()
    for request in requests:
        request.start_ns = start
        if request.is_cancelled or request.deadline < math.inf:
            request.error = _error_of(request.check)
    rows = [each.inputs for each in requests] + [requests[-1].inputs] * (size - len(requests))
    if (outputs := run_rows(batches.executables[size], rows, requests[0].model.monitor)) is None:
        return False
    # Further rows are padding, and go to nobody.
    for request, its_outputs in zip(requests, by_row(outputs, size), strict=False):
        request.outputs = its_outputs
    requests[0].batch_size, requests[0].end_ns = len(requests), time.perf_counter_ns()
    batches.note_run(size, requests[0].end_ns - start)
    return True


def run_steps(requests: list[Request], batches: StepBatches) -> list[Request]:
    """Each is of another stream. It gives those that no batch has run, and that have no error."""
    start, by_stream = time.perf_counter_ns(), {}
    for request in requests:
        request.start_ns = start
        if request.is_cancelled or request.deadline < math.inf:
            request.error = _error_of(request.check)
        if request.state and not request.error:
            by_stream[request.state] = request
    for batch in batches.run(by_stream):
        for stream, outputs in batch.items():
            (request := by_stream.pop(stream)).outputs = outputs
        if batch:
            request.batch_size, request.end_ns = len(batch), time.perf_counter_ns()
    return [*by_stream.values()]


def _private_inputs(request: Request) -> list[Array]:
    """Copies those that another process could change between a check and a use."""
    copied = {*request.shared_inputs} - (request.model.inert_inputs if request.is_usual else set())
    return [np.array(each) if at in copied else each for at, each in enumerate(request.inputs)]


def _error_of(check: Callable[[], None]) -> DriverError | None:
    try:
        check()
    except DriverError as error:
        return detached(error)
    return None
