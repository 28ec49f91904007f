"""`python -m tests.fuzz`: tries seeded mutations, prints a tally, and fails on any fault."""

import sys
from collections import Counter

import typer
from rich.console import Console
from rich.table import Table

from tests.fuzz.harness import results


def main(count: int = 10_000, first: int = 0, seed: int = 0, only: str = ""):
    """A fault is repeated by its number as --first, with --count 1.

    --only keeps the kinds of mutation whose names have that in them.
    """
    tally, slowest = Counter(), None
    for each in results(first, first + count, seed, only):
        tally[each.kind, each.outcome] += 1
        slowest = max(slowest or each, each, key=lambda result: result.seconds)
        if each.fault:
            print(f"=== case {each.number} ({each.kind}): {each.outcome}\n{each.fault}", flush=True)
    kinds = sorted({kind for kind, _ in tally})
    table = Table("outcome", *(kind.replace("_", "\n") for kind in kinds), "all")
    for outcome in sorted({outcome for _, outcome in tally}):
        row = [tally[kind, outcome] for kind in kinds]
        table.add_row(outcome, *map(str, row), str(sum(row)))
    Console(width=120).print(table)
    faults = sum(number for (_, outcome), number in tally.items() if outcome.startswith("FAULT"))
    print(f"{count} cases, {faults} faults. The longest, {slowest.number}: {slowest.seconds:.1f} s")
    sys.exit(bool(faults))


typer.run(main)
