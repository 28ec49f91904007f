"""What the steps of a program need to know of the run that they are part of."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from nndriver.backend.context import RunLimits
from nndriver.backend.contract import KernelTime, Workload
from nndriver.model.types import Array

WHOLE_GRAPH = "whole graph"
"""The name of the one kernel of a workload that cannot tell its kernels apart."""


@dataclass
class Stopwatch:
    """Adds up a run's time inside backends, and on request the time of each kernel."""

    per_kernel: bool
    device_ns: int = 0
    kernels: list[KernelTime] = field(default_factory=list)
    _end_ns: int = 0

    def run(
        self, workload: Workload, inputs: list[Array], limits: RunLimits, nodes: tuple[int, ...]
    ) -> list[Array]:
        """`nodes` are the positions of the operations that the workload computes."""
        start, kernels = time.perf_counter_ns(), list[KernelTime]()
        if self.per_kernel:
            outputs, kernels = workload.profile(inputs)
        else:
            outputs = workload.run_within(inputs, limits)
        self.device_ns += time.perf_counter_ns() - start
        self._append(
            [replace(k, operations=nodes) if k.name == WHOLE_GRAPH else k for k in kernels]
        )
        return outputs

    def absorb(self, inner: "Stopwatch", name: str, position: int) -> None:
        """Counts a subgraph's kernels as one, since their number varies from run to run."""
        self.device_ns += inner.device_ns
        if self.per_kernel:
            moved = sum(each.bytes_moved for each in inner.kernels)
            arithmetic = sum(each.arithmetic for each in inner.kernels)
            self._append([KernelTime(name, (position,), inner._end_ns, 0, moved, arithmetic)])

    def _append(self, kernels: list[KernelTime]) -> None:
        """After all earlier ones. Where the backend gives no starts, they ran one by one."""
        origin, has_starts = self._end_ns, any(each.start_ns for each in kernels)
        for kernel in kernels:
            start = origin + kernel.start_ns if has_starts else self._end_ns
            self.kernels.append(replace(kernel, start_ns=start))
            self._end_ns = max(self._end_ns, start + kernel.duration_ns)


@dataclass(slots=True, eq=False, kw_only=True)
class RunContext(RunLimits):
    """The default one has no limits, and measures nothing."""

    stopwatch: Stopwatch | None = None
    compilations: int = 0
    """How often the run has met shapes that had no plan yet."""
    while_compiling: Callable[[Any], AbstractContextManager[object]] = nullcontext
    """Given this context, and entered around each such compilation."""

    def compiling(self) -> AbstractContextManager[object]:
        self.compilations += 1
        return self.while_compiling(self)
