"""Every builtin that the driver models, on every backend, against LiteRT's reference kernels."""

import numpy as np
import pytest

import nndriver
from nndriver.formats.tflite.converters import CONVERTERS
from nndriver.formats.tflite.reader import TfliteFile
from tests.formats.tflite.cases import CASES
from tests.support.nets import built, check_against_litert

TESTED_ELSEWHERE = ("LSTM", "RNN", "SVDF", "custom:", "DENSIFY", "POW", "LSH_PROJECTION")
TESTED_ELSEWHERE += ("STABLEHLO", "DILATE", "REDUCE_WINDOW")
NO_LITERT_FORM = {"L2_NORMALIZATION-int8", "L2_NORMALIZATION-uint8"}


@pytest.mark.parametrize("name", CASES)
def test_reference(reference, name):
    check_against_litert(reference, CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_opencl(opencl, reference, name):
    _, outputs = check_against_litert(opencl, CASES[name])
    for output, wanted in zip(
        outputs, check_against_litert(reference, CASES[name])[1], strict=True
    ):
        assert output.dtype.kind == "f" or np.array_equal(output, wanted)


@pytest.mark.parametrize("name", sorted(CASES.keys() - NO_LITERT_FORM))
def test_litert(litert, name):
    check_against_litert(litert, CASES[name])


@pytest.mark.parametrize("name", sorted(NO_LITERT_FORM))
def test_litert_runs_as_a_file_what_it_declines_as_nodes(litert, name):
    with pytest.raises(nndriver.DriverError, match="no backend can run it"):
        check_against_litert(litert, CASES[name])
    check_against_litert(nndriver.open("litert"), CASES[name])


def test_every_converter_has_a_case():
    covered = {op for case in CASES.values() for op in TfliteFile(built(case)[0]).operator_names()}
    assert not [n for n in CONVERTERS.keys() - covered if not any(e in n for e in TESTED_ELSEWHERE)]
