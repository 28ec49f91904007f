"""The filters and the report of `nndriver conformance`."""

import re
from collections import Counter
from pathlib import Path

from nndriver.cli import common
from nndriver.errors import invalid
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.operators import OPERATORS
from nndriver.tools.conformance.cases import Case, load_cases
from nndriver.tools.conformance.report import Report
from nndriver.tools.conformance.runs import Outcome

_LISTED_FAILURES = 50
_LISTED_REFUSALS = 10


def operations(options: list[str] | None) -> set[str]:
    names = {name.strip().upper() for option in options or () for name in option.split(",")}
    for name in sorted(names - HAL_OPERATION_CODES.keys() - OPERATORS.keys()):
        raise invalid(f"unknown operation {name!r}")
    return names


def matching(folder: Path, expression: str) -> list[Case]:
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise invalid(f"--match is not a regular expression: {error}") from None
    return [case for case in load_cases(folder) if pattern.search(case.path)]


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise invalid(f"cannot write {path}: {error.strerror}") from None


def print_report(report: Report) -> None:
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
