"""`nndriver inspect`."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from nndriver.backend.contract import KernelTime
from nndriver.cli import common, files
from nndriver.compiler.executable import describe_model
from nndriver.errors import DriverError, require
from nndriver.formats.model import Model
from nndriver.graph.validation import validate
from nndriver.interface import Device, OperationSupport, TensorInfo
from nndriver.model.types import UNKNOWN, Shape, shape_text
from nndriver.tools.graph_export import as_dot, as_svg, boxes_of
from nndriver.tools.media.access import writing

_GRAPH_FORMATS = {".svg": as_svg, ".dot": as_dot, ".gv": as_dot}


def inspect(
    model: common.ModelPath,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "--graph",
            "-o",
            help="Write the graph, coloured by backend and kernel: .svg, or Graphviz's .dot.",
        ),
    ] = None,
    signature: common.Signature = None,
    batch: common.Batch = None,
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
) -> None:
    """Show a model's tensors, and for each operation its backend and why earlier ones refuse it."""
    loaded = common.load(model, signature, batch)
    if output:
        require(output.suffix.lower() in _GRAPH_FORMATS, f"{output}: a graph is .svg or .dot")
        files.check_outputs([output], [model])
    with common.open_or_connect(compute, server) as device:
        with common.working("Asking the backends"):
            answers = device.explain_support(loaded)
        shapes = validate(loaded).likely()[0].shapes
        if output:
            _write_graph(output, device, loaded, shapes, answers)
    inputs, outputs = describe_model(loaded)
    outputs = _with_open_shapes(loaded, outputs)
    made = [[shapes.get(index) for index in each.outputs] for each in loaded.main.operations]
    if as_json:
        operations = [
            {
                "type": each.type,
                "backend": each.backend,
                "refusals": each.refusals,
                "shapes": result,
            }
            for each, result in zip(answers, made, strict=True)
        ]
        common.print_json(
            {
                "inputs": [*map(_as_json, inputs)],
                "outputs": [*map(_as_json, outputs)],
                "signatures": loaded.signatures,
                "variables": len(loaded.variables.written),
                "operations": operations,
            }
        )
        return

    common.print_table(
        ("tensor", "name", "type", "shape", "scale", "zero point"),
        (
            (
                f"{role} {i}",
                t.name,
                t.dtype,
                shape_text(t.shape),
                *((f"{t.scale:g}", t.zero_point) if t.scale else ()),
            )
            for role, tensors in (("input", inputs), ("output", outputs))
            for i, t in enumerate(tensors)
        ),
    )
    common.print_table(
        ("#", "operation", "makes", "backend", "refused by"),
        (
            (
                position,
                each.type,
                " ".join(map(shape_text, result)),
                each.backend or "NONE",
                "; ".join(f"{name}: {why}" for name, why in each.refusals.items()),
            )
            for position, (each, result) in enumerate(zip(answers, made, strict=True))
        ),
    )
    if loaded.signatures:
        print(common.printable(f"Signatures: {', '.join(loaded.signatures)}"))
    if loaded.variables.written:
        print(f"Variables that a stream of runs carries forward: {len(loaded.variables.written)}")
    print(
        "Operations:", common.placement_summary([each.backend or "no backend" for each in answers])
    )


def _with_open_shapes(model: Model, outputs: list[TensorInfo]) -> list[TensorInfo]:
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


def _write_graph(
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
    text = _GRAPH_FORMATS[path.suffix.lower()](boxes_of(model, shapes, backends, kernels))
    with writing(path):
        path.write_text(text, "utf-8")


def _as_json(info: TensorInfo) -> dict[str, Any]:
    return {**vars(info), "dtype": info.dtype.name}
