"""The options of `nndriver serve` that say who may open its Unix socket."""

import grp
import re
from typing import Annotated

import typer

from nndriver.errors import invalid, require
from nndriver.server.access.socket_files import OWNER_ONLY, PRIVATE, SocketPermissions
from nndriver.transport.address import Address

_OWNER_AND_GROUP = 0o660
_NO_GROUP = 2**32 - 1  # To chown, it means "leave the group as it is".

SocketMode = Annotated[
    str | None,
    typer.Option(
        metavar="OCTAL",
        help="The mode of a Unix socket.",
        show_default="600, or 660 with --socket-group",
        rich_help_panel="Access",
    ),
]
SocketGroup = Annotated[
    str | None,
    typer.Option(
        metavar="GROUP",
        help="The group of a Unix socket, by name or number.",
        rich_help_panel="Access",
    ),
]


def socket_permissions(address: Address, mode: str | None, group: str | None) -> SocketPermissions:
    if mode is None and group is None:
        return PRIVATE
    require(address.socket_path, "--socket-mode and --socket-group need --listen unix:PATH")
    return SocketPermissions(
        _OWNER_AND_GROUP if mode is None else _parse_mode(mode),
        None if group is None else _parse_group(group),
    )


def _parse_mode(text: str) -> int:
    require(re.fullmatch("0?[0-7]{3}", text), f"--socket-mode {text}: expected octal, such as 660")
    mode = int(text, 8)
    require(
        mode & OWNER_ONLY == OWNER_ONLY, f"--socket-mode {text}: its owner must read and write it"
    )
    return mode


def _parse_group(text: str) -> int:
    """A number needs no entry in /etc/group, which a container often lacks."""
    if re.fullmatch("[0-9]{1,10}", text) and int(text) < _NO_GROUP:
        return int(text)
    try:
        return grp.getgrnam(text).gr_gid
    except KeyError:
        raise invalid(f"--socket-group {text}: there is no such group") from None
