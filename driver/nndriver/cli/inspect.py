"""`nndriver inspect`."""

from typing import Any

from nndriver.cli import common
from nndriver.compiler.executable import describe_model
from nndriver.graph.validation import validate
from nndriver.interface import TensorInfo
from nndriver.model.types import shape_text


def inspect(
    model: common.ModelPath,
    signature: common.Signature = None,
    batch: common.Batch = None,
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
) -> None:
    """Show a model's tensors, and for each operation its backend and why earlier ones refuse it."""
    loaded = common.load(model, signature, batch)
    with common.open_or_connect(compute, server) as device, common.working("Asking the backends"):
        answers = device.explain_support(loaded)
    inputs, outputs = describe_model(loaded)
    shapes = validate(loaded).likely()[0].shapes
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


def _as_json(info: TensorInfo) -> dict[str, Any]:
    return {**vars(info), "dtype": info.dtype.name}
