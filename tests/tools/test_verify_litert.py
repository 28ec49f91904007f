"""`verify` against LiteRT, with faults that the reference shares."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import nndriver
from nndriver import limits
from nndriver.cli import app
from nndriver.formats.tflite.converters import CONVERTERS
from nndriver.tools.verify import compare_with_litert, decisions
from nndriver.tools.verify.litert_process import LiteRTProcess, NoAnswer
from tests.support.litert import run_litert
from tests.support.models import noise
from tests.support.nets import FLOAT, INT8, INT32, INT64, built


def negated(n):
    return n.op("NEG", n.input((1, 6)))


@pytest.fixture
def verify(tmp_path):
    def run(build, *options):
        (path := tmp_path / "net.tflite").write_bytes(built(build)[0])
        return CliRunner().invoke(app, ["verify", str(path), "-c", "reference,litert", *options])

    return run


def compared(build, change):
    """The check of LiteRT's own output, after `change`."""
    content, inputs = built(build)
    outputs = [change(run_litert(content, inputs)[0])]
    (check,) = compare_with_litert(nndriver.Model.from_tflite(content), inputs, outputs).checks
    return check


def test_a_fault_of_the_importer_is_found(verify, monkeypatch):
    assert "No departure from LiteRT" in verify(negated).stdout
    monkeypatch.setitem(CONVERTERS, "NEG", lambda source: source.emit("ABS", source.inputs()))
    result = verify(negated)
    assert result.exit_code == 1
    assert "No departure from the reference" in result.stdout
    assert "the top class is 5, and LiteRT's is 3" in result.stdout
    assert "the output of operation 0 (ABS) departs from LiteRT on reference" in result.stdout
    report = json.loads(verify(negated, "--json").stdout)
    assert not report["passed"]
    assert (report["departure"]["stage"], report["departure"]["operation"]) == ("litert", 0)
    assert report["litert"]["checks"][0]["error"] == pytest.approx(2)


@pytest.mark.parametrize(("factor", "passes"), [(1.00005, True), (1.0002, False), (np.nan, False)])
def test_the_bound_of_floats(factor, passes):
    assert compared(negated, lambda x: x * np.float32(factor)).passed is passes


@pytest.mark.parametrize("steps", [3, 4])
def test_a_dequantized_output_is_measured_in_steps(steps):
    check = compared(
        lambda n: n.op("DEQUANTIZE", n.input((9,), INT8), to=FLOAT),
        lambda x: x + np.float32(steps * INT8[1]),
    )
    assert (check.measure, check.error, check.passed) == ("steps", steps, steps == 3)


def test_another_shape_or_one_wrong_integer_is_a_departure():
    assert not compared(negated, np.ravel).passed
    one = np.arange(99, dtype=np.int32) == 7
    assert not compared(lambda n: n.op("NEG", n.input((99,), INT32)), lambda x: x + one).passed


def test_an_output_that_xnnpack_never_writes_does_not_widen_the_bound():
    def stored(n):
        return n.op("DEQUANTIZE", n.constant(noise((4, 8), np.int8), INT8), to=FLOAT)

    assert compared(stored, np.copy).passed
    assert not compared(stored, np.zeros_like).passed


def test_a_file_that_litert_cannot_run_is_said_to_be_unjudged(verify):
    result = verify(lambda n: n.op("FLOOR_DIV", n.input((3,), INT64), n.constant(7, INT64)))
    assert result.exit_code == 0
    assert "Not compared with LiteRT" in result.stdout


def test_a_crash_or_a_hang_costs_only_that_run():
    def endless(n):
        def always(inner):
            value = inner.input((1,))
            return inner.op("EQUAL", value, value, to=(np.bool_, 0, 0))

        callees = {
            "condSubgraphIndex": n.subgraph(always),
            "bodySubgraphIndex": n.subgraph(lambda inner: inner.op("NEG", inner.input((1,)))),
        }
        return n.op("WHILE", n.input((1,)), table="While", **callees)

    crashing = built(lambda n: n.binary("ADD", x := n.input((2,), INT8), x, to=(np.int8, 1e-12, 0)))
    with LiteRTProcess() as litert:
        with pytest.raises(NoAnswer, match="crashes"):
            litert.run(*crashing, "reference")
        impatient = replace(limits.active, run_seconds=0.2)
        with limits.applied(impatient), pytest.raises(NoAnswer, match="run_seconds"):
            litert.run(*built(endless), "reference")
        content, inputs = built(negated)
        assert np.array_equal(litert.run(content, inputs, "XNNPACK")[0], -inputs[0])


def found(*rows, count=None):
    labels, scores, lefts = np.float32(rows).T
    boxes = np.float32([[0, left, 1, left + 0.2] for left in lefts])
    return decisions.detections([boxes[None], labels[None], scores[None], np.float32([count or 9])])


def test_detections_are_matched_in_any_order_and_weak_ones_may_differ():
    ours = found((1, 0.8, 0.1), (2, 0.81, 0.5), (3, 0.2, 0.1), (9, 0.9, 0.7), count=3)
    theirs = found((2, 0.8, 0.51), (1, 0.8, 0.1), (4, 0.2, 0.7))
    assert decisions.score_difference(ours, theirs) == pytest.approx(0.01, abs=1e-6)
    assert decisions.detection_changes(ours, theirs) == []


def test_a_detection_that_moves_or_weakens_is_a_change():
    ours, theirs = found((1, 0.8, 0.1), (2, 0.49, 0.5)), found((1, 0.8, 0.3), (2, 0.51, 0.5))
    assert decisions.score_difference(ours, theirs) == pytest.approx(0.8)
    assert decisions.detection_changes(ours, theirs) == [
        "class 1 at (0.00, 0.10, 1.00, 0.30) scores 0.80 here, and is not found in LiteRT",
        "class 1 at (0.00, 0.30, 1.00, 0.50) scores 0.80 in LiteRT, and is not found here",
        "class 2 at (0.00, 0.50, 1.00, 0.70) scores 0.51 in LiteRT, and 0.49 here",
    ]
