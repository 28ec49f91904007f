"""The options of `nndriver serve` that add protocols beside gRPC."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from nndriver.errors import require
from nndriver.transport.address import Address

if TYPE_CHECKING:
    from nndriver.server.access.tokens import Access

_PANEL = "Other protocols"

Http = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Also serve the named models over HTTP. Port 0 takes any that is free.",
        rich_help_panel=_PANEL,
    ),
]
Frigate = Annotated[
    str | None,
    typer.Option(
        metavar="ENDPOINT",
        help="Also be a detector for Frigate's zmq plug-in, at ipc://PATH or tcp://HOST:PORT.",
        rich_help_panel=_PANEL,
    ),
]
FrigateModel = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The named model that all of Frigate's detectors get.",
        show_default="the one that each announces",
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


def frigate_address(
    option: str | None, model: str | None, access: "Access", allow_insecure: bool, notes: list[str]
) -> Address | None:
    if option is None:
        require(model is None, "--frigate-model needs --frigate ENDPOINT")
        return None
    scheme, _, place = option.partition("://")
    is_file = scheme == "ipc" and place and not place.startswith("@")
    require(
        is_file or (scheme == "tcp" and re.fullmatch(r"(?!unix:)[^/]+:\d+", place)),
        f"--frigate takes ipc://PATH or tcp://HOST:PORT, not {option!r}",
    )
    address = Address.parse(f"unix://{place}" if is_file else re.sub(r"^\*:", "0.0.0.0:", place))
    require(
        address.is_local or allow_insecure,
        f"anyone who can reach {option} could use this service, since Frigate's protocol has "
        "neither TLS nor a token; use ipc://PATH, or pass --allow-insecure to allow it",
    )
    if not is_file and (access.has_token or access.tls_client_ca):
        notes.append(f"{option} needs no token or certificate, since Frigate cannot send one")
    return address


def frigate_endpoint(address: Address) -> str:
    """As Frigate's config writes it."""
    return f"ipc://{address.socket_path}" if address.socket_path else f"tcp://{address}"
