"""A compiled model, with what the scheduler needs to know of it."""

import math
import sys

from nndriver.compiler.executable import Executable
from nndriver.engine.batch_sizes import BatchSizes
from nndriver.engine.dumps import Dumps
from nndriver.engine.monitor import Monitor

RUNS_IN_FLIGHT = 2
"""Of one model on a GPU. One's copies overlap the other's kernels, and more would only wait."""


class LoadedModel:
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
        self.is_on_gpu = not executable.uses_cpu()
        usual = executable.usual_inputs or ()
        self.usual_bytes = sum(math.prod(shape) * dtype.itemsize for dtype, shape in usual)
        self.last_run_ns: float = math.inf
        # Any value of these is legal, and none decides a shape, a branch or an address.
        self.inert_inputs = frozenset(
            position
            for position, operand in enumerate(executable.input_operands)
            if operand.type.is_quantized or operand.type.dtype.kind == "f"
        )
        """With usual inputs: those whose change during a run would spoil only its numbers."""

    @property
    def concurrency(self) -> int:
        """How many of its runs may be in flight. Where it is batched, waiting fills the rows."""
        is_limited = self.is_on_gpu or (self.batches and self.batches.largest > 1)
        return RUNS_IN_FLIGHT if is_limited else sys.maxsize
