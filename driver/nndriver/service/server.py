"""Starts and stops the gRPC server."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self, cast

import grpc

from nndriver.errors import DriverError, ErrorStatus, require
from nndriver.runtime.local import LocalDevice
from nndriver.service.address import Address
from nndriver.service.dumps import Dumps
from nndriver.service.library import Library
from nndriver.service.listener import Listener
from nndriver.service.models import Models
from nndriver.service.named_models import NamedModels
from nndriver.service.servicer import Servicer
from nndriver.service.sessions import MAX_SESSIONS, Sessions
from nndriver.service.settings import Settings
from nndriver.service.standard import StandardServices
from nndriver.service.store import Store
from nndriver.service.threads import Threads
from nndriver.service.watch import Watch
from nndriver.service.wire import MESSAGE_OPTIONS
from nndriver.v1.driver_pb2_grpc import add_DriverServicer_to_server

# Every open session, burst and waiting call has one. They are made on demand.
_MOST_THREADS = 4 * MAX_SESSIONS
_DRAIN_SECONDS = 30
_HOUSEKEEPING_SECONDS = 1
_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second service would silently share the port.
    # A host that vanishes sends no goodbye: pings end its sessions.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Server:
    """Serves from construction until `stop`."""

    def __init__(
        self,
        device: LocalDevice,
        address: Address,
        settings: Settings | None = None,
        watch: Watch | None = None,
    ) -> None:
        settings, self._watch = settings or Settings(), watch or Watch()
        self._threads = Threads(_MOST_THREADS)
        store = Store(settings.store_folder) if settings.store_folder else None
        dumps = Dumps(settings.dump_folder, settings.profile) if settings.dump_folder else None
        self.library = Library(device, self._watch, store)
        models = Models(Sessions(), self.library, dumps)
        self._servicer = Servicer(device, models, settings)
        self._server = grpc.server(cast(ThreadPoolExecutor, self._threads), options=_OPTIONS)
        add_DriverServicer_to_server(self._servicer, self._server)
        self.named_models = NamedModels(self.library, settings.model_files, settings.model_folder)
        self._standard = StandardServices(self._server, self.named_models)
        self.address = replace(address, port=self._bind(address))
        """With the real port, where 0 asked for any."""
        self._listener = Listener(models, self._threads)
        self._listener.start(address)
        self._servicer.local_socket = self._listener.name
        self._server.start()
        self._stopped = threading.Event()
        self._housekeeper = threading.Thread(None, self._keep_house, "nndriver-house", daemon=True)
        self._housekeeper.start()

    def load_models(self, strict: bool) -> None:
        """Warms the named models, and then reports ready. See `NamedModels.load`."""
        self.named_models.load(strict)
        self._standard.health.begin_serving()

    def stop(self) -> None:
        """Takes no new calls, and lets those in flight finish."""
        end = time.monotonic() + _DRAIN_SECONDS
        self._standard.drain()
        self.named_models.stop()
        self._listener.stop()
        stopped = self._server.stop(_DRAIN_SECONDS)
        self._servicer.end_idle_calls()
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

    def _bind(self, address: Address) -> int:
        if address.socket_path is not None:
            _check_socket_is_free(address.socket_path)
        umask = os.umask(0o177)  # The socket is private to its owner from its first moment.
        try:
            return self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE,
                f"cannot listen on {address}: it is in use, or not yours to use",
            ) from None
        finally:
            os.umask(umask)


def _check_socket_is_free(path: Path) -> None:
    """gRPC unlinks a socket that is in its way, even a live one."""
    require(path.parent.is_dir(), f"cannot listen on {path}: its folder does not exist")
    require(path.is_socket() or not path.exists(), f"cannot listen on {path}: a file is there")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE, f"cannot listen on {path}: a service already does"
            )
