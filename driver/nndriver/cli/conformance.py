"""`nndriver conformance`."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common
from nndriver.errors import invalid, require
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.operators import OPERATORS
from nndriver.tools.conformance.cases import Case, covering_sample, load_cases
from nndriver.tools.conformance.report import Report
from nndriver.tools.conformance.runs import Outcome, Run, runs_of
from nndriver.tools.conformance.workers import Workers

_LISTED_FAILURES = 50
_LISTED_REFUSALS = 10


def conformance(
    folder: Annotated[Path, typer.Argument(help="Holds the cases, as .jsonl.gz files.")],
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    match: Annotated[
        str,
        typer.Option(
            "--match", "-k", help="Only cases with this regular expression in VERSION/SPEC/NAME."
        ),
    ] = "",
    operation: Annotated[
        list[str] | None, typer.Option(help="Only cases that use one of these, such as ADD,SUB.")
    ] = None,
    without: Annotated[
        list[str] | None, typer.Option(help="Only cases that use none of these operations.")
    ] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Only enough cases to cover each operation and type.")
    ] = False,
    run: Annotated[
        list[Run] | None, typer.Option(help="Only this kind of run.", show_default="all")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", min=1, help="Worker processes.", show_default="one a core"),
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds after which a case has failed.")
    ] = 300,
    strict: Annotated[
        bool, typer.Option("--strict", help="Count a declined run as a failure.")
    ] = False,
    junit: Annotated[Path | None, typer.Option(help="Write a JUnit XML report here.")] = None,
    as_json: common.AsJson = False,
) -> None:
    """Run Android's NNAPI test cases against any backend or service."""
    runs, wanted, unwanted = run or list(Run), _operations(operation), _operations(without)
    with common.working("Reading the cases"):
        cases = [
            case
            for case in _matching(folder, match)
            if (not wanted or case.operations & wanted)
            and not case.operations & unwanted
            and runs_of(case, runs)
        ]
    require(cases, "no case is left by the filters")
    cases = covering_sample(cases) if sample else cases
    if junit is not None:
        _write(junit, "")  # A bad path shows now, and no stale report outlives a failure.

    count = min(jobs or len(os.sched_getaffinity(0)), len(cases))
    with Workers(partial(common.open_or_connect, compute, server), count) as workers:
        with common.working("Starting the workers"):
            capabilities = workers.capabilities()
        finished = workers.check(cases, runs, timeout)
        results = [
            result
            for _ in common.tracked(cases, f"Running {len(cases)} cases")
            for result in next(finished)
        ]
    report = Report(capabilities, sorted(results, key=lambda each: (each.spec, each.case)), strict)

    if junit is not None:
        _write(junit, report.to_junit())
    if as_json:
        common.print_json(report.to_json())
    else:
        _print_report(report)
    if not report.passed:
        raise typer.Exit(1)


def _operations(options: list[str] | None) -> set[str]:
    names = {name.strip().upper() for option in options or () for name in option.split(",")}
    for name in sorted(names - HAL_OPERATION_CODES.keys() - OPERATORS.keys()):
        raise invalid(f"unknown operation {name!r}")
    return names


def _matching(folder: Path, expression: str) -> list[Case]:
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise invalid(f"--match is not a regular expression: {error}") from None
    return [case for case in load_cases(folder) if pattern.search(case.path)]


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise invalid(f"cannot write {path}: {error.strerror}") from None


def _print_report(report: Report) -> None:
    failures = [
        f"failed: {each.spec}/{each.case} [{each.run}]: {each.reason}"
        for each in report.results
        if each.outcome is Outcome.FAILED
    ]
    _print_first(failures, _LISTED_FAILURES)
    refusals = Counter(each.reason for each in report.results if each.outcome is Outcome.DECLINED)
    _print_first([f"{n} declined: {why}" for why, n in refusals.most_common()], _LISTED_REFUSALS)
    rows = [(run, *row.values(), sum(row.values())) for run, row in report.counts().items()]
    common.print_table(("run", *Outcome, "total"), rows)
    backends = ", ".join(f"{each.name} ({each.device})" for each in report.capabilities.backends)
    print(common.printable(f"{'Passed' if report.passed else 'Failed'} on {backends}."))


def _print_first(lines: list[str], limit: int) -> None:
    for line in lines[:limit]:
        print(common.printable(line))
    if len(lines) > limit:
        print(f"... and {len(lines) - limit} more, which --json lists")
