"""The options of `nndriver serve` that add protocols beside gRPC."""

from typing import Annotated

import typer

from nndriver.errors import require
from nndriver.transport.address import Address

_PANEL = "Other protocols"

Http = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Also serve the named models over HTTP. Port 0 takes any that is free.",
        rich_help_panel=_PANEL,
    ),
]


def http_address(option: str | None) -> Address | None:
    if option is None:
        return None
    require(
        ":" in option and "/" not in option and not option.startswith("unix:"),
        f"--http takes HOST:PORT, such as 127.0.0.1:8000, not {option!r}",
    )
    return Address.parse(option)
