"""A worker's metrics. Runs are counted only when somebody collects them, since that takes time."""

import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import prometheus_client as prometheus

from nndriver.errors import as_driver_error

_Result = TypeVar("_Result")

is_on = False

_registry = prometheus.CollectorRegistry()
prometheus.ProcessCollector(registry=_registry)
_RUNS = prometheus.Histogram(
    "nndriver_run_seconds",
    "From a request's arrival to its answer, waiting included.",
    ["model", "status"],
    registry=_registry,
    buckets=[float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5)],
)
BATCH_SIZE = prometheus.Histogram(
    "nndriver_batch_size",
    "Requests in one run, for models on a GPU or with --max-batch.",
    registry=_registry,
    buckets=[2**power for power in range(8)],
)
FALLBACKS = prometheus.Counter(
    "nndriver_fallbacks",
    "Times that part of a model went to a later backend.",
    ["cause"],
    registry=_registry,
)
for _cause in ("failed", "refused"):
    FALLBACKS.labels(_cause)
QUEUE = prometheus.Gauge("nndriver_queue_length", "Runs that wait.", registry=_registry)
MEMORY = prometheus.Gauge(
    "nndriver_memory_bytes", "What counts towards the limit memory_bytes.", registry=_registry
)
MODELS = prometheus.Gauge("nndriver_models", "Distinct compiled models.", registry=_registry)
SESSIONS = prometheus.Gauge("nndriver_sessions", "Open sessions.", registry=_registry)


def switch_on() -> None:
    global is_on
    is_on = True
    prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


def exposition() -> bytes:
    return prometheus.generate_latest(_registry)


@cache
def run_observer(model: str = "", status: str = "NONE") -> Callable[[float], None]:
    """Uploaded models have no name."""
    return _RUNS.labels(model, status).observe


def timed(model: str, run: Callable[[], _Result]) -> _Result:
    if not is_on:
        return run()
    start, status = time.perf_counter(), "NONE"
    try:
        return run()
    except Exception as error:
        status = as_driver_error(error).status.name
        raise
    finally:
        run_observer(model, status)(time.perf_counter() - start)
