"""The `nndriver` command."""

import io
import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from nndriver.cli.bench import bench
from nndriver.cli.common import note, printable
from nndriver.cli.conformance import conformance
from nndriver.cli.demo import demo
from nndriver.cli.devices import devices
from nndriver.cli.inspect import inspect
from nndriver.cli.run import run
from nndriver.cli.serve.command import serve
from nndriver.cli.tune import tune
from nndriver.cli.verify import verify
from nndriver.errors import DriverError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo, serve, run, devices, inspect, verify, bench, tune, conformance):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nndriver {version('nndriver')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", "-V", callback=_print_version, help="Print the version."),
    ] = False,
) -> None:
    """Runs TFLite and NNAPI models on OpenCL, in process or as a gRPC service."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Labels may not fit the locale.
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    try:
        app(prog_name="nndriver")
    except DriverError as error:
        sys.exit(f"nndriver: {error.status.name}: {printable(error.message)}")
