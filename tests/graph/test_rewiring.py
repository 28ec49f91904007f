"""Outputs that are fed back become variables, and outputs that nobody wants are not computed."""

import numpy as np
import pytest

import nndriver
from nndriver.graph.rewiring import rewired
from nndriver.model.operation_types import OPAQUE_PREFIX
from nndriver.model.wiring import Wiring
from tests.formats.tflite.stateful import accumulator
from tests.support.decoders import ROW, sign, summing
from tests.support.models import F32, Builder, assert_agree, refused
from tests.support.nets import FLOAT, INT8, INT32, built


@pytest.fixture(params=["reference", "opencl", "litert", "whole"])
def device(request):
    if request.param == "whole":
        return nndriver.open("litert")
    return request.getfixturevalue(request.param)


def signed(build, inputs, outputs):
    def whole(n):
        n.end_subgraph(results := build(n))
        sign(n, {"run": (0, inputs, outputs)})
        return results

    return nndriver.Model.from_tflite(built(whole)[0])


def test_equal_names_are_carried_across_signatures(device):
    step = device.prepare(summing(), feedback=True)
    assert (len(step.inputs), len(step.outputs)) == (1, 2)
    stream = step.stream()
    assert_agree(stream.execute([ROW]), [-ROW, ROW + 1])
    fill = device.prepare(summing("fill"), feedback=True).stream(sharing=stream)
    assert fill.execute([ROW]) == []
    assert_agree(stream.execute([ROW]), [-12 * ROW, 3 * ROW + 1])
    assert_agree(step.execute([ROW]), [-ROW, ROW + 1])
    stream.reset(keep_resources=True)
    assert_agree(stream.execute([ROW]), [-ROW, ROW + 1])


def test_a_mapping_chooses_the_pairs(device):
    stream = device.prepare(summing(), feedback={"z": "total"}, outputs=["y"]).stream()
    assert_agree(stream.execute([ROW, ROW]), [-ROW])
    assert_agree(stream.execute([ROW, ROW]), [-(4 * ROW + 1)])


def test_an_output_can_be_both_fed_back_and_returned(device):
    stream = device.prepare(summing(), feedback=True, outputs=["total", "y"]).stream()
    for count in (1, 2):
        assert_agree(outputs := stream.execute([ROW]), [count * ROW, -count * ROW])
        outputs[0].fill(99)


def test_an_opaque_operator_is_no_obstacle():
    model = summing(last="MATRIX_DIAG")
    assert any(each.type.startswith(OPAQUE_PREFIX) for each in model.main.operations)
    stream = nndriver.open("reference,litert").prepare(model, feedback=True).stream()
    assert_agree(stream.execute([ROW])[:1], [ROW * np.eye(ROW.size, dtype=ROW.dtype)[None]])
    assert_agree(stream.execute([-2 * ROW])[:1], [-ROW * np.eye(ROW.size, dtype=ROW.dtype)[None]])


def test_what_no_output_needs_is_not_computed(reference):
    prepared = reference.prepare(summing(), outputs=["y"])
    assert len(prepared.placement) == 2
    assert_agree(prepared.execute([ROW, ROW, ROW]), [-2 * ROW])


def test_a_model_s_own_variables_stay(reference):
    def build(n):
        return [accumulator(n), n.binary("ADD", n.input((2,)), [1.0])]

    model = signed(build, ["amount", "count"], ["total", "count"])
    stream = reference.prepare(model, feedback=True, outputs=["count", "total"]).stream()
    for count in range(3):
        wanted = [np.float32([count + 1] * 2), np.float32([count, 2 * count])]
        assert_agree(stream.execute([np.float32([1, 2])]), wanted)


def test_quantized_state_starts_at_its_zero_point(reference):
    def build(n):
        old = n.input((2,), INT8)
        return [n.binary("ADD", old, old), n.op("DEQUANTIZE", old, to=FLOAT)]

    prepared = reference.prepare(signed(build, ["s"], ["s", "y"]), feedback=True)
    assert_agree(prepared.stream().execute([]), [np.zeros(2, np.float32)])


def test_an_operation_list_goes_by_its_operands_names(reference):
    builder = Builder()
    new = builder.op("ADD", builder.input([2], F32, name="old"), builder.constant([1.0]), 0)
    builder.operands[new]["name"] = "new"
    stream = reference.prepare(
        builder.model(new), feedback={"new": "old"}, outputs=["new"]
    ).stream()
    assert [stream.execute([])[0][0] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("batch_first", [True, False])
def test_each_row_of_a_batch_has_its_own_state(reference, batch_first):
    if batch_first:
        prepared = reference.prepare(nndriver.with_batch(summing(), 2), feedback=True)
    else:
        prepared = reference.prepare(nndriver.with_batch(rewired(summing(), Wiring(True)), 2))
    stream, rows = prepared.stream(), np.concatenate([ROW, 5 * ROW])
    stream.execute([rows])
    assert_agree(stream.execute([rows]), [-2 * rows, 3 * rows + 1])


def unlike(n):
    a, b = n.input((2,)), n.input((3,), INT32)
    c = n.op("QUANTIZE", n.input((2,), INT8), to=(np.int8, 0.5, 0))
    return [n.op("CAST", b, to=FLOAT), n.op("CAST", a, to=INT32), c]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feedback": True}, "no output has the name, shape and type of an input: output 'c' is"),
        ({"feedback": {"a": "a"}}, r"'a' is TENSOR_FLOAT32 \[3\], but input 'a' .* \[2\]"),
        ({"feedback": {"b": "a"}}, "'b' is TENSOR_INT32 .*, but input 'a' is TENSOR_FLOAT32"),
        ({"feedback": {"c": "c"}}, "scale 0.5 and zero point 0, but"),
        ({"feedback": {"d": "a"}}, "feedback: there is no output 'd'; there are 'a', 'b', 'c'"),
        ({"feedback": {"a": "d"}}, "there is no input 'd'"),
        ({"feedback": ["a"]}, "feedback must be"),
        ({"feedback": {"a": 0}}, "0 is not a name"),
        ({"outputs": "a"}, "a list of names"),
        ({"outputs": ["d"]}, "outputs: there is no output 'd'"),
        ({"outputs": ["a", "a"]}, "listed twice"),
        ({"outputs": []}, "would compute nothing"),
    ],
)
def test_bad_options_are_refused(reference, options, message):
    with refused(message):
        reference.prepare(signed(unlike, "abc", "abc"), **options)


def test_two_outputs_cannot_feed_one_input(reference):
    with refused("two outputs feed the input 'total'"):
        reference.prepare(summing(), feedback={"y": "total", "z": "total"})
