"""The HTTP port for Prometheus and for probes. It answers while workers come and go."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from nndriver.errors import require
from nndriver.server.access.binding import cannot_listen
from nndriver.server.supervision.front_supervisor import FrontSupervisor
from nndriver.server.supervision.worker_supervisor import WorkerSupervisor
from nndriver.transport.address import Address

_LONGEST_ABSENCE_SECONDS = 120


class _WorkerMetrics(Collector):
    """Every worker's own metrics under the label `worker`, with its readiness and restarts."""

    def __init__(
        self, workers: Sequence[WorkerSupervisor], fronts: Sequence[FrontSupervisor]
    ) -> None:
        self._workers, self._fronts = workers, fronts

    def collect(self) -> Iterable[Metric]:
        ready = GaugeMetricFamily("nndriver_worker_ready", "1 if it is warm.", labels=["worker"])
        restarts = CounterMetricFamily(
            "nndriver_worker_restarts", "Workers that ended unasked.", labels=["worker", "cause"]
        )
        families: dict[str, Metric] = {}
        for supervisor in self._workers:
            worker = str(supervisor.number)
            ready.add_metric([worker], supervisor.is_ready)
            for cause, count in supervisor.restarts.items():
                restarts.add_metric([worker, cause], count)
            for each in text_string_to_metric_families(supervisor.scrape()):
                whole = Metric(each.name, each.documentation, each.type)
                families.setdefault(each.name, whole).samples += (
                    sample._replace(labels=sample.labels | {"worker": worker})
                    for sample in each.samples
                )
        fronts = CounterMetricFamily(
            "nndriver_front_restarts", "Fronts that ended unasked.", labels=["front"]
        )
        for front in self._fronts:
            fronts.add_metric([str(front.number)], front.restarts)
        return ready, restarts, fronts, *families.values()


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *arguments: object) -> None:
        pass


def _is_alive(workers: Sequence[WorkerSupervisor]) -> bool:
    longest_ago = time.monotonic() - _LONGEST_ABSENCE_SECONDS
    return all(each.down_since is None or each.down_since > longest_ago for each in workers)


@contextmanager
def serving_status(
    address: Address, workers: Sequence[WorkerSupervisor], fronts: Sequence[FrontSupervisor] = ()
) -> Iterator[int]:
    """Serves /metrics, /livez and /readyz in a thread, and gives the port."""
    require(address.socket_path is None, "metrics need HOST:PORT")
    registry = CollectorRegistry()
    registry.register(_WorkerMetrics(workers, fronts))
    metrics = make_wsgi_app(registry)

    def answer(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path, status = request["PATH_INFO"], HTTPStatus.NOT_FOUND
        if path == "/metrics":
            return metrics(request, respond)  # type: ignore[no-any-return]
        if path in ("/livez", "/readyz"):
            is_ready = any(x.is_ready for x in workers) and (
                not fronts or any(x.is_ready for x in fronts)
            )
            passes = _is_alive(workers) if path == "/livez" else is_ready
            status = HTTPStatus.OK if passes else HTTPStatus.SERVICE_UNAVAILABLE
        respond(f"{status.value} {status.phrase}", [("Content-Type", "text/plain")])
        return [f"{status.phrase}\n".encode()]

    class Server(ThreadingMixIn, WSGIServer):
        address_family = address.family
        daemon_threads = True

        def handle_error(self, *arguments: object) -> None:
            """Stays silent about a caller that went away or sent nothing."""

    try:
        server = make_server(*address.endpoint, answer, Server, _Handler)
    except OSError:
        raise cannot_listen(address) from None
    with server:
        threading.Thread(None, server.serve_forever, "nndriver-status", daemon=True).start()
        yield server.server_port
        server.shutdown()
