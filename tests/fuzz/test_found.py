"""One case of each kind of fault that mutations have found."""

import numpy as np
import pytest

import nndriver
from benchmarks.graph_shapes import as_operation_list
from nndriver.formats.tflite import schema
from tests.fuzz import seeds
from tests.support.models import assert_agree, refused
from tests.support.nets import INT8, INT32, built

FATAL_TO_LITERT = {
    "a huge scale": lambda n: n.binary(
        "ADD", n.input((4,), (np.int8, 3e38, 0)), n.input((4,), INT8), to=INT8
    ),
    "scales far apart": lambda n: n.op(
        "SQUARED_DIFFERENCE", n.input((4,), INT8), n.input((4,), (np.int8, 1e9, 0))
    ),
    "a tiny scale": lambda n: n.op("ELU", n.input((4,), INT8), to=(np.int8, 1e-45, -128)),
    "no axes": lambda n: n.op("REVERSE_V2", n.input((3, 4)), n.constant(np.zeros(0), INT32)),
}


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("name", FATAL_TO_LITERT)
def test_a_valid_model_that_litert_aborts_on_runs_all_the_same(reference, name, is_listed):
    content, inputs = built(FATAL_TO_LITERT[name])
    model = nndriver.Model.from_tflite(content)
    if is_listed:
        model = nndriver.Model.from_operation_list(as_operation_list(model))
    outputs = nndriver.open("litert,reference").prepare(model).execute(inputs)
    assert_agree(outputs, reference.prepare(model).execute(inputs))


def test_a_custom_operator_s_output_has_its_real_type():
    content, inputs = seeds.tflite("box selection")
    root = schema.ModelT.InitFromPackedBuf(content, 0)
    root.subgraphs[0].tensors[root.subgraphs[0].outputs[0]].type = schema.TensorType.UINT8
    device = nndriver.open("litert")
    wanted, outputs = (
        device.prepare(nndriver.Model.from_tflite(each)).execute(inputs)
        for each in (content, seeds.packed(root))
    )
    assert_agree([outputs[0][:, :2]], [wanted[0][:, :2]])  # The rows past the count are stale.


def test_a_key_that_is_not_unicode():
    with refused("not a valid operation list"):
        nndriver.Model.from_dict({"main": {"\ud800": 1}})
