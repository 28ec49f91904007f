"""`nndriver verify`."""

import math
from dataclasses import asdict

import typer

from nndriver.backend.discovery import start_backends
from nndriver.cli import common, files
from nndriver.compiler.executable import describe_model
from nndriver.errors import require
from nndriver.formats.model import Model, TfliteSource
from nndriver.tools.verify import (
    Check,
    Comparison,
    OutputCheck,
    Verifier,
    compare_with_litert,
    telling_inputs,
)


def verify(
    model: common.ModelPath,
    inputs: files.InputPaths = None,
    pixel_range: files.PixelRange = (0.0, 1.0),
    signature: common.Signature = None,
    half: common.Half = False,
    compute: common.Compute = None,
    as_json: common.AsJson = False,
) -> None:
    """Find where a backend departs from the reference, and a .tflite file's result from LiteRT."""
    loaded, backends = Model.load(model, signature=signature), start_backends(compute)
    is_tflite = isinstance(loaded.source, TfliteSource)
    require(
        is_tflite or list(backends) != ["reference"],
        "the reference is the judge: name another backend",
    )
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

    last, litert = checks[-1], None
    if last.passed and is_tflite:
        with common.working("Running LiteRT"):
            arrays = [each for each in verifier.inputs if each is not None]
            litert = compare_with_litert(loaded, arrays, verifier.outputs(), half)
    departure = _departure_from_litert(loaded, last, litert) if last.passed else last
    require(
        departure or not verifier.has_only_nan_outputs(),
        "every output is NaN on these inputs, which proves nothing; give others with --input",
    )
    if as_json:
        common.print_json(_report(loaded, checks, litert, departure))
    else:
        if last.passed:
            _print_agreement(checks)
        if litert:
            _print_comparison(litert)
        if departure:
            print(common.printable(_describe(loaded, departure)))
    if departure:
        raise typer.Exit(1)


def _departure_from_litert(model: Model, plan: Check, litert: Comparison | None) -> Check | None:
    """The first output that is out of bounds, as a check of the operation that writes it."""
    if litert is None or litert.passed:
        return None
    failed = next(each for each in litert.checks if not each.passed)
    index, operations = model.outputs[failed.outputs[0]], model.main.operations
    writer = next(position for position, each in enumerate(operations) if index in each.outputs)
    return Check("litert", (writer,), plan.backend, failed.error, failed.bound)


def _report(
    model: Model, checks: list[Check], litert: Comparison | None, departure: Check | None
) -> dict[str, object]:
    def row(check: Check | OutputCheck) -> dict[str, object]:
        return {**asdict(check), "error": check.error if math.isfinite(check.error) else None}

    def located(check: Check) -> dict[str, object]:
        position = check.operations[-1]
        return {**row(check), "operation": position, "type": model.main.operations[position].type}

    return {
        "passed": departure is None,
        "departure": departure and located(departure),
        "checks": [*map(row, checks)],
        "litert": litert and {"checks": [*map(row, litert.checks)], "failures": litert.failures},
    }


def _describe(model: Model, check: Check) -> str:
    *earlier, last = map(model.main.describe_operation, check.operations)
    where = {
        "operation": last,
        "kernel": f"{last}, when fused with {', '.join(earlier)},",
        "plan": f"{last}, when it runs after all that precede it,",
        "litert": f"the output of {last}",
    }[check.stage]
    judge = "LiteRT" if check.stage == "litert" else "the reference"
    by = f"by {check.error:.3g}, where {check.bound:g} is allowed"
    return f"{where} departs from {judge} on {check.backend}: {by}"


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


def _print_comparison(litert: Comparison) -> None:
    rows = [
        (", ".join(map(str, x.outputs)), x.kernels, x.measure, f"{x.error:.3g}", f"{x.bound:.3g}")
        for x in litert.checks
    ]
    if rows:
        common.print_table(("output", "LiteRT's kernels", "measure", "difference", "allowed"), rows)
    for kernels, reason in litert.failures.items():
        print(common.printable(f"No answer from LiteRT's {kernels} kernels: {reason}"))
    for check in litert.checks:
        for change in check.changes:
            print(f"Output {check.outputs[0]} changes: {change}.")
    if not rows:
        print("Not compared with LiteRT, which cannot run this file.")
    elif litert.passed:
        print("No departure from LiteRT on the original file.")
