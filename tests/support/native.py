"""Builds the C libraries, and C programs that test them.

Under `make test-sanitized` they have AddressSanitizer and UBSan, whose runtime is preloaded.
"""

import os
from pathlib import Path

import pytest

from native import build

IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
SANITIZER_ENVIRONMENT = {}
"""For a Python process that loads a library. Services and compilers run without it."""
if IS_SANITIZED:
    SANITIZER_ENVIRONMENT = {x: os.environ.pop(x) for x in ("LD_PRELOAD", "ASAN_OPTIONS")}

_FLAGS = build.STRICT + build.SANITIZED * IS_SANITIZED
_FOLDER = Path(__file__).parents[2] / "build" / ("sanitized" if IS_SANITIZED else "native")

needs_compiler = pytest.mark.skipif(not build.compiler(), reason="there is no C compiler")


def library(name):
    """The path of "delegate" or "nnapi", up to date."""
    return build.build_library(name, _FOLDER if IS_SANITIZED else build.PACKAGE_FOLDER, _FLAGS)


def program(source, *flags):
    """The path of a program made of one C file and the client. `flags` may name libraries."""
    return build.compile_with_client([source], _FOLDER / source.stem, [*_FLAGS, *map(str, flags)])
