"""A device's tuning file: the fastest tiling that was measured for each product."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import platformdirs

from nndriver.backend.contract import TuningLevel
from nndriver.errors import DriverError, ErrorStatus, invalid
from nndriver.storage import locked, make_folder, replacing
from nndriver_opencl.kernels.tiling.cost import default_tiling, estimated_time
from nndriver_opencl.kernels.tiling.layouts import Operands, Product, Tiling, legal_layouts
from nndriver_opencl.targets.hardware import Hardware

VERSION = 2
"""Version 1 lacks only the shapes' `siblings`."""
_FURTHEST_NEIGHBOUR = 1.0
"""Doublings of a product's sizes, all together."""
_MOST_BORROWED_LOSS = 1.15
"""By the estimate, which guards against a tiling that no longer fills the device."""


@dataclass(frozen=True)
class Winner:
    """The fastest tiling found for a product, and how thorough the search was."""

    tiling: Tiling
    level: TuningLevel


class TuningFile:
    """Reads one device's file, and adds to it safely beside other processes."""

    def __init__(self, device_name: str) -> None:
        folder = os.environ.get("NNDRIVER_TUNING_DIR") or platformdirs.user_data_dir("nndriver")
        name = re.sub(r"\W+", "-", device_name).lower() + ".tuning.json"
        self.path = Path(os.environ.get("NNDRIVER_TUNING_FILE") or Path(folder) / name)
        self._device_name = device_name

    def read(self) -> dict[Product, Winner]:
        try:
            document = json.loads(self.path.read_bytes())
            if document["version"] not in (1, VERSION):
                raise ValueError(f"its version is {document['version']!r}, and not 1 or {VERSION}")
            if document["device"] != self._device_name:
                raise ValueError(f"it is for {document['device']!r}")
            return dict(map(_parsed, document["products"]))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise invalid(f"cannot read the tuning file {self.path}: {error}") from error

    def add(self, winners: Mapping[Product, Winner]) -> None:
        try:
            make_folder(self.path.parent)
            with locked(self.path.with_name(self.path.name + ".lock")):  # Others may be adding too.
                products = [
                    {"shape": _stored(shape), "tiling": asdict(won.tiling), "level": won.level.name}
                    for shape, won in {**self.read(), **winners}.items()
                ]
                document = {"version": VERSION, "device": self._device_name, "products": products}
                with replacing(self.path, durable=True) as file:
                    file.write(json.dumps(document, indent=1).encode())
        except OSError as error:
            message = f"cannot write the tuning file {self.path}: {error.strerror}"
            raise DriverError(ErrorStatus.GENERAL_FAILURE, message) from error


def _stored(shape: Product) -> dict[str, object]:
    """A product that runs alone is written as version 1 has it."""
    return {name: x for name, x in asdict(shape).items() if (name, x) != ("siblings", 1)}


def _parsed(entry: dict[str, dict[str, object]]) -> tuple[Product, Winner]:
    shape, tiling = Product(**entry["shape"]), Tiling(**entry["tiling"])  # type: ignore[arg-type]
    shape = replace(shape, operands=Operands(shape.operands))
    if min(_sizes(shape)) < 1 or not all(isinstance(n, int) for n in vars(tiling).values()):
        raise ValueError(f"{entry} is not a tiling of a product")
    return shape, Winner(tiling, TuningLevel[str(entry["level"])])


def _sizes(shape: Product) -> tuple[int, ...]:
    return shape.pixels, shape.depth_quads, shape.channel_quads, shape.loads_per_quad, shape.batches


def _distance(first: Product, second: Product) -> float:
    if any(getattr(first, n) != getattr(second, n) for n in ("operands", "packed", "persistent")):
        return math.inf
    ratios = (a / b for a, b in zip(_sizes(first), _sizes(second), strict=True))
    return sum(abs(math.log2(ratio)) for ratio in ratios) + 0.1 * (first != second)


def nearest_tuned(winners: Mapping[Product, Winner], shape: Product) -> Product | None:
    """The product whose winner this one uses: itself, or else a near one, or none."""
    if shape in winners:
        return shape
    most = 2**_FURTHEST_NEIGHBOUR  # A cheap test first, since every warm start asks.
    near = (each for each in winners if shape.pixels / most <= each.pixels <= shape.pixels * most)
    nearest = min(near, key=lambda other: _distance(shape, other), default=None)
    return nearest if nearest and _distance(shape, nearest) <= _FURTHEST_NEIGHBOUR else None


def tuned_tiling(winners: Mapping[Product, Winner], shape: Product, hardware: Hardware) -> Tiling:
    """The product's own winner, or else the nearest one's, fitted to its pixels, or the default."""
    default, nearest = default_tiling(shape, hardware), nearest_tuned(winners, shape)
    if nearest is None:
        return default
    wanted = winners[nearest].tiling
    layouts = {layout.tiling: layout for layout in legal_layouts(shape, hardware)}
    alike = (t for t in layouts if replace(t, pixel_threads=wanted.pixel_threads) == wanted)
    found = min(alike, key=lambda t: abs(t.pixel_threads - wanted.pixel_threads), default=default)
    own, usual = (estimated_time(layouts[each], hardware) for each in (found, default))
    return found if nearest == shape or own <= _MOST_BORROWED_LOSS * usual else default
