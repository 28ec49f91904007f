"""The runs in flight on one device, and the rules for starting another."""

from collections.abc import Hashable, Iterable

from nndriver.engine.queue import are_alike
from nndriver.engine.request import Request


class Turns:
    """The scheduler's lock guards every change."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Sets and not counts, so that clearing up after an interrupt can safely be done twice.
        self.running: set[Request] = set()
        """The first request of each run."""
        self.sequences: dict[Hashable, Request] = {}
        """The request that has each sequence's turn."""

    def can_start(self, request: Request) -> bool:
        model, running = request.model, self.running
        # One worker keeps a GPU busier with quick runs than two, which mostly swap the GIL.
        if _is_quick_on_gpu(request) and any(x.done and _is_quick_on_gpu(x) for x in running):
            return False
        return (
            len(running) < self.limit
            and sum([each.model is model for each in running]) < model.concurrency
            and request.sequence not in self.sequences
        )

    def try_start(self, request: Request) -> bool:
        if (self.running or self.sequences) and not self.can_start(request):
            return False
        self.running.add(request)
        if request.sequence is not None:
            self.sequences[request.sequence] = request
        return True

    def try_start_together(self, requests: list[Request]) -> bool:
        """As one run, if they are one request, the rows of a batch, or steps that have rows."""
        first, count = requests[0], len(requests)
        if count == 1 or (count <= first.most_rows and are_alike(*requests)):
            return self.try_start(first)
        steps = {x.sequence: x for x in requests if x.model is first.model and x.has_row}
        is_free = len(steps) == count and steps.keys().isdisjoint(self.sequences)
        if starts := is_free and self.try_start(first):
            self.sequences |= steps
        return starts

    def try_join(self, step: Request) -> bool:
        """Gives it its stream's turn, for a batch that another step has started."""
        return step.is_batchable_step and self.sequences.setdefault(step.sequence, step) is step

    def end(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.running.discard(request)
            if self.sequences.get(request.sequence) is request:
                del self.sequences[request.sequence]


def _is_quick_on_gpu(request: Request) -> bool:
    model = request.model
    return model.is_on_gpu and model.is_quick and not model.is_batched
