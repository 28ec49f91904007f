"""A compiled model, with what the scheduler needs to know of it."""

import math
import sys

from nndriver.compiler.executable import Executable
from nndriver.engine.batch_sizes import BatchSizes
from nndriver.engine.dumps import Dumps
from nndriver.engine.monitor import Monitor
from nndriver.engine.step_batches import StepBatches

RUNS_IN_FLIGHT = 2
"""Of one model on a GPU. One's copies overlap the other's kernels, and more would only wait."""

QUICK_RUN_NS = 1_000_000


class LoadedModel:
    """A request names one of these, and so keeps it alive until the run is over."""

    def __init__(
        self,
        executable: Executable,
        monitor: Monitor | None = None,
        batches: BatchSizes | None = None,
        dumps: Dumps | None = None,
    ) -> None:
        self.executable, self.monitor, self.batches, self.dumps = (
            executable,
            monitor,
            batches,
            dumps,
        )
        self.steps: StepBatches | None = None
        self.is_on_gpu = not executable.uses_cpu()
        usual = executable.usual_inputs or ()
        self.usual_bytes = sum(math.prod(shape) * dtype.itemsize for dtype, shape in usual)
        self.is_quick = False
        """Its last run was so short that waiting for one costs less than waking a thread."""
        # Any value of these is legal, and none decides a shape, a branch or an address.
        self.inert_inputs = frozenset(
            position
            for position, operand in enumerate(executable.input_operands)
            if operand.type.is_quantized or operand.type.dtype.kind == "f"
        )
        """With usual inputs: those whose change during a run would spoil only its numbers."""

    @property
    def is_batched(self) -> bool:
        has_rows = self.steps is not None and bool(self.steps.groups)
        return has_rows or (self.batches is not None and self.batches.largest > 1)

    @property
    def concurrency(self) -> int:
        """How many of its runs may be in flight. Where it is batched, waiting fills the rows."""
        if self.steps and self.steps.groups:  # A second run would take streams from the first.
            return 1
        if self.batches and self.batches.largest > 1:
            return RUNS_IN_FLIGHT if self.batches.is_worth_overlapping else 1
        return RUNS_IN_FLIGHT if self.is_on_gpu else sys.maxsize
