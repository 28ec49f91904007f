"""In a graph that is taken apart, LiteRT gets weights as narrow as the file has them."""

import numpy as np
import pytest

import nndriver
from nndriver.graph.decompositions import weight_only as fallbacks
from nndriver_litert import weight_only
from tests.formats.tflite import test_narrow_weights as forms
from tests.formats.tflite.test_narrow_weights import FORMS, Form, built
from tests.support.models import assert_agree, refused

NARROW_PRODUCTS = [
    *(Form(kind, by) for kind in ("INT8", "INT4") for by in ("tensor", "channel")),
    Form("INT4", "block"),
]


@pytest.fixture
def widenings(monkeypatch):
    calls, widen = [], fallbacks.widen
    monkeypatch.setattr(fallbacks, "widen", lambda *given: calls.append(1) or widen(*given))
    monkeypatch.setattr(weight_only, "_LEAST_ROUNDING_WEIGHTS", 0)
    return calls


def run(device, use, form):
    content, inputs, expected = built(use, form)
    return device.prepare(nndriver.Model.from_tflite(content)).execute(inputs)[0], expected


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_dynamic_range_product(litert, widenings, form):
    output, expected = run(litert, forms.fully_connected, form)
    assert bool(widenings) == (form not in NARROW_PRODUCTS)
    assert np.linalg.norm(output - expected) < (1e-5 if widenings else 0.02) * np.linalg.norm(
        expected
    )


def test_a_product_that_the_file_computes_in_float_stays_so(litert, widenings):
    output, expected = run(litert, forms.dequantized_layer, Form("INT8"))
    assert_agree([output], [expected])


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("use", [forms.lookup, forms.gather])
def test_a_lookup(litert, widenings, use, form):
    output, expected = run(litert, use, form)
    assert_agree([output], [expected])
    assert bool(widenings) == ("FLOAT" in form.kind or form.depth == 7)


@pytest.mark.parametrize("index", [-1, 6])
def test_an_index_out_of_range_fails_the_run(litert, index):
    prepared = litert.prepare(nndriver.Model.from_tflite(built(forms.lookup, Form("INT4"))[0]))
    with refused("GATHER"):
        prepared.execute([np.int32([0, index, 0])])
