"""In a graph that is taken apart, LiteRT gets weights as narrow as the file has them."""

import numpy as np
import pytest

import nndriver
from nndriver.backend.discovery import start_backends
from nndriver.graph.decompositions import weight_only as fallbacks
from nndriver.tools.verify import Verifier
from nndriver_litert import weight_only
from nndriver_litert.exporter import Exporter
from tests.backends.litert.test_large_weights import dense
from tests.formats.tflite import test_narrow_weights as forms
from tests.formats.tflite.test_narrow_weights import FORMS, Form, built
from tests.support.graphs import from_net
from tests.support.models import assert_agree, noise, refused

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


@pytest.mark.parametrize("is_broken", [False, True])
def test_verify_allows_for_the_rounding_and_no_more(widenings, monkeypatch, is_broken):
    """An outlier that no output depends on makes the steps coarse for all the other data."""
    weights, x = noise((64, 256), np.int8) // 2, noise((1, 256))
    weights[:, 0], x[0, 0] = 0, 40
    model = from_net(lambda n: dense(n, n.input((1, 256)), n.constant(weights, (np.int8, 0.01, 0))))
    if is_broken:
        write = Exporter.narrow_matrix
        monkeypatch.setattr(
            Exporter, "narrow_matrix", lambda *given: write(*given[:-1], 1.3 * given[-1])
        )
    backends = map(start_backends, ("litert", "reference"))
    check = next(Verifier(model, *backends, [x]).checks(lambda items, _: items))
    assert (check.stage, check.passed) == ("operation", not is_broken) and check.error > 0.02
