"""The templates of OpenCL C."""

import jinja2

from nndriver_opencl.codegen import syntax

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nndriver_opencl.codegen"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(ceil_div=syntax.ceil_div, vector_of=syntax.vector_of)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.cl").render(values)
