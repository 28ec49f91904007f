"""Android's cases and the runs derived from them, over gRPC."""

from itertools import groupby

import pytest

from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.tools.conformance.cases import covering_sample, load_cases
from nndriver.tools.conformance.runs import Outcome, check_case
from tests.shared.data import DATA

OPENCL_MAY_DECLINE = {
    *("BOX_WITH_NMS_LIMIT", "GENERATE_PROPOSALS", "DETECTION_POSTPROCESSING"),
    *("HEATMAP_MAX_KEYPOINT", "HASHTABLE_LOOKUP", "LSH_PROJECTION", "RANDOM_MULTINOMIAL"),
}

CASES = load_cases(DATA / "conformance")
FOR_OPENCL = [case for case in CASES if not case.operations & OPENCL_MAY_DECLINE]
BEYOND_OPENCL = [case for case in CASES if case.operations & OPENCL_MAY_DECLINE]


def by_spec(cases):
    specs = {spec: list(members) for spec, members in groupby(cases, lambda case: case.spec)}
    return pytest.mark.parametrize("cases", specs.values(), ids=specs)


def not_passed(device, cases):
    results = (result for case in cases for result in check_case(device, case))
    return [result for result in results if result.outcome is not Outcome.PASSED]


def test_the_corpus_is_whole():
    assert (len(CASES), len(FOR_OPENCL)) == (9104, 8644)
    assert {name for case in CASES for name in case.operations} == HAL_OPERATION_CODES.keys()


def test_the_sample_covers_every_operation_and_type():
    def forms(cases):
        return {form for case in cases for form in case.forms}

    assert forms(covering_sample(FOR_OPENCL)) == forms(FOR_OPENCL)


@by_spec(CASES)
def test_reference(service, cases):
    assert not_passed(service("reference"), cases) == []


@by_spec(covering_sample(FOR_OPENCL))
def test_opencl(service, cases):
    assert not_passed(service("opencl"), cases) == []


@by_spec(covering_sample(BEYOND_OPENCL))
def test_opencl_beside_the_reference(service, cases):
    """Among these are the tensors that turn out empty, which all come from box selection."""
    assert not_passed(service("opencl,reference"), cases) == []


@by_spec(covering_sample(CASES))
def test_litert_is_right_or_declines(service, cases):
    assert not_passed(service("litert,reference"), cases) == []
