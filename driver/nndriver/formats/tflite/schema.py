"""LiteRT's generated flatbuffer schema, read from its package when a name is first used.

Importing `ai_edge_litert` loads LiteRT's native library, which a client has no use for. The schema
is one file that needs only `flatbuffers`, so it is run here without the package around it.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_PACKAGE = "ai_edge_litert"
_GENERATED = f"{__name__}.schema_py_generated"


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # Tools that inspect modules ask for such names.
        raise AttributeError(name)
    value = globals()[name] = getattr(sys.modules.get(_GENERATED) or _load(), name)
    return value


def _load() -> ModuleType:
    package = find_spec(_PACKAGE)
    spec = package and PathFinder.find_spec(_GENERATED, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("reading a .tflite file needs ai-edge-litert", name=_PACKAGE)
    spec.loader.exec_module(module := module_from_spec(spec))
    return sys.modules.setdefault(_GENERATED, module)  # Threads that race must share its classes.
