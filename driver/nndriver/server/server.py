"""Starts and stops the gRPC server."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Self, cast

import grpc

from nndriver import budget, limits
from nndriver.engine.device import LocalDevice
from nndriver.server.access import tokens as access
from nndriver.server.access.binding import bind_server
from nndriver.server.access.inherited import InheritedListeners
from nndriver.server.calls.preparation import Models
from nndriver.server.calls.sessions import MAX_SESSIONS, Sessions
from nndriver.server.frontends.driver.servicer import Servicer
from nndriver.server.frontends.idle_calls import IdleCalls
from nndriver.server.frontends.shared_memory.listener import Listener
from nndriver.server.frontends.standard.registration import add_standard_services
from nndriver.server.models.cache import Library
from nndriver.server.models.named import NamedModels
from nndriver.server.monitoring import metrics
from nndriver.server.monitoring.watch import Watch
from nndriver.server.settings import DRAIN_SECONDS, Settings
from nndriver.transport.address import Address
from nndriver.transport.threads import Threads
from nndriver.transport.wire import MAX_MESSAGE_BYTES, PING_OPTIONS
from nndriver.v1.driver_pb2_grpc import add_DriverServicer_to_server

# Every open session, burst and waiting call has one. They are made on demand.
_MOST_THREADS = 4 * MAX_SESSIONS
MOST_CALLS_OF_A_CONNECTION = _MOST_THREADS // 4
"""Further ones wait in the client."""
_HOUSEKEEPING_SECONDS = 1
_ENVELOPE_BYTES = 2**20
_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_concurrent_streams", MOST_CALLS_OF_A_CONNECTION),
    ("grpc.http.overload_protection", 0),  # Or it refuses calls that keep within that number.
    *PING_OPTIONS,
]


def _largest_message() -> int:
    """gRPC refuses a larger one by its header."""
    content = max(limits.active.model_bytes, limits.active.request_bytes)
    return min(content + _ENVELOPE_BYTES, MAX_MESSAGE_BYTES)


class Server:
    """Serves from construction until `stop`."""

    def __init__(
        self,
        device: LocalDevice,
        address: Address,
        settings: Settings | None = None,
        watch: Watch | None = None,
        *,
        is_one_of_many: bool = False,
        inherited: InheritedListeners | None = None,
    ) -> None:
        settings = settings or Settings()
        self._threads = Threads(_MOST_THREADS)
        self.library, self._idle = Library(device, watch or Watch(), settings), IdleCalls()
        models = Models(Sessions(), self.library)
        servicer = Servicer(device, models, settings, self._idle)
        options = [
            *_OPTIONS,
            ("grpc.max_receive_message_length", _largest_message()),
            ("grpc.so_reuseport", 0),  # Or a second service would silently share the port.
        ]
        self._server = grpc.server(
            cast(ThreadPoolExecutor, self._threads),
            interceptors=access.interceptors(settings.access),
            options=options,
        )
        add_DriverServicer_to_server(servicer, self._server)
        self.named_models = NamedModels(self.library, settings.model_files, settings.model_folder)
        self._health = add_standard_services(self._server, self.named_models, self._idle)
        self.address = bind_server(self._server, address, settings.access, inherited)
        """With the real port, where 0 asked for any."""
        self._listener = Listener(models, self._threads)
        self._listener.start(None if is_one_of_many else address.socket_path)
        servicer.local_socket = self._listener.name
        if metrics.is_on:
            metrics.QUEUE.set_function(self.library.count_waiting)
            metrics.MEMORY.set_function(budget.bytes_in_use)
            metrics.MODELS.set_function(self.library.__len__)
            metrics.SESSIONS.set_function(models.sessions.__len__)
        self._server.start()
        self._stopped = threading.Event()
        self._housekeeper = threading.Thread(None, self._keep_house, "nndriver-house", daemon=True)
        self._housekeeper.start()

    def load_models(self, strict: bool) -> None:
        """Warms the named models, and then reports ready. See `NamedModels.load`."""
        self.named_models.load(strict)
        self._health.begin_serving()

    def stop(self) -> None:
        """Takes no new calls, and lets those in flight finish."""
        end = time.monotonic() + DRAIN_SECONDS
        self._health.drain()
        self.named_models.stop()
        self._listener.stop()
        stopped = self._server.stop(DRAIN_SECONDS)
        self._idle.end()
        stopped.wait()
        self._threads.wait_until_idle(end - time.monotonic())
        self.named_models.join(end - time.monotonic())
        self._stopped.set()
        self._housekeeper.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _keep_house(self) -> None:
        while not self._stopped.wait(_HOUSEKEEPING_SECONDS):
            self.library.drop_idle()
