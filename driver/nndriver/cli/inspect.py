"""`nndriver inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common
from nndriver.errors import require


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
    from nndriver.cli import files, inspection
    from nndriver.compiler.executable import describe_model
    from nndriver.graph.validation import validate
    from nndriver.model.types import shape_text

    loaded = common.load(model, signature, batch)
    if output:
        require(
            output.suffix.lower() in inspection.GRAPH_FORMATS, f"{output}: a graph is .svg or .dot"
        )
        files.check_outputs([output], [model])
    with common.open_or_connect(compute, server) as device:
        with common.working("Asking the backends"):
            answers = device.explain_support(loaded)
        shapes = validate(loaded).likely()[0].shapes
        if output:
            inspection.write_graph(output, device, loaded, shapes, answers)
    inputs, outputs = describe_model(loaded)
    outputs = inspection.with_open_shapes(loaded, outputs)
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
                "inputs": [*map(inspection.tensor_json, inputs)],
                "outputs": [*map(inspection.tensor_json, outputs)],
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
