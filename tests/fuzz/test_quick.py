"""The first of `make fuzz`'s cases, and that the harness notices what it is there for."""

import sys
from collections import Counter
from random import Random

import pytest

from nndriver.errors import as_driver_error, invalid
from tests.fuzz import child
from tests.fuzz.harness import results

CASES = 800

STAND_IN = """
import os, sys, time
with os.fdopen(int(sys.argv[1]), "w", 1) as reports:
    for number in range(int(sys.argv[3]), int(sys.argv[4])):
        print('["kind"]', file=reports)
        os.abort() if number == 1 else time.sleep(600 * (number == 2))
        print('["result", ""]', file=reports)
"""


def test_mutations_give_only_results_or_clear_errors(opencl_backend):
    done = [*results(0, CASES)]
    assert [f"case {each.number}: {each.fault}" for each in done if each.fault] == []
    assert {each.kind for each in done} == {kind.__name__ for kind in child.KINDS}
    outcomes = Counter(each.outcome for each in done)
    assert outcomes["result"] > CASES / 10  # So they do reach the backends.
    assert all(
        outcomes[f"refused at {stage}"] for stage in ("load", "support", "prepare", "execute")
    )


def test_a_crash_and_a_hang_are_noticed():
    done = results(0, 4, child=(sys.executable, "-c", STAND_IN), seconds=3)
    assert [each.outcome for each in done] == ["result", "FAULT: crash", "FAULT: hang", "result"]


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (invalid("it is wrong"), "refused at load"),
        (IndexError("list index out of range"), "FAULT: unclear error"),
        (as_driver_error(IndexError("list index out of range")), "FAULT: unclear error"),
        (as_driver_error(MemoryError("8 GiB")), "FAULT: unclear error"),
    ],
)
def test_an_unclear_error_is_noticed(error, outcome):
    def kind(random, case):
        raise error

    assert child.run(kind, Random(), child.Case(None, stage="load"))[0] == outcome
