"""The shapes and the graph that `nndriver inspect` shows."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nndriver.backend.contract import KernelTime
from nndriver.cli import common, files
from nndriver.errors import DriverError
from nndriver.formats.model import Model
from nndriver.graph.validation import validate
from nndriver.interface import Device, OperationSupport, TensorInfo
from nndriver.model.types import UNKNOWN, Shape
from nndriver.tools.graph_export import as_dot, as_svg, boxes_of
from nndriver.tools.media.access import writing

GRAPH_FORMATS = {".svg": as_svg, ".dot": as_dot, ".gv": as_dot}


def with_open_shapes(model: Model, outputs: list[TensorInfo]) -> list[TensorInfo]:
    """A free batch leaves an output's shape unknown. Two trials show which extents it changes."""
    valid, trials = validate(model), []
    likely = valid.likely()[0].shapes
    for factor in (1, 2):
        facts = valid.constants()
        for index in model.inputs:
            stated, usual = model.main.operands[index].shape, likely.get(index)
            if stated and usual:
                pairs = zip(stated, usual, strict=True)
                facts.shapes[index] = tuple(y * factor if x == UNKNOWN else x for x, y in pairs)
        with suppress(DriverError):  # A model may run at one size only.
            trials.append(valid.likely(facts)[0].shapes)

    def shape_of(index: int) -> Shape | None:
        found = [shape for each in trials if (shape := each.get(index)) is not None]
        if len({*map(len, found)}) != 1:
            return None
        return tuple(x[0] if len({*x}) == 1 else UNKNOWN for x in zip(*found, strict=True))

    return [
        replace(info, shape=shape_of(index)) if info.shape is None else info
        for index, info in zip(model.outputs, outputs, strict=True)
    ]


def write_graph(
    path: Path,
    device: Device,
    model: Model,
    shapes: dict[int, Shape | None],
    answers: list[OperationSupport],
) -> None:
    """Kernels are known only from a run."""
    backends: Sequence[str | None] = [each.backend for each in answers]
    kernels: Sequence[KernelTime] = ()
    try:
        prepared = common.prepare(device, model)
        pairs = zip(model.inputs, prepared.inputs, strict=True)
        arrays = files.random_inputs([replace(x, shape=shapes.get(at)) for at, x in pairs])
        kernels = prepared.execute_timed(arrays, kernels=True)[1].kernels
        backends = prepared.placement
    except DriverError as error:
        warnings.warn(f"the graph shows no kernels: {error.message}", stacklevel=1)
    text = GRAPH_FORMATS[path.suffix.lower()](boxes_of(model, shapes, backends, kernels))
    with writing(path):
        path.write_text(text, "utf-8")


def tensor_json(info: TensorInfo) -> dict[str, Any]:
    return {**vars(info), "dtype": info.dtype.name}
