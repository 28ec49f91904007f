"""`verify` on transformer layers, with inputs that let a fault show."""

import numpy as np
import pytest
from typer.testing import CliRunner

import nndriver
from nndriver.cli import app
from nndriver.tools.verify import Verifier, telling_inputs
from nndriver_reference import ReferenceBackend
from tests.formats.tflite import test_narrow_weights as narrow
from tests.graph.test_patterns import attention
from tests.support.backends import Picky
from tests.support.models import noise
from tests.support.nets import INT32, built

JUDGES = {"reference": ReferenceBackend()}


class SlightlyOff(Picky):
    """Its results are 0.1% too large in any graph that has the op."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def compile(self, graph):
        workload = super().compile(graph)
        if self.op in self.compiled[-1]:
            right = workload.profile

            def wrong(inputs):
                outputs, times = right(inputs)
                return [each * np.float32(1.001) for each in outputs], times

            workload.profile = wrong
        return workload


def first_departure(content, inputs, backend):
    verifier = Verifier(nndriver.Model.from_tflite(content), {"off": backend}, JUDGES, inputs)
    checks = verifier.checks(lambda steps, _: steps)
    return next((check.stage for check in checks if not check.passed), None)


def test_a_weight_only_layer_is_held_to_float32():
    content, inputs, _ = narrow.built(narrow.fully_connected, narrow.Form("INT8"))
    assert first_departure(content, inputs, Picky()) is None
    wrong = SlightlyOff("WEIGHT_ONLY_FULLY_CONNECTED")
    assert first_departure(content, inputs, wrong) == "operation"


def test_a_node_that_only_a_pattern_makes_is_checked_as_a_kernel():
    assert first_departure(*built(attention()), Picky()) is None
    assert first_departure(*built(attention()), SlightlyOff("ATTENTION")) == "kernel"


@pytest.mark.parametrize(("rows", "wanted"), [(9, [5, 6, 7]), (2, [1, 1, 1]), (1, [0, 0, 0])])
def test_indexes_are_as_varied_as_the_model_allows(rows, wanted):
    def lookup(n):
        return n.op("GATHER", n.constant(noise((rows, 2))), n.input((3,), INT32), table="Gather")

    model = nndriver.Model.from_tflite(built(lookup)[0])
    assert telling_inputs(model, JUDGES, [np.zeros(3, np.int32)])[0].tolist() == wanted


def test_outputs_that_are_all_nan_are_no_pass(tmp_path):
    path = tmp_path / "net.tflite"
    path.write_bytes(built(lambda n: n.binary("ADD", n.input((4,)), np.float32([np.nan])))[0])
    result = CliRunner().invoke(app, ["verify", str(path), "-c", "litert,reference"])
    assert "every output is NaN" in str(result.exception)
