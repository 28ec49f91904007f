"""A worker's metrics. Runs are counted only when somebody collects them, since that takes time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal, get_args

import prometheus_client as prometheus

from nndriver.engine.request import Request
from nndriver.errors import DriverError

RefusalCause = Literal["access", "translation", "admission"]

is_on = False
relay_refusal: Callable[[RefusalCause], None] | None = None
"""Set in a front process, whose refusals its worker counts."""

_SIZES = [2**power for power in range(8)]


def _seconds_from(least_power: int) -> list[float]:
    return [float(f"{digits}e{power}") for power in range(least_power, 2) for digits in (1, 2.5, 5)]


_registry = prometheus.CollectorRegistry()
prometheus.ProcessCollector(registry=_registry)
_RUNS = prometheus.Histogram(
    "nndriver_run_seconds",
    "From a request's arrival to its answer, waiting included.",
    ["model", "status"],
    registry=_registry,
    buckets=_seconds_from(-4),
)
_WAITS = prometheus.Histogram(
    "nndriver_queue_seconds",
    "From a request's arrival to the start of its run.",
    ["model"],
    registry=_registry,
    buckets=_seconds_from(-5),
)
_REFUSALS = prometheus.Counter(
    "nndriver_refused_requests",
    "Requests that never reached the queue.",
    ["cause"],
    registry=_registry,
)
for _cause in get_args(RefusalCause):
    _REFUSALS.labels(_cause)
BATCH_SIZE = prometheus.Histogram(
    "nndriver_batch_size",
    "Requests in one run, for models on a GPU or with --max-batch.",
    registry=_registry,
    buckets=_SIZES,
)
_MODEL_BATCH_SIZE = prometheus.Histogram(
    "nndriver_model_batch_size",
    "As nndriver_batch_size, for each model.",
    ["model"],
    registry=_registry,
    buckets=_SIZES,
)
FALLBACKS = prometheus.Counter(
    "nndriver_fallbacks",
    "Times that part of a model went to a later backend.",
    ["cause"],
    registry=_registry,
)
for _cause in ("failed", "refused"):
    FALLBACKS.labels(_cause)
FRIGATE_FAILURES = prometheus.Counter(
    "nndriver_frigate_failures",
    "Messages from Frigate that failed. It takes a failed frame for an empty scene.",
    registry=_registry,
)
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


def count_request(request: Request, error: DriverError | None) -> None:
    """One that is done, or that admission has refused."""
    if (name := request.model_name) is None:
        return
    status = error.status.name if error else "NONE"
    _observer(_RUNS, name, status)((time.perf_counter_ns() - request.arrival_ns) / 1e9)
    if request.start_ns:
        _observer(_WAITS, name)((request.start_ns - request.arrival_ns) / 1e9)
    elif request.is_refused:
        count_refusal("admission")
    if request.batch_size and (request.model.batches or request.model.is_on_gpu):
        BATCH_SIZE.observe(request.batch_size)
        _observer(_MODEL_BATCH_SIZE, name)(request.batch_size)


def count_refusal(cause: RefusalCause) -> None:
    if relay_refusal:
        relay_refusal(cause)
    else:
        _REFUSALS.labels(cause).inc()


@contextmanager
def counting_refusals(model_name: str = "") -> Iterator[None]:
    """Around the translation of a call, which may fail before there is a request."""
    try:
        yield
    except DriverError as error:
        if is_on:
            _observer(_RUNS, model_name, error.status.name)(0)
            count_refusal("translation")
        raise


@cache
def _observer(histogram: prometheus.Histogram, *labels: str) -> Callable[[float], None]:
    """Looking labels up costs more than observing. Uploaded models have an empty name."""
    return histogram.labels(*labels).observe
