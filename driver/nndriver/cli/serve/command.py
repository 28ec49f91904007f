"""`nndriver serve`."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from nndriver.cli import common
from nndriver.cli.serve import access_options, protocol_options, socket_options
from nndriver.cli.serve import arm_options as arm
from nndriver.cli.serve import service_options as operation
from nndriver.cli.serve.limit_option import Limit, parse_limits
from nndriver.cli.serve.model_options import AllowSharedMemory, ModelFolder, Models, model_files
from nndriver.errors import DriverError, require
from nndriver.server.monitoring import logs
from nndriver.transport.address import DEFAULT_ADDRESS, Address

if TYPE_CHECKING:
    from nndriver.server.supervision.supervisor import Supervisor

_TUNING_LIMITS = ["prepare_seconds=86400"]

_log = logging.getLogger(__name__)


def serve(
    context: typer.Context,
    listen: Annotated[
        str | None,
        typer.Option(
            help="unix:PATH or HOST:PORT. Port 0 takes any that is free.",
            show_default=f"{DEFAULT_ADDRESS}, or with --service-name a socket of its own",
        ),
    ] = None,
    http: protocol_options.Http = None,
    frigate: protocol_options.Frigate = None,
    frigate_model: protocol_options.FrigateModel = None,
    compute: common.Compute = None,
    tls_cert: access_options.TlsCert = None,
    tls_key: access_options.TlsKey = None,
    tls_client_ca: access_options.TlsClientCa = None,
    token_file: access_options.TokenFile = None,
    allow_insecure: access_options.AllowInsecure = False,
    socket_mode: socket_options.SocketMode = None,
    socket_group: socket_options.SocketGroup = None,
    models: Models = None,
    model_folder: ModelFolder = None,
    allow_shared_memory: AllowSharedMemory = False,
    workers: operation.Workers = None,
    fronts: operation.Fronts = None,
    max_batch: operation.MaxBatch = None,
    store: operation.StoreFolder = None,
    metrics: operation.MetricsAddress = None,
    log_format: operation.Format = logs.LogFormat.TEXT,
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
    from nndriver.hal.registry import Registration, own_socket
    from nndriver.server.settings import Settings
    from nndriver.server.supervision.child import SIGNAL_CHECK_SECONDS
    from nndriver.server.supervision.messages import WorkerConfig
    from nndriver.server.supervision.status import serving_status
    from nndriver.server.supervision.supervisor import Supervisor

    if listen is None:
        listen = DEFAULT_ADDRESS if name is None else own_socket(name)
    address = Address.parse(listen)
    http_address = protocol_options.http_address(http)
    for each in filter(None, (address, http_address)):
        access = access_options.checked_access(
            each, tls_cert, tls_key, tls_client_ca, token_file, allow_insecure
        )
    # Warnings are printed later, because scripts read the address from the first line.
    notes: list[str] = []
    frigate_address = protocol_options.frigate_address(
        frigate, frigate_model, access, allow_insecure, notes
    )
    on_file = frigate_address if frigate_address and frigate_address.socket_path else address
    permissions = socket_options.socket_permissions(on_file, socket_mode, socket_group)
    arm.note_options_without_effect(context, notes)
    arm.set_tuning(tuning_file, tuning_mode, tuning_level, notes)
    arm.set_cpu_threads(cpu_threads)
    if profile and dump_folder is None:
        notes.append("--gpu-profiling has no effect without a folder from -d")
    is_tuning = bool(os.environ.get("NNDRIVER_TUNE"))
    settings = Settings(
        unsupported_operations=arm.positions(unsupported or (), notes),
        dump_folder=dump_folder,
        profile=profile and dump_folder is not None,
        model_files=model_files(models),
        model_folder=model_folder,
        allow_shared_memory=allow_shared_memory,
        store_folder=operation.store_folder(store),
        max_batch=max_batch,
        frigate=frigate_address,
        frigate_model=frigate_model,
        access=replace(access, socket=permissions),
        limits=parse_limits([*_TUNING_LIMITS * is_tuning, *(limit or ())]),
    )
    require(
        frigate_model is None or frigate_model in settings.model_files or model_folder,
        f"--frigate-model {frigate_model} needs --model {frigate_model}=FILE, or --model-folder",
    )
    config = WorkerConfig(
        settings,
        compute,
        by_cost=compute is None,
        fp16_enabled=fp16_enabled,
        concurrent_runs=threads,
        log_format=log_format,
        verbose=verbose,
        is_metered=metrics is not None,
    )
    with ExitStack() as cleanup:
        cleanup.callback(os.umask, os.umask(0o077))  # For the files of libraries and drivers too.
        registration = None
        with _optional_unless_named(name, notes):
            registration = cleanup.enter_context(
                Registration(arm.DEFAULT_NAME if name is None else name)
            )
        cleanup.enter_context(arm.cached_networks(cached_networks, save_networks, notes))
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        log = logs.configure(log_format, verbose, hold=True)
        cleanup.callback(log.release_records)
        supervisor = Supervisor(config, address, workers, http_address, fronts)
        if metrics is not None:  # Entered first, so that probes are answered during the drain.
            port = cleanup.enter_context(
                serving_status(Address.parse(metrics), supervisor.workers, supervisor.fronts)
            )
            _log.info("metrics and probes are on", extra={"port": port})
        if not cleanup.enter_context(supervisor).start(stop):
            return
        if supervisor.http_address:
            _log.info("HTTP is on", extra={"address": str(supervisor.http_address)})
        if supervisor.frigate_address:
            endpoint = protocol_options.frigate_endpoint(supervisor.frigate_address)
            _log.info("Frigate's detector is on", extra={"endpoint": endpoint})
        if registration:
            cleanup.callback(registration.withdraw)
            with _optional_unless_named(name, notes):
                registration.publish(supervisor.address)
        _announce(supervisor, notes, log_format)
        log.release_records()
        supervisor.may_log.set()
        # A signal that lands on another thread does not interrupt an endless wait.
        while not stop.wait(SIGNAL_CHECK_SECONDS):
            pass


def _announce(supervisor: "Supervisor", notes: list[str], form: logs.LogFormat) -> None:
    listed = ", ".join(f"{name} ({device})" for name, device in supervisor.devices.items())
    if len(supervisor.workers) > 1:
        listed += f", in {len(supervisor.workers)} workers"
    if supervisor.fronts:
        listed += f", behind {len(supervisor.fronts)} front{'s' * (len(supervisor.fronts) > 1)}"
    line = f"nndriver listens on {supervisor.address} with {listed}"
    if form is logs.LogFormat.TEXT:
        for each in (line, *(f"warning: {note}" for note in notes)):
            common.note(each)
        return
    logs.write_now(_log, line, address=str(supervisor.address))
    for note in notes:
        _log.warning("%s", note)


@contextmanager
def _optional_unless_named(name: str | None, notes: list[str]) -> Iterator[None]:
    """Turns a failure to register into a warning, unless the user asked for a service name."""
    try:
        yield
    except DriverError as error:
        if name is not None:
            raise
        notes.append(f"{error}; nndriver.hal finds this one only with --service-name")
