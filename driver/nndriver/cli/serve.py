"""`nndriver serve`."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from nndriver import limits
from nndriver.cli import arm_options as arm
from nndriver.cli import common
from nndriver.cli.limit_option import Limit, parse_limits
from nndriver.cli.model_options import ModelFolder, Models, model_files
from nndriver.errors import DriverError, require
from nndriver.hal.registry import Registration, own_socket
from nndriver.runtime.discovery import start_backends
from nndriver.runtime.local import LocalDevice
from nndriver.service.address import DEFAULT_ADDRESS, Address
from nndriver.service.server import Server
from nndriver.service.settings import Settings

_SIGNAL_CHECK_SECONDS = 0.5


def serve(
    context: typer.Context,
    listen: Annotated[
        str | None,
        typer.Option(
            help="unix:PATH or HOST:PORT. Port 0 takes any that is free.",
            show_default=f"{DEFAULT_ADDRESS}, or with --service-name a socket of its own",
        ),
    ] = None,
    compute: common.Compute = None,
    allow_insecure: Annotated[
        bool,
        typer.Option(
            "--allow-insecure",
            help="Listen beyond loopback, with no encryption and no check of who calls.",
        ),
    ] = False,
    models: Models = None,
    model_folder: ModelFolder = None,
    limit: Limit = None,
    name: arm.ServiceName = None,
    fp16_enabled: arm.Fp16Enabled = False,
    unsupported: arm.UnsupportedOperations = None,
    dump_folder: arm.DumpFolder = None,
    profile: arm.Profiling = False,
    tuning_file: arm.TuningFile = None,
    tuning_mode: arm.TuningMode = None,
    tuning_level: arm.Level = None,
    cached_networks: arm.CachedNetworks = None,
    save_networks: arm.SaveNetworks = False,
    threads: arm.Threads = None,
    verbose: arm.Verbose = False,
    fast_math: arm.FastMath = False,
    mlgo_file: arm.MlgoFile = None,
    cpu_threads: arm.CpuThreads = 0,
    async_execution: arm.AsyncExecution = False,
    enable_import: arm.Import = False,
    enable_export: arm.Export = False,
    show_help: arm.Help = False,
    show_version: arm.Version = False,
) -> None:
    """Run the gRPC service until SIGTERM or Ctrl-C."""
    if listen is None:
        listen = DEFAULT_ADDRESS if name is None else own_socket(name)
    address = Address.parse(listen)
    require(
        address.is_local or allow_insecure,
        f"anyone who can reach {address} could use this service; pass --allow-insecure to allow it",
    )
    notes: list[str] = []  # They wait, because scripts read the address from the first line.
    arm.note_idle_options(context, notes)
    arm.set_tuning(tuning_file, tuning_mode, tuning_level, notes)
    arm.set_cpu_threads(cpu_threads)
    if profile and dump_folder is None:
        notes.append("--gpu-profiling has no effect without a folder from -d")
    settings = Settings(
        unsupported_operations=arm.positions(unsupported or (), notes),
        dump_folder=dump_folder,
        profile=profile and dump_folder is not None,
        model_files=model_files(models),
        model_folder=model_folder,
        limits=parse_limits(limit),
    )
    with ExitStack() as held:
        held.enter_context(limits.applied(settings.limits))
        registration = None
        with _excusing_the_default(name, notes):
            registration = held.enter_context(
                Registration(arm.DEFAULT_NAME if name is None else name)
            )
        held.enter_context(arm.cached_networks(cached_networks, save_networks, notes))
        backends = start_backends(compute)
        # After the backends have started, because an OpenCL compiler installs handlers of its own.
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        device = LocalDevice(
            backends, fp16_enabled=fp16_enabled, by_cost=compute is None, concurrent_runs=threads
        )
        server = held.enter_context(Server(held.enter_context(device), address, settings))
        server.load_models(strict=True)
        if registration:
            held.callback(registration.withdraw)
            with _excusing_the_default(name, notes):
                registration.publish(server.address)
        listed = ", ".join(f"{each} ({backend.device})" for each, backend in backends.items())
        common.note(f"nndriver listens on {server.address} with {listed}")
        if verbose:
            _log_in_detail()
        for note in notes:
            common.note(f"warning: {note}")
        # A signal that lands on another thread does not interrupt an endless wait.
        while not stop.wait(_SIGNAL_CHECK_SECONDS):
            pass


@contextmanager
def _excusing_the_default(name: str | None, notes: list[str]) -> Iterator[None]:
    """A service that asked for no name can do without the default one."""
    try:
        yield
    except DriverError as error:
        if name is not None:
            raise
        notes.append(f"{error}; nndriver.hal finds this one only with --service-name")


def _log_in_detail() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for package in ("nndriver", "nndriver_opencl"):
        logging.getLogger(package).setLevel(logging.DEBUG)
