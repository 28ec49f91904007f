"""Help that says in a word what an option takes, where Typer would show a Python type."""

from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from typer.core import TyperCommand, TyperGroup, TyperOption

from nndriver.garbage import rare_collections

_PLACEHOLDERS = {int: "N", float: "NUMBER", Path: "PATH", str: "TEXT"}


def _placeholder(annotation: Any) -> str:
    """Empty for choices, which Typer lists well."""
    if annotation in _PLACEHOLDERS:
        return _PLACEHOLDERS[annotation]
    parts = [_placeholder(each) for each in get_args(annotation)]
    return " ".join(parts) if get_origin(annotation) is tuple else next(filter(None, parts), "")


def _with_placeholders(parameters: list[Any], callback: Any) -> list[Any]:
    annotations = get_type_hints(callback)
    for each in parameters:
        placeholder = _placeholder(annotations.get(each.name)) or None
        if not isinstance(each, TyperOption):  # An argument's metavar is its name, not its type.
            each.display_type_rich = lambda ctx, shown=placeholder: shown
        elif each.metavar is None:
            each.metavar = "" if each.is_flag else placeholder
    return parameters


class Command(TyperCommand):
    @rare_collections()  # Typer imports pydantic here.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args)

    def get_params(self, ctx: Any) -> list[Any]:
        return _with_placeholders(super().get_params(ctx), self.callback)


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_placeholders(super().get_params(ctx), self.callback)
