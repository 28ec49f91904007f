"""Builds the C libraries: `python native/build.py`. The wheel, the tests and CI all use this.

It needs only a C compiler, which is $CC or else `cc`. $CFLAGS and $LDFLAGS are honoured.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
PACKAGE_FOLDER = SOURCES.parent / "driver" / "nndriver" / "lib"
"""Where a checkout's `nndriver` looks for the libraries."""
LIBRARIES = {
    "delegate": ("libnndriver_delegate.so", "client"),
    "nnapi": ("libneuralnetworks.so", "client"),
    "copy": ("libnndriver_copy.so",),
}
"""By the folder of their sources: the file's name, and any other folder that it is built from."""

STRICT = ("-Werror",)
SANITIZED = ("-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_FLAGS = ("-std=c11", "-O2", "-Wall", "-Wextra", "-pthread", f"-I{SOURCES}")
_DEFINES = ("-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,defs")


def compiler() -> list[str] | None:
    command = shlex.split(os.environ.get("CC") or "cc")
    return command if sys.platform == "linux" and shutil.which(command[0]) else None


def sources_in(*folders: str) -> list[Path]:
    return [path for each in folders for path in sorted((SOURCES / each).glob("*.c"))]


def compile_with_client(sources: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> Path:
    return _compile([*sources, *sources_in("client")], output, flags)


def _compile(sources: Sequence[Path], output: Path, flags: Sequence[str]) -> Path:
    """A program, unless `flags` say otherwise. One that is newer than every source is kept."""
    if (command := compiler()) is None:
        raise FileNotFoundError("there is no C compiler for Linux: install gcc, or set CC")
    read = [*sources, *SOURCES.glob("*/*.h"), Path(__file__)]
    if output.exists() and all(x.stat().st_mtime < output.stat().st_mtime for x in read):
        return output
    output.parent.mkdir(parents=True, exist_ok=True)
    given = shlex.split(f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    # A running program may have the old file mapped, and another build may run at the same time.
    partial = output.with_name(f".{output.name}.{os.getpid()}")
    subprocess.run(
        [*command, *_FLAGS, *_DEFINES, *sources, *flags, *given, "-o", partial], check=True
    )
    return partial.replace(output)


def build_library(name: str, folder: Path = PACKAGE_FOLDER, flags: Sequence[str] = ()) -> Path:
    file, *others = LIBRARIES[name]
    flags = [*_LIBRARY_FLAGS, f"-Wl,-soname,{file}", *flags]
    return _compile(sources_in(name, *others), folder / file, flags)


def build_libraries(folder: Path = PACKAGE_FOLDER, flags: Sequence[str] = ()) -> list[Path]:
    """With the header that programs for libneuralnetworks.so include."""
    libraries = [build_library(name, folder, flags) for name in LIBRARIES]
    return [*libraries, Path(shutil.copy(SOURCES / "nnapi" / "NeuralNetworks.h", folder))]


if __name__ == "__main__":
    print(*build_libraries(flags=STRICT), sep="\n")
