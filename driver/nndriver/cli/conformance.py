"""`nndriver conformance`."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common
from nndriver.errors import require
from nndriver.tools.conformance.variants import Run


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
    from nndriver.cli import conformance_steps as steps
    from nndriver.tools.conformance.cases import covering_sample
    from nndriver.tools.conformance.report import Report
    from nndriver.tools.conformance.runs import runs_of
    from nndriver.tools.conformance.workers import Workers

    runs, wanted, unwanted = (
        run or list(Run),
        steps.operations(operation),
        steps.operations(without),
    )
    with common.working("Reading the cases"):
        cases = [
            case
            for case in steps.matching(folder, match)
            if (not wanted or case.operations & wanted)
            and not case.operations & unwanted
            and runs_of(case, runs)
        ]
    require(cases, "no case is left by the filters")
    cases = covering_sample(cases) if sample else cases
    if junit is not None:
        steps.write(junit, "")  # A bad path shows now, and no stale report outlives a failure.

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
        steps.write(junit, report.to_junit())
    if as_json:
        common.print_json(report.to_json())
    else:
        steps.print_report(report)
    if not report.passed:
        raise typer.Exit(1)
