"""`nndriver serve`."""

import signal
import threading
from typing import Annotated

import typer

from nndriver.cli import common
from nndriver.errors import require
from nndriver.runtime.discovery import start_backends
from nndriver.runtime.local import LocalDevice
from nndriver.service.address import DEFAULT_ADDRESS, Address
from nndriver.service.server import Server

_SIGNAL_CHECK_SECONDS = 0.5


def serve(
    listen: Annotated[
        str, typer.Option(help="unix:PATH or HOST:PORT. Port 0 takes any that is free.")
    ] = DEFAULT_ADDRESS,
    compute: common.Compute = None,
    fp16_enabled: Annotated[
        bool,
        typer.Option(
            "--fp16-enabled", "-f", help="Run models that are marked as relaxed in half precision."
        ),
    ] = False,
    allow_insecure: Annotated[
        bool,
        typer.Option(
            "--allow-insecure",
            help="Listen beyond loopback, with no encryption and no check of who calls.",
        ),
    ] = False,
) -> None:
    """Run the gRPC service until SIGTERM or Ctrl-C."""
    address = Address.parse(listen)
    require(
        address.is_local or allow_insecure,
        f"anyone who can reach {address} could use this service; pass --allow-insecure to allow it",
    )
    backends = start_backends(compute)
    # After the backends have started, because an OpenCL compiler installs handlers of its own.
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    with (
        LocalDevice(backends, fp16_enabled=fp16_enabled, by_cost=compute is None) as device,
        Server(device, address) as server,
    ):
        listed = ", ".join(f"{name} ({backend.device})" for name, backend in backends.items())
        common.note(f"nndriver listens on {server.address} with {listed}")
        # A signal that lands on another thread does not interrupt an endless wait.
        while not stop.wait(_SIGNAL_CHECK_SECONDS):
            pass
