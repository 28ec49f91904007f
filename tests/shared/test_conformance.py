"""Android's cases and the runs derived from them, over gRPC."""

from itertools import groupby

import pytest

from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.tools.conformance.cases import covering_sample, load_cases
from nndriver.tools.conformance.runs import Outcome, check_case
from tests.shared.data import DATA

CASES = load_cases(DATA / "conformance")


def by_spec(cases):
    specs = {spec: list(members) for spec, members in groupby(cases, lambda case: case.spec)}
    return pytest.mark.parametrize("cases", specs.values(), ids=specs)


def not_passed(device, cases):
    results = (result for case in cases for result in check_case(device, case))
    return [result for result in results if result.outcome is not Outcome.PASSED]


def test_the_corpus_is_whole():
    assert len(CASES) == 9104
    assert {name for case in CASES for name in case.operations} == HAL_OPERATION_CODES.keys()


def test_the_sample_covers_every_operation_and_type():
    def forms(cases):
        return {form for case in cases for form in case.forms}

    assert forms(covering_sample(CASES)) == forms(CASES)


@by_spec(CASES)
def test_reference(service, cases):
    assert not_passed(service("reference"), cases) == []


@by_spec(covering_sample(CASES))
def test_opencl(service, cases):
    assert not_passed(service("opencl"), cases) == []


@by_spec(covering_sample(CASES))
def test_litert_is_right_or_declines(service, cases):
    assert not_passed(service("litert,reference"), cases) == []
