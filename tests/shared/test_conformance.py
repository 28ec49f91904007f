"""Android's cases, over gRPC."""

import os

import pytest

from nndriver.operators import OPERATORS
from tests.shared.data import DATA
from tests.support.conformance import check_case, load_cases, operators_of

FIRST_TEN = {
    *("NEG", "RSQRT", "SPACE_TO_DEPTH", "BATCH_TO_SPACE_ND", "ADD"),
    *("SUB", "DIV", "MAXIMUM", "MINIMUM", "POW"),
}
# PoCL needs most of a second to build a case, so by default the others are sampled.
OPENCL_STRIDE = int(os.environ.get("NNDRIVER_OPENCL_STRIDE", "23"))

CASES = [c for c in load_cases(DATA / "conformance") if operators_of(c) <= OPERATORS.keys()]
FIRST = [case for case in CASES if operators_of(case) <= FIRST_TEN]
OTHERS = [case for case in CASES if not operators_of(case) <= FIRST_TEN]


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["name"])


def test_the_corpus_is_whole():
    assert len(FIRST) == 577


@each_of(CASES)
def test_reference(service, case):
    check_case(service("reference"), case)


@each_of(FIRST + OTHERS[::OPENCL_STRIDE])
def test_opencl(service, case):
    check_case(service("opencl"), case)


@each_of(CASES[::7])
def test_litert_is_right_or_declines(service, case):
    check_case(service("litert,reference"), case)
