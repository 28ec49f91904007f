"""Makes LiteRT's and TensorFlow's modules hand a script nndriver's classes.

Python imports this before the script, and again in each Python process that the script starts. It
imports neither nndriver nor NumPy, since a script may set their variables first.
"""

from __future__ import annotations  # A child may be an older Python.

import os
import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import FrameType, ModuleType

_OURS = "nndriver.interpreter"
_INTERPRETER = (
    *("Interpreter", "InterpreterWithCustomOps", "SignatureRunner"),
    *("Delegate", "load_delegate", "OpResolverType"),
)
_REPLACED = (*_INTERPRETER, "CompiledModel", "TensorBuffer")
_WRAPPED = re.compile(
    r"ai_edge_litert\.(interpreter|compiled_model|tensor_buffer)"
    r"|tensorflow(\.[\w.]+)?\.lite(\.experimental|\.python\.(interpreter|lite))?"
)
"""The installed modules in which those names are replaced."""
_STAND_INS = {
    "tflite_runtime": ("interpreter",),
    "tflite_runtime.interpreter": _INTERPRETER,
    "tensorflow": ("lite",),
    "tensorflow.lite": ("Interpreter", "experimental", "python"),
    "tensorflow.lite.experimental": ("load_delegate", "OpResolverType"),
    "tensorflow.lite.python": ("interpreter",),
    "tensorflow.lite.python.interpreter": _INTERPRETER,
}
"""The modules that need not be installed, and what each one has."""
_STAND_IN_VERSION = "2.14.0+nndriver"  # The last release of tflite_runtime.


def _package_of(frame: FrameType) -> str:
    names = frame.f_globals
    return str(names.get("__package__") or names.get("__name__")).partition(".")[0]


@lru_cache(None)
def _backend_packages() -> set[str]:
    from importlib.metadata import entry_points  # Slow to import.

    return {each.module.partition(".")[0] for each in entry_points(group="nndriver.backends")}


def _wrapper(real: ModuleType) -> ModuleType:
    """Gives the real names to their own package, whose converter needs them, and to backends."""

    def attribute(name: str) -> object:
        if name == "__all__" and not hasattr(real, name):
            return [each for each in vars(real) if not each.startswith("_")]
        value = getattr(real, name)
        if name in _REPLACED:
            asker = _package_of(sys._getframe(1))
            if asker != real.__name__.partition(".")[0] and asker not in _backend_packages():
                return getattr(import_module(_OURS), name)
        return value

    module = ModuleType(real.__name__, real.__doc__)
    own = {name: getattr(real, name, None) for name in ("__spec__", "__loader__", "__package__")}
    vars(module).update(own, __getattr__=attribute, __dir__=lambda: dir(real))
    return module


class _WrappingLoader:
    """Loads an installed module as usual, and then puts its wrapper in its place."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        sys.modules[self._spec.name] = _wrapper(sys.modules[self._spec.name])


class _StandInLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, names = module.__name__, _STAND_INS[module.__name__]

        def attribute(name: str) -> object:
            if name not in names:
                raise AttributeError(
                    f"{path}.{name} is not available: under nndriver exec, {path} is a stand-in "
                    f"that has only {', '.join(names)}"
                    + ". Install TensorFlow for the rest"
                    * path.startswith("tensorflow")
                )
            if name in _REPLACED:
                return getattr(import_module(_OURS), name)
            return import_module(f"{path}.{name}")

        vars(module).update(__getattr__=attribute, __all__=names, __version__=_STAND_IN_VERSION)


def _is_asked_by_a_library() -> bool:
    """Libraries try to import TensorFlow to learn whether they can use all of it."""
    frame: FrameType | None = sys._getframe(2)
    while frame and _package_of(frame) == "importlib":
        frame = frame.f_back
    return bool(frame and re.search(r"/(site|dist)-packages/", frame.f_code.co_filename))


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _STAND_INS and not _WRAPPED.fullmatch(name):
            return None
        if find_spec("nndriver") is None:  # The script has started another Python.
            return None
        # An installed tflite_runtime is passed over: it does not work with NumPy 2.
        if not name.startswith("tflite_runtime"):
            others = (each for each in sys.meta_path if each is not self)
            spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
            if spec and spec.loader and _WRAPPED.fullmatch(name):
                spec.loader = _WrappingLoader(spec)  # type: ignore[assignment]
            if spec or name not in _STAND_INS:
                return spec
            if name == "tensorflow" and _is_asked_by_a_library():
                return None
        return ModuleSpec(name, _StandInLoader(), is_package=True)  # type: ignore[arg-type]


def _run_hidden_sitecustomize() -> None:
    """The script gets its usual path, and the `sitecustomize` that this one came before."""
    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)
    sys.path[:] = [each for each in sys.path if each != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
