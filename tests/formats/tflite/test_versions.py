"""An operator that is newer than the importer is never computed by older rules."""

import pytest
from ai_edge_litert.interpreter import Interpreter

import nndriver
from nndriver.formats.tflite.converters import CONVERTERS
from nndriver.formats.tflite.reader import TfliteFile
from nndriver.formats.tflite.versions import newest_version
from nndriver.formats.tflite.writer import TfliteWriter
from tests.formats.tflite import stateful
from tests.formats.tflite import test_narrow_weights as narrow
from tests.support.models import refused
from tests.support.nets import built


def at_version(content, name, version):
    writer, file = TfliteWriter(), TfliteFile(content)
    writer.root = file.root
    for operator in (each for subgraph in file.root.subgraphs for each in subgraph.operators):
        if file.operator_name(operator) == name:
            file.root.operatorCodes[operator.opcodeIndex].version = version
    return writer.to_bytes()


def doubling():
    return built(lambda n: n.binary("ADD", x := n.input((3,)), x))


def test_the_newest_known_version_is_computed(reference):
    content, inputs = doubling()
    prepared = reference.prepare(nndriver.Model.from_tflite(at_version(content, "ADD", 6)))
    assert prepared.execute(inputs)[0].tolist() == (2 * inputs[0]).tolist()


@pytest.mark.parametrize("compute", ["reference", "litert", "reference,litert"])
def test_a_newer_one_is_left_to_litert_which_may_refuse_it(compute):
    model = nndriver.Model.from_tflite(at_version(doubling()[0], "ADD", 99))
    with refused("ADD version 99", "GENERAL_FAILURE"):
        nndriver.open(compute).prepare(model)


def test_no_pattern_takes_a_newer_one():
    content = narrow.built(narrow.fully_connected, narrow.Form("INT8"))[0]
    model = nndriver.Model.from_tflite(at_version(content, "FULLY_CONNECTED", 99))
    assert [each.type for each in model.main.operations] == ["tflite:FULLY_CONNECTED version 99"]


@pytest.mark.parametrize("name", ["IF", "VAR_HANDLE", "READ_VARIABLE"])
def test_newer_control_flow_or_state_is_refused(name):
    with refused("can neither be split"):
        nndriver.Model.from_tflite(at_version(built(stateful.branch)[0], name, 2))


def test_litert_has_each_version_that_we_claim():
    writer = TfliteWriter()
    writer.set_boundary([tensor := writer.tensor([1])], [tensor])
    for name in CONVERTERS:
        if newest_version(name) > 1:
            writer._code(name, newest_version(name))
    assert Interpreter(model_content=writer.to_bytes()).get_input_details()
