"""`nndriver verify`."""

import math
from dataclasses import asdict

import typer

from nndriver.backend.discovery import start_backends
from nndriver.cli import common, files
from nndriver.compiler.executable import describe_model
from nndriver.errors import require
from nndriver.formats.model import Model
from nndriver.tools.verify import Check, Verifier, telling_inputs


def verify(
    model: common.ModelPath,
    inputs: files.InputPaths = None,
    pixel_range: files.PixelRange = (0.0, 1.0),
    signature: common.Signature = None,
    half: common.Half = False,
    compute: common.Compute = None,
    as_json: common.AsJson = False,
) -> None:
    """Find the first operation where a backend departs from the reference."""
    loaded, backends = Model.load(model, signature=signature), start_backends(compute)
    require(list(backends) != ["reference"], "the reference is the judge: name another backend")
    wanted, _ = describe_model(loaded)
    arrays = files.given_or_random(inputs, wanted, pixel_range)
    with common.working("Compiling"):
        judges = start_backends(["reference", "litert"])
        arrays = arrays if inputs else telling_inputs(loaded, judges, arrays)
        verifier = Verifier(loaded, backends, judges, arrays, half)
    checks: list[Check] = []
    for check in verifier.checks(common.tracked):
        checks.append(check)
        if not check.passed:
            break

    last = checks[-1]
    require(
        not (last.passed and verifier.has_only_nan_outputs()),
        "every output is NaN on these inputs, which proves nothing; give others with --input",
    )
    if as_json:
        rows = [
            {**asdict(each), "error": each.error if math.isfinite(each.error) else None}
            for each in checks
        ]
        departure = {
            **rows[-1],
            "operation": last.operations[-1],
            "type": loaded.main.operations[last.operations[-1]].type,
        }
        common.print_json(
            {"passed": last.passed, "departure": None if last.passed else departure, "checks": rows}
        )
    elif last.passed:
        _print_agreement(checks)
    else:
        print(common.printable(_departure(loaded, last)))
    if not last.passed:
        raise typer.Exit(1)


def _departure(model: Model, check: Check) -> str:
    *earlier, last = map(model.main.describe_operation, check.operations)
    where = {
        "operation": last,
        "kernel": f"{last}, when fused with {', '.join(earlier)},",
        "plan": f"{last}, when it runs after all that precede it,",
    }[check.stage]
    by = f"by {check.error:.3g}, where {check.bound:g} is allowed"
    return f"{where} departs from the reference on {check.backend}: {by}"


def _print_agreement(checks: list[Check]) -> None:
    rows = []
    for stage in dict.fromkeys(check.stage for check in checks):
        group = [check for check in checks if check.stage == stage]
        unbounded = sum(check.bound is None for check in group)
        rows.append(
            (stage, len(group) - unbounded, unbounded, f"{max(c.error for c in group):.3g}")
        )
    common.print_table(("stage", "within bounds", "only measured", "largest difference"), rows)
    print("No departure from the reference. Differences are relative, or for integers in steps.")
    if any(check.bound is None for check in checks):
        print("Only measured: correct backends drift apart there, since rounding is amplified.")
