"""The templates of OpenCL C."""

from pathlib import Path

import jinja2

from nndriver_opencl.kernels import syntax

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(sorted((Path(__file__).parent / "templates").iterdir())),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(ceil_div=syntax.ceil_div, vector_of=syntax.vector_of)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.cl").render(values)
