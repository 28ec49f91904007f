"""Triton's statistics of one model, from which perf_analyzer tells queueing from computing."""

import threading
import time
from collections import defaultdict

from nndriver.engine.request import Request
from nndriver.v1 import inference_pb2 as pb


class Statistics:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._successes = self._failures = self._rows = self._last_ns = 0
        self._queue_ns = self._compute_ns = self._output_ns = self._failure_ns = 0
        self._runs: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        """By batch size: how many there were, and their time."""

    def add_success(self, request: Request, rows: int, done_ns: int) -> None:
        """Its outputs have just been delivered, which began at `done_ns`."""
        now = time.perf_counter_ns()
        with self._lock:
            self._successes += 1
            self._rows += rows
            self._last_ns = now
            self._queue_ns += request.start_ns - request.arrival_ns
            self._compute_ns += done_ns - request.start_ns
            self._output_ns += now - done_ns
            for each in request.parts or (request,):
                if each.batch_size:
                    runs = self._runs[each.batch_size if request.parts or rows == 1 else rows]
                    runs[0] += 1
                    runs[1] += each.end_ns - each.start_ns

    def add_failure(self, request: Request | None) -> None:
        """None stands for one that was refused before it reached the engine."""
        now = time.perf_counter_ns()
        with self._lock:
            self._failures += 1
            self._failure_ns += now - request.arrival_ns if request else 0

    def fill(self, message: pb.ModelStatistics) -> None:
        stats = message.inference_stats
        with self._lock:
            successes, total_ns = self._successes, self._queue_ns + self._compute_ns
            for duration, count, ns in (
                (stats.success, successes, total_ns + self._output_ns),
                (stats.fail, self._failures, self._failure_ns),
                (stats.queue, successes, self._queue_ns),
                (stats.compute_input, successes, 0),
                (stats.compute_infer, successes, self._compute_ns),
                (stats.compute_output, successes, self._output_ns),
                (stats.cache_hit, 0, 0),
                (stats.cache_miss, 0, 0),
            ):
                duration.count, duration.ns = count, ns
            for size, (count, ns) in sorted(self._runs.items()):
                message.batch_stats.add(
                    batch_size=size, compute_infer=pb.StatisticDuration(count=count, ns=ns)
                )
                message.execution_count += count
            message.inference_count = self._rows
            if successes:
                age_ns = time.perf_counter_ns() - self._last_ns
                message.last_inference = (time.time_ns() - age_ns) // 10**6
