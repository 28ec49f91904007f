"""`python -m tests.differential`: holds drawn graphs against LiteRT, and fails on any fault."""

import sys
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import typer

import nndriver
from nndriver import limits
from nndriver.tools.verify.litert_process import LiteRTProcess
from tests.differential.composing import LITERT_BYTES
from tests.differential.judging import EXCEPTION, OPAQUE, REFUSED, Judge


def main(
    graphs: int = 10_000, seed: int = 0, compute: str = "reference", first: int = 0, only: str = ""
):
    """A graph is shown in full by its number as --first, with --graphs 1.

    --only keeps the operators whose names have that in them. --compute "" is the default list.
    """
    tally, examples = defaultdict(Counter), {}
    impatient = limits.applied(replace(limits.active, run_seconds=10, prepare_seconds=60))
    with impatient, nndriver.open(compute or None) as device, LiteRTProcess(LITERT_BYTES) as litert:
        judge = Judge(device, litert, only)
        for number in range(first, first + graphs):
            verdict = judge.verdict(seed, number)
            tally[verdict.outcome][verdict.subject] += 1
            examples.setdefault((verdict.outcome, verdict.subject), (number, verdict.detail))
            if verdict.is_fault:
                print(f"graph {number}: {verdict.subject}: {verdict.detail}", flush=True)
    if graphs == 1 and verdict.step:
        show(verdict)
    for outcome in (OPAQUE, REFUSED, EXCEPTION):
        for subject, count in sorted(tally[outcome].items()):
            number, detail = examples[outcome, subject]
            print(f"{outcome}\t{count}\t{subject}\tas graph {number}: {detail}")
    for outcome, subjects in sorted(tally.items()):
        print(f"{subjects.total():8,} {outcome}")
    sys.exit(any(outcome.startswith("FAULT") for outcome in tally))


def show(verdict):
    step = verdict.step
    print(step.name, step.options)
    with np.printoptions(threshold=60, linewidth=150):
        for each in (*step.given, *step.outputs):
            print(each.role, repr(each.kind), each.shape, each.value.ravel())
        for each in verdict.outputs or ():
            print("ours", each.shape, each.ravel())


if __name__ == "__main__":
    typer.run(main)
