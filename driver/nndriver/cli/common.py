"""Options, output and progress that the commands share. Help imports it, so it loads no engine."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, track
from rich.table import Table

import nndriver
from nndriver.errors import located, require
from nndriver.errors import printable as printable

if TYPE_CHECKING:
    from nndriver import Device, Model, PreparedModel

ModelPath = Annotated[Path, typer.Argument(help="A .tflite file or a JSON operation list.")]
ModelPathOrName = Annotated[
    Path,
    typer.Argument(
        help="A .tflite file or a JSON operation list. With --server, also a model's name there."
    ),
]
Compute = Annotated[
    str | None,
    typer.Option(
        "--compute",
        "-c",
        help="The only backends to use, best first, such as opencl,reference.",
        show_default="all that suit this machine",
    ),
]
ServerAddress = Annotated[
    str | None,
    typer.Option(
        "--server",
        help="Use the service at unix:PATH or HOST:PORT, not this process. Credentials come from "
        "NNDRIVER_TOKEN, NNDRIVER_TLS_CA, NNDRIVER_TLS_CERT and NNDRIVER_TLS_KEY.",
    ),
]
Signature = Annotated[
    str | None, typer.Option(help="The signature of a .tflite.", show_default="its first subgraph")
]
Half = Annotated[
    bool,
    typer.Option("--half", help="Let the GPU keep float32 values inside the model as float16."),
]
Batch = Annotated[
    int | None, typer.Option(min=1, help="Run a model whose batch is 1 on this many rows at once.")
]
InputPaths = Annotated[
    list[Path] | None,
    typer.Option("--input", "-i", help="A .npy file or an image. Give one for each input."),
]
PixelRange = Annotated[
    tuple[float, float],
    typer.Option(metavar="BLACK WHITE", help="What pixels become in a float input."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]

# Names from a model are text, never markup.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONNECT_SECONDS = 3
_Step = TypeVar("_Step")


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    out.print(table)


@contextmanager
def working(description: str) -> Iterator[None]:
    """A spinner and a clock, on a terminal."""
    columns = (SpinnerColumn(), "{task.description}", TimeElapsedColumn())
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as progress:
        progress.add_task(description, total=None)
        yield


def tracked(steps: Sequence[_Step], description: str) -> Iterable[_Step]:
    """A progress bar, on a terminal."""
    return track(steps, description, console=err, transient=True, disable=not err.is_terminal)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float, int], None]]:
    """Like `tracked`, for work that itself says how many steps are done, and how many there are."""
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    with Progress(
        *columns,
        console=err,
        transient=True,
        disable=not err.is_terminal,
        redirect_stdout=sys.stdout.isatty(),  # Otherwise results would miss their file or pipe.
    ) as progress:
        task = progress.add_task(printable(description), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def load(path: Path, signature: str | None, batch: int | None) -> Model:
    model = nndriver.Model.load(path, signature=signature)
    with located(str(path)):
        return model if batch is None else nndriver.with_batch(model, batch)


def load_unless_named(
    path: Path, server: str | None, signature: str | None, batch: int | None
) -> Model | str:
    """With a service, a word that is no file and does not look like one is a model's name."""
    looks_like_file = len(path.parts) != 1 or path.suffix.lower() in (".tflite", ".json")
    if server is None or looks_like_file or os.path.isfile(path):  # noqa: PTH113 (never raises)
        return load(path, signature, batch)
    require(signature is None and batch is None, "--signature and --batch need the model's file")
    return str(path)


def open_or_connect(compute: str | None, server: str | None) -> Device:
    if server is None:
        return nndriver.open(compute)
    require(compute is None, "--compute cannot go with --server: the service chooses its backends")
    return nndriver.connect(server, _CONNECT_SECONDS)


@contextmanager
def device_on_demand(compute: str | None, server: str | None) -> Iterator[Callable[[], Device]]:
    """Opens it at the first call, so that other work can begin before it."""
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(open_or_connect(compute, server)))


def prepare(device: Device, model: Model | str, half: bool = False) -> PreparedModel:
    if isinstance(model, str):
        require(not half, "--half needs the model's file")
        return device.open_model(model)
    with working(f"Compiling {len(model.main.operations)} operations"):
        return device.prepare(model, half=half)


def placement_summary(placement: list[str]) -> str:
    return ", ".join(f"{count} on {name}" for name, count in Counter(placement).items())
