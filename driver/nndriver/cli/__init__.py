"""The `nndriver` command. Only the chosen subcommand is imported, so that it starts quickly.

A command's module declares its options. It imports the engine only when it runs, not for help.
"""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Container
from pkgutil import resolve_name
from typing import Annotated

import typer

from nndriver.cli.help import Command, Group
from nndriver.errors import DriverError, printable
from nndriver.garbage import rare_collections

_COMMANDS = {
    "demo": ("demo:demo", "See it work, on two small models."),
    "run": ("run:run", "Run a model on your files, and show or save the results."),
    "eval": ("evaluate:evaluate", "Measure a classifier's accuracy on a folder."),
    "compare": ("compare:compare", "Compare two models, such as a quantized one and its original."),
    "exec": ("execute:execute", "Run a script that was written for LiteRT, unchanged."),
    "serve": ("serve.command:serve", "Share this machine's accelerator as a service."),
    "devices": ("devices:devices", "List the backends that work here."),
    "inspect": ("inspect:inspect", "Show a model's tensors, and where each operation runs."),
    "verify": ("verify:verify", "Check that a backend computes a model correctly."),
    "bench": ("bench:bench", "Time a model and its kernels."),
    "tune": ("tune:tune", "Find the fastest way to run a model here, and keep it."),
    "conformance": ("conformance:conformance", "Run Android's NNAPI test cases."),
}
_PASSES_ON_OPTIONS = {"allow_extra_args": True, "allow_interspersed_args": False}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"nndriver {version('nndriver')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool,
        typer.Option("--version", "-V", callback=_print_version, help="Print the version."),
    ] = False,
) -> None:
    """Runs TFLite and NNAPI models on OpenCL, in process or as a gRPC service."""


def _only_listed() -> None:
    raise AssertionError("a command that was not chosen cannot run")


@rare_collections()
def _app_with(imported: Container[str]) -> typer.Typer:
    app = typer.Typer(
        cls=Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    app.callback()(_options)
    for name, (source, summary) in _COMMANDS.items():
        settings = _PASSES_ON_OPTIONS if name == "exec" else None
        function = resolve_name(f"{__name__}.{source}") if name in imported else _only_listed
        app.command(name, cls=Command, short_help=summary, context_settings=settings)(function)
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command."""
    if name == "app":
        return _app_with(_COMMANDS)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Labels may not fit the locale.
    warnings.showwarning = lambda message, *_, **__: print(
        printable(f"warning: {message}"), file=sys.stderr, flush=True
    )
    atexit.register(gc.freeze)  # Or Python would walk all that was imported, twice, as it ends.
    words = [each for each in sys.argv[1:] if not each.startswith("-")]
    try:
        _app_with(words[:1])(prog_name="nndriver")
    except DriverError as error:
        sys.exit(f"nndriver: {error.status.name}: {printable(error.message)}")
