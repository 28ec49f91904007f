"""The templates of OpenCL C."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from nndriver_opencl.kernels import syntax

if TYPE_CHECKING:
    import jinja2


@cache
def _templates() -> "jinja2.Environment":
    import jinja2  # Slow to import, and a start with warm caches renders nothing.

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(sorted((Path(__file__).parent / "templates").iterdir())),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    templates.globals.update(ceil_div=syntax.ceil_div, vector_of=syntax.vector_of)
    return templates


def render(template: str, **values: object) -> str:
    return _templates().get_template(f"{template}.cl").render(values)
