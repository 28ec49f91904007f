"""The options of `nndriver serve` that name its own models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nndriver.errors import require

_PANEL = "Named models"

Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="NAME=FILE",
        help="Serve a .tflite file or an operation list by name. Repeat it for more.",
        rich_help_panel=_PANEL,
    ),
]
ModelFolder = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER",
        help="Serve each NAME.tflite, NAME.json and NAME/VERSION/model.tflite in it.",
        rich_help_panel=_PANEL,
    ),
]
AllowSharedMemory = Annotated[
    bool,
    typer.Option(
        "--allow-shared-memory",
        help="Let Triton's clients on this host have the service read and write files of /dev/shm.",
        rich_help_panel=_PANEL,
    ),
]


def model_files(options: Sequence[str] | None) -> dict[str, Path]:
    """Files by model name. Symbolic links are not resolved, since they may be repointed later."""
    files: dict[str, Path] = {}
    for option in options or ():
        name, _, file = option.partition("=")
        require(name and file and name.isprintable(), f"--model takes NAME=FILE, not {option!r}")
        require(name not in files, f"--model gives the name {name!r} to two files")
        files[name] = Path(file).expanduser().absolute()
    return files
