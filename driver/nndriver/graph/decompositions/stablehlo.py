"""StableHLO's padding, windows, gathers and scatters, as the plain ones."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nndriver.budget import check_room
from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.decompositions.registry import decomposes, falls_back
from nndriver.graph.ir import Node, Tensor
from nndriver.model.types import Shape
from nndriver.operators.attributes import IndexedWindows, Pad, SlidingFold, Spacing
from nndriver.operators.scattering import UNSORTED_SEGMENTS
from nndriver.operators.stablehlo import spaced_shape

_INDEX_BYTES = 24  # While one is worked out.
_REDUCTIONS = {"ADD": "SUM", "MUL": "PROD", "MINIMUM": "MIN", "MAXIMUM": "MAX"}
_INDEXING = ("SLICE", "MAXIMUM", "MINIMUM", "CAST", "MUL", "ADD", "TILE", "GATHER")


def _counting(count: int, shape: Shape = (-1,)) -> Tensor:
    check_room(_INDEX_BYTES * count, "its indexes")
    return constant(np.arange(count).reshape(shape), np.int32)


def _stored(build: NodeBuilder, tensor: Tensor, shape: Shape | None = None) -> Tensor:
    """Without its quantization."""
    like = replace(tensor, quantization=None)
    return build.reshape(tensor, tensor.shape if shape is None else shape, like)


def _spaced(build: NodeBuilder, node: Node, spacing: Spacing) -> Tensor:
    data, value = _stored(build, node.inputs[0]), _stored(build, node.inputs[1], ())
    result = spaced_shape(data.shape, spacing)
    if not data.size:
        return build.broadcast(value, result)

    def padded(source: Tensor, before: Shape, after: Shape) -> Tensor:
        shape = tuple(map(sum, zip(source.shape, before, after, strict=True)))
        return build.add("PAD", [source, value], source, shape, Pad(before))

    for axis, gap in enumerate(spacing.between):
        if gap and (shape := data.shape)[axis] > 1:
            runs = build.reshape(data, (math.prod(shape[: axis + 1]), 1, -1))
            spread = padded(runs, (0, 0, 0), (0, gap, 0))
            data = build.reshape(spread, (*shape[:axis], -1, *shape[axis + 1 :]))
            data = build.take(data, axis, range(data.shape[axis] - gap))
    before, after = (tuple(max(n, 0) for n in side) for side in (spacing.before, spacing.after))
    if any(before + after):
        data = padded(data, before, after)
    for axis, (margin, extent) in enumerate(zip(spacing.before, result, strict=True)):
        if extent < data.shape[axis]:
            data = build.take(data, axis, range(max(-margin, 0), max(-margin, 0) + extent))
    return data


@decomposes("STABLEHLO_PAD", "DILATE", into=["PAD", "SLICE", "TILE"])
def _pad(build: NodeBuilder, node: Node) -> Tensor:
    return _spaced(build, node, node.attributes_as(Spacing))


@decomposes("STABLEHLO_REDUCE_WINDOW", into=["PAD", "SLICE", "TILE", "REDUCE_WINDOW"])
def _fold_padded_windows(build: NodeBuilder, node: Node) -> Tensor:
    options = node.attributes_as(SlidingFold)
    data = _spaced(build, node, options.spacing)
    inputs = [data, _stored(build, node.inputs[1], ())]
    return build.add("REDUCE_WINDOW", inputs, data, node.output.shape, options)


@falls_back(
    "REDUCE_WINDOW",
    into=["CAST", "GATHER", *_REDUCTIONS, *(f"REDUCE_{name}" for name in _REDUCTIONS.values())],
)
def _fold_windows(build: NodeBuilder, node: Node) -> Tensor:
    """One axis at a time, which takes the sum of the window's sides and not their product."""
    options, output = node.attributes_as(SlidingFold), node.output
    wide = output.dtype if output.dtype.itemsize >= 4 else np.dtype(np.int32)
    data, first = (build.cast(_stored(build, each), wide) for each in node.inputs)
    axes = zip(output.shape, options.sizes, options.strides, options.dilations, strict=True)
    for axis, (count, size, stride, dilation) in enumerate(axes):
        if count < data.shape[axis]:
            check_room(_INDEX_BYTES * count * size, "its indexes")
            places = np.arange(count)[:, None] * stride + np.arange(size) * dilation
            lines = build.reshape(data, (math.prod(output.shape[:axis]), data.shape[axis], -1))
            windows = build.gather(lines, constant(places, np.int32), 1)
            folded = build.reduce(f"REDUCE_{_REDUCTIONS[options.fold]}", windows, 2)
            data = build.reshape(folded, (*output.shape[: axis + 1], *data.shape[axis + 1 :]))
    return build.cast(build.apply(options.fold, data, build.reshape(first, ())), output.dtype)


class _Places:
    """Where each element of the windows lies in the first input.

    Last axes that every window spans whole stay together, as rows.
    """

    def __init__(self, build: NodeBuilder, node: Node, windows: Shape) -> None:
        self._build, self._indexes = build, node.inputs[1]
        options = self._options = node.attributes_as(IndexedWindows)
        shape = node.inputs[0].shape
        kept = (axis for axis in range(len(shape)) if axis not in options.dropped_axes)
        self._counterparts = dict(zip(kept, options.window_axes, strict=True))
        self.row = 1
        while (
            (last := len(shape) - 1) not in options.index_map
            and self._counterparts.get(last) == len(windows) - 1
            and shape[-1] == windows[-1]
        ):
            self.row, shape, windows = self.row * shape[-1], shape[:-1], windows[:-1]
        self.extents, self.shape = shape, windows

    def coordinates(self, fits_windows: bool) -> Iterator[Tensor]:
        """For each axis, as tensors that broadcast to `shape`.

        A window that would overhang is moved inside, or else only as far as keeps it in int32.
        """
        build, options = self._build, self._options
        batch = [1 if axis in options.window_axes else n for axis, n in enumerate(self.shape)]
        outer = math.prod(self._indexes.shape[: options.vector_axis])
        vectors = build.reshape(self._indexes, (outer, len(options.index_map), -1))
        for axis, extent in enumerate(self.extents):
            along = self._counterparts.get(axis)
            size = 1 if along is None else self.shape[along]
            place = _counting(size, tuple(size if a == along else 1 for a in range(len(batch))))
            if axis in options.index_map:
                number = options.index_map.index(axis)
                start = build.reshape(build.take(vectors, 1, range(number, number + 1)), batch)
                low, high = (0, extent - size) if fits_windows else (-size, extent)
                start = build.apply("MINIMUM", build.apply("MAXIMUM", start, low), high)
                place = build.apply("ADD", build.cast(start, np.int32), place)
            yield place

    def rows(self, coordinates: list[Tensor]) -> Tensor:
        total = constant(0, np.int32)
        for extent, each in zip(self.extents, coordinates, strict=True):
            total = self._build.apply("ADD", self._build.apply("MUL", total, extent), each)
        return self._build.broadcast(total, self.shape)


@decomposes("STABLEHLO_GATHER", into=_INDEXING)
def _gather(build: NodeBuilder, node: Node) -> Tensor:
    places = _Places(build, node, node.output.shape)
    rows = build.reshape(places.rows([*places.coordinates(fits_windows=True)]), [-1])
    return build.gather(build.reshape(node.inputs[0], (-1, places.row)), rows, 0)


@decomposes(
    "STABLEHLO_SCATTER",
    into=[*_INDEXING, *UNSORTED_SEGMENTS, "GREATER_EQUAL", "LESS", "NOT_EQUAL", "SELECT"],
)
def _scatter(build: NodeBuilder, node: Node) -> Tensor:
    """An element that falls outside is left out. Of several that replace one, the last stays."""
    (data, _, updates), fold = node.inputs, node.attributes_as(IndexedWindows).fold
    if not updates.size:
        return data
    places, apply, nowhere = _Places(build, node, updates.shape), build.apply, constant(-1, "i4")
    coordinates = [*places.coordinates(fits_windows=False)]
    targets = places.rows(coordinates)
    for extent, each in zip(places.extents, coordinates, strict=True):
        for test, bound in (("GREATER_EQUAL", 0), ("LESS", extent)):
            targets = apply("SELECT", apply(test, each, bound), targets, nowhere)
    targets = build.reshape(targets, [-1])
    data, updates = (_stored(build, each, (-1, places.row)) for each in (data, updates))

    def segments(name: str, values: Tensor) -> Tensor:
        shape = data.shape[0], values.shape[1]
        return build.add(f"UNSORTED_SEGMENT_{name}", [values, targets], values, shape)

    if fold == "REPLACE":
        last = segments("MAX", _counting(targets.size, (-1, 1)))
        latest = build.gather(updates, build.reshape(apply("MAXIMUM", last, 0), [-1]), 0)
        return apply("SELECT", apply("GREATER_EQUAL", last, 0), latest, data)
    folded = segments(_REDUCTIONS[fold], updates)
    if data.is_float and fold in ("MAXIMUM", "MINIMUM"):  # A segment starts from a finite extreme.
        counts = apply("NOT_EQUAL", updates, -math.inf if fold == "MAXIMUM" else math.inf)
        is_reached = apply("GREATER_EQUAL", segments("MAX", build.cast(counts, np.int32)), 1)
        folded = apply("SELECT", is_reached, folded, data)
    return apply(fold, data, folded)
