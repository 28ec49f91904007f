"""The options of `nndriver serve` for those who operate it."""

import os
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

from nndriver.server.monitoring.logs import LogFormat


def _option(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Operation", **settings)


Workers = Annotated[
    int | None, _option("How many worker processes.", min=1, show_default="one for each GPU")
]
Fronts = Annotated[
    int | None,
    _option(
        "How many processes take the network's connections. With 0 the workers do.",
        min=0,
        max=64,
        show_default="with a GPU and over 4 cores, half the cores and at most 8; or else 0",
    ),
]
MaxBatch = Annotated[
    int | None,
    _option(
        "The most waiting requests that run as one. 1 turns batching off.",
        min=1,
        max=1024,
        show_default="32 for models on a GPU, or else 1",
    ),
]
StoreFolder = Annotated[
    str | None,
    _option(
        "Where uploaded models are kept. '' keeps none.",
        metavar="FOLDER",
        show_default="$NNDRIVER_STORE, or ~/.cache/nndriver/models",
    ),
]
MetricsAddress = Annotated[
    str | None, _option("Answer /metrics, /livez and /readyz there.", metavar="HOST:PORT")
]
Format = Annotated[LogFormat, _option("Of the log on standard error.")]


def store_folder(given: str | None) -> Path | None:
    if given is None:
        default = platformdirs.user_cache_path("nndriver") / "models"
        given = os.environ.get("NNDRIVER_STORE", str(default))
    return Path(given) if given else None
