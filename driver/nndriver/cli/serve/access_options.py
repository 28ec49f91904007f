"""The options of `nndriver serve` that say who may call it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nndriver.errors import require
from nndriver.transport.address import Address
from nndriver.transport.secrets import TOKEN_VARIABLE

if TYPE_CHECKING:
    from nndriver.server.access.tokens import Access


def _file(help: str, **settings: Any) -> Any:
    return typer.Option(metavar="FILE", help=help, rich_help_panel="Access", **settings)


TlsCert = Annotated[Path | None, _file("The service's certificate and then its chain, as PEM.")]
TlsKey = Annotated[Path | None, _file("Its private key, as PEM and not encrypted.")]
TlsClientCa = Annotated[
    Path | None, _file("Take only clients with a certificate from one of these authorities.")
]
TokenFile = Annotated[
    Path | None,
    _file("Take only calls with the bearer token in it.", show_default=f"${TOKEN_VARIABLE}"),
]
AllowInsecure = Annotated[
    bool,
    typer.Option(
        "--allow-insecure",
        help="Listen beyond loopback without both TLS and a check of who calls.",
        rich_help_panel="Access",
    ),
]


def checked_access(
    address: Address,
    cert: Path | None,
    key: Path | None,
    client_ca: Path | None,
    token_file: Path | None,
    allow_insecure: bool,
) -> "Access":
    """Refuses an unprotected address, and a bad TLS or token file, before any backend starts."""
    from nndriver.server.access import tls
    from nndriver.server.access.tokens import Access, TokenCheck

    access = Access(cert, key, client_ca, token_file, TOKEN_VARIABLE in os.environ)
    if access.has_token:
        TokenCheck(access)
    has_tls = tls.credentials(access) is not None
    if address.is_local or allow_insecure:
        return access
    otherwise = "or pass --allow-insecure to allow it"
    require(
        access.has_token or client_ca,
        f"anyone who can reach {address} could use this service; "
        f"give it {'' if has_tls else '--tls-cert and --tls-key with '}"
        f"--token-file or --tls-client-ca, {otherwise}",
    )
    require(
        has_tls,
        f"the token would travel to {address} in clear text; "
        f"give --tls-cert and --tls-key, {otherwise}",
    )
    return access
