"""The options that `nndriver serve` takes over from Arm's android-nn-driver.

Functions here add to `notes` what the user should be warned of.
"""

import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from nndriver.cli import tune
from nndriver.errors import DriverError, ErrorStatus
from nndriver.storage import replacing

DEFAULT_NAME = "armnn"
_MODES = _USE, _UPDATE = "UseTunedParameters", "UpdateTunedParameters"
_LEVELS = tuple(level.value for level in tune.Level)

WITHOUT_EFFECT = {
    "--enable-fast-math": "no backend trades accuracy for speed, except under --fp16-enabled",
    "--mlgo-cl-tuned-parameters-file": "all tuning is in --cl-tuned-parameters-file",
    "--asyncModelExecution": "runs always overlap",
    "--enableImport": "clients on this host always share memory",
    "--enableExport": "clients on this host always share memory",
}


def _option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="As in android-nn-driver", **settings)


def _without_effect(*names: str) -> Any:
    return _option(*names, help=f"No effect: {WITHOUT_EFFECT[names[0]]}.", show_default=False)


def _print_help(context: typer.Context, asked: bool) -> None:
    if asked:
        print(context.get_help())
        raise typer.Exit


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nndriver {version('nndriver')}")
        raise typer.Exit


ServiceName = Annotated[
    str | None,
    _option("--service-name", "-n", help="The name for nndriver.hal.", show_default=DEFAULT_NAME),
]
Fp16Enabled = Annotated[
    bool,
    _option(
        "--fp16-enabled", "-f", help="Run models that are marked as relaxed in half precision."
    ),
]
UnsupportedOperations = Annotated[
    list[str] | None,
    _option(
        "--unsupported-operations",
        "-u",
        help="Positions of operations to report as unsupported, such as 0,3.",
    ),
]
DumpFolder = Annotated[
    Path | None,
    _option(
        "--request-inputs-and-outputs-dump-dir", "-d", help="Save each request's tensors there."
    ),
]
Profiling = Annotated[
    bool, _option("--gpu-profiling", "-p", help="Also save the time of each kernel, with -d.")
]
TuningFile = Annotated[
    Path | None, _option("--cl-tuned-parameters-file", "-t", help="The file of OpenCL tunings.")
]
TuningMode = Annotated[
    str | None,
    _option(
        "--cl-tuned-parameters-mode",
        "-m",
        help=f"{_UPDATE} tunes each new model, and adds to that file.",
        show_default=_USE,
    ),
]
Level = Annotated[
    str | None,
    _option("--cl-tuning-level", "-o", help=f"{', '.join(_LEVELS)}.", show_default=_LEVELS[0]),
]
CachedNetworks = Annotated[
    Path | None, _option("--cached-network-file", "-q", help="Read compiled OpenCL plans from it.")
]
SaveNetworks = Annotated[
    bool, _option("--save-cached-network", "-s", help="Write that file instead, on stopping.")
]
Threads = Annotated[
    int | None, _option("--armnn-threads", "-T", help="How many runs may overlap.", min=1)
]
CpuThreads = Annotated[
    int, _option("--number-of-threads", help="Of CpuAcc. 0 measures the best.", min=0, max=64)
]
Verbose = Annotated[bool, _option("--verbose-logging", "-v", help="Log in detail.")]
FastMath = Annotated[bool, _without_effect("--enable-fast-math", "-a")]
MlgoFile = Annotated[Path | None, _without_effect("--mlgo-cl-tuned-parameters-file", "-g")]
AsyncExecution = Annotated[bool, _without_effect("--asyncModelExecution", "-A")]
Import = Annotated[bool, _without_effect("--enableImport", "-I")]
Export = Annotated[bool, _without_effect("--enableExport", "-E")]
Help = Annotated[bool, _option("-h", help="As --help.", callback=_print_help, is_eager=True)]
Version = Annotated[
    bool,
    _option("--version", "-V", help="Print the version.", callback=_print_version, is_eager=True),
]


def note_options_without_effect(context: typer.Context, notes: list[str]) -> None:
    for option in context.command.params:
        if (why := WITHOUT_EFFECT.get(option.opts[0])) and context.params[str(option.name)]:
            notes.append(f"{option.opts[0]} has no effect: {why}")


def positions(lists: Sequence[str], notes: list[str]) -> frozenset[int]:
    words = [word.strip() for each in lists for word in each.split(",") if word.strip()]
    skipped = [word for word in words if not word.isdecimal()]
    notes += (f"--unsupported-operations skips {word!r}: it is not a position" for word in skipped)
    return frozenset(int(word) for word in words if word.isdecimal())


def set_tuning(file: Path | None, mode: str | None, level: str | None, notes: list[str]) -> None:
    """Sets the environment variables from which the OpenCL backend takes its tuning options."""

    def choice(option: str, given: str | None, known: Sequence[str]) -> str:
        if given is not None and file is None:
            notes.append(f"{option} has no effect without --cl-tuned-parameters-file")
        elif given is not None and given not in known:
            notes.append(f"{option} stays {known[0]}: {given!r} is not one of {', '.join(known)}")
        return given if given is not None and given in known else known[0]

    mode = choice("--cl-tuned-parameters-mode", mode, _MODES)
    level = choice("--cl-tuning-level", level, _LEVELS)
    if file is not None:
        os.environ["NNDRIVER_TUNING_FILE"] = str(file.absolute())
        os.environ.pop("NNDRIVER_TUNE", None)
        if mode == _UPDATE:
            os.environ["NNDRIVER_TUNE"] = level


def set_cpu_threads(count: int) -> None:
    if count:
        os.environ["NNDRIVER_CPU_THREADS"] = str(count)


@contextmanager
def cached_networks(file: Path | None, save: bool, notes: list[str]) -> Iterator[None]:
    """Gives OpenCL a temporary cache: unzipped from `file`, or with `save` zipped to it later."""
    if file is None:
        if save:
            notes.append("--save-cached-network has no effect without --cached-network-file")
        yield
        return
    with TemporaryDirectory(prefix="nndriver-") as folder:
        os.environ["NNDRIVER_CACHE_DIR"] = folder
        if not save:
            try:
                with zipfile.ZipFile(file) as archive:
                    archive.extractall(folder)
            except Exception as error:  # Each decompressor has errors of its own for damage.
                notes.append(f"--cached-network-file is not used: {error}")
        yield
        if save:
            _save(folder, file)


def _save(folder: str, file: Path) -> None:
    try:
        with replacing(file) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in Path(folder).rglob("*"):
                archive.write(path, path.relative_to(folder))
    except OSError as error:
        message = f"cannot write {file}: {error.strerror}"
        raise DriverError(ErrorStatus.GENERAL_FAILURE, message) from None
