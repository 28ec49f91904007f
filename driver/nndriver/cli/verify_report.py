"""What `nndriver verify` reports."""

import math
from dataclasses import asdict

from nndriver.cli import common
from nndriver.formats.model import Model
from nndriver.tools.verify import (
    Check,
    Comparison,
    OutputCheck,
)


def departure_from_litert(model: Model, plan: Check, litert: Comparison | None) -> Check | None:
    """The first output that is out of bounds, as a check of the operation that writes it."""
    if litert is None or litert.passed:
        return None
    failed = next(each for each in litert.checks if not each.passed)
    index, operations = model.outputs[failed.outputs[0]], model.main.operations
    writer = next(position for position, each in enumerate(operations) if index in each.outputs)
    return Check("litert", (writer,), plan.backend, failed.error, failed.bound)


def report(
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


def describe(model: Model, check: Check) -> str:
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


def print_agreement(checks: list[Check]) -> None:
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


def print_comparison(litert: Comparison) -> None:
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
