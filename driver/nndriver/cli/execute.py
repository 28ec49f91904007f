"""`nndriver exec`: runs a script that was written for LiteRT."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common
from nndriver.errors import require

_STARTUP = Path(__file__).absolute().parents[1] / "interpreter" / "startup"


def execute(
    context: typer.Context,
    script: Annotated[
        str, typer.Argument(help="A Python file. All that follows it goes to the script.")
    ],
    module: Annotated[
        bool, typer.Option("--module", "-m", help="The script is a module, as in python -m.")
    ] = False,
    compute: common.Compute = None,
    server: Annotated[
        str | None, typer.Option(help="Run the models on the service at unix:PATH or HOST:PORT.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say where each model's operations run.")
    ] = False,
) -> None:
    """Runs a Python script as python would, with nndriver in place of LiteRT.

    The script may use tflite_runtime, ai_edge_litert or tf.lite, and so may its child processes.
    """
    require(not (compute and server), "--compute cannot go with --server: the service chooses")
    # Python's options -E, -I and -S would leave the script on LiteRT, without a word.
    require(script == "-" or not script.startswith("-"), f"{script} is not a script")
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths)}
    if compute or server:
        variables |= {"NNDRIVER_COMPUTE": compute or "", "NNDRIVER_SERVER": server or ""}
    if verbose:
        variables["NNDRIVER_VERBOSE"] = "1"
    # A fresh interpreter has the script's own argv, path, tracebacks, signals and exit code.
    command = [sys.executable, *["-m"] * module, script, *context.args]
    os.execve(sys.executable, command, os.environ | variables)
