"""`--limit NAME=VALUE`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import humanfriendly
import typer

from nndriver.errors import invalid, located, require
from nndriver.limits import Limits

_DEFAULTS = asdict(Limits())
_MOST = 2**62


def _shown(name: str, value: int) -> str:
    size = humanfriendly.format_size(value, binary=True).replace(" ", "")
    return f"{name}={size if name.endswith('_bytes') else value}"


Limit = Annotated[
    list[str] | None,
    typer.Option(
        "--limit",
        metavar="NAME=VALUE",
        help="Changes a limit, and may be repeated. The defaults are "
        f"{', '.join(map(_shown, _DEFAULTS, _DEFAULTS.values()))}.",
        show_default=False,
    ),
]


def parse_limits(assignments: Sequence[str] | None) -> Limits:
    values: dict[str, Any] = {}
    for assignment in assignments or ():
        with located(f"--limit {assignment!r}"):
            name, has_value, text = assignment.partition("=")
            require(has_value, "it must be NAME=VALUE")
            require(name in _DEFAULTS, f"there is no such limit; there are {', '.join(_DEFAULTS)}")
            values[name] = _value(name, text)
            require(values[name] <= _MOST, "it is too large")
    return Limits(**values)


def _value(name: str, text: str) -> float:
    if name.endswith("_bytes"):
        try:
            return humanfriendly.parse_size(text)
        except (humanfriendly.InvalidSize, OverflowError):
            raise invalid("it must be a size, such as 1000000, 1MB or 512MiB") from None
    if name.endswith("_seconds"):
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
        require(seconds > 0, "it must be a number of seconds above 0")
        return seconds
    require(text.isdecimal(), "it must be a whole number")
    return int(text)
