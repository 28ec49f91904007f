"""Outputs that a LiteRT kernel writes in part, or not at all, never show what memory held."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nndriver
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.converters import CONVERTERS
from tests.support.models import noise, refused
from tests.support.nets import BOOL, FLOAT, INT32, built

STORED = np.arange(-6, 6, dtype=np.int8).reshape(3, 4)
DETECTION = "custom:TFLite_Detection_PostProcess"


@pytest.fixture(params=["litert", "reference,litert", "taken apart"])
def device(request, litert):
    return litert if request.param == "taken apart" else nndriver.open(request.param)


def prepare(device, build):
    content, inputs = built(build)
    return device.prepare(nndriver.Model.from_tflite(content)), inputs


def text_constant(n):
    """As an output, it keeps the file from being taken apart."""
    word = n.tensor((1,), (np.object_, 0, 0))
    n.writer.subgraph.tensors[word].buffer = len(n.writer.root.buffers)
    n.writer.root.buffers.append(schema.BufferT(data=[*np.int32([1, 12, 13]).tobytes(), 65]))
    return word


def shaped(n, tensor, shape):
    n.writer.subgraph.tensors[tensor].shape = list(shape)
    return tensor


def zero_point_per_row(n):
    weights = n.constant(STORED, (np.int8, [0.5, 0.25, 2], 0))
    n.writer.subgraph.tensors[weights].quantization.zeroPoint = [5, -7, 0]
    return shaped(n, n.op("DEQUANTIZE", weights, to=FLOAT), STORED.shape)


def dequantized(kind):
    return lambda n: shaped(n, n.op("DEQUANTIZE", n.constant(STORED, kind), to=FLOAT), (3, 4))


CONSTANTS = {
    "per row": (zero_point_per_row, (STORED - [[5], [-7], [0]]) * [[0.5], [0.25], [2]]),
    "int8": (dequantized((np.int8, 0.5, 1)), (STORED - 1) / 2),
    "float16": (dequantized((np.float16, 0, 0)), STORED),
    "sum": (lambda n: n.binary("ADD", 1.0 * STORED, 1.0 * STORED), 2 * STORED),
    "opaque": (lambda n: n.opaque_round(STORED + 0.25), STORED),
    "stored": (lambda n: n.constant(1.0 * STORED), STORED),
}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", CONSTANTS)
def test_what_is_computed_from_constants_alone(device, name, whole):
    constant, expected = CONSTANTS[name]

    def build(n):
        x = n.input((3, 4))
        constant(n)  # Nothing reads this one.
        outputs = [constant(n), n.binary("MUL", x, constant(n)), n.op("SHAPE", x, **shape), x]
        return outputs + [text_constant(n)] * whole

    shape = {"to": INT32, "table": "Shape", "outType": schema.TensorType.INT32}
    prepared, _ = prepare(device, build)
    for seed in range(3):
        outputs = prepared.execute([x := noise((3, 4), seed=seed)])
        for output, wanted in zip(outputs, [expected, x * expected, [3, 4], x], strict=False):
            np.testing.assert_allclose(output, wanted, 1e-6)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", CONSTANTS)
def test_a_branch_that_is_computed_from_constants_alone(device, name, whole):
    constant, expected = CONSTANTS[name]

    def branch(inner):
        inner.input((3, 4))
        return constant(inner)

    def build(n):
        flag, x = n.input((1,), BOOL), n.input((3, 4))
        other = n.subgraph(lambda inner: inner.op("NEG", inner.input((3, 4))))
        options = {"thenSubgraphIndex": n.subgraph(branch), "elseSubgraphIndex": other}
        return [n.op("IF", flag, x, to=FLOAT, table="If", **options)] + [text_constant(n)] * whole

    prepared, (_, x) = prepare(device, build)
    for flag in (True, False, True, True):
        output = prepared.execute([np.array([flag]), x])[0]
        np.testing.assert_allclose(output, expected if flag else -x, 1e-6)


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("form", ["modelled", "opaque", "whole"])
def test_box_selection_is_zero_past_its_count(device, monkeypatch, form, per_class):
    def build(n, whole=False):
        anchors = [[10.0 * each, 0, 1, 1] for each in range(8)]
        # The tensors before the selection are dead by then, so their memory is free for reuse.
        boxes = n.op("NEG", n.opaque_round(n.op("ABS", n.input((1, 8, 4)))))
        found = n.op(DETECTION, boxes, n.input((1, 8, 2)), anchors, count=4)
        options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 2}
        options |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.5}
        options |= {"use_regular_nms": per_class} | {f"{name}_scale": 5.0 for name in "yxhw"}
        n.last.customOptions = list(flexbuffers.Dumps(options))
        return [n.op("NEG", found[0]), *found[1:]] + [text_constant(n)] * whole

    judge, (boxes, _) = prepare(nndriver.open("reference,litert"), build)
    if form == "opaque":
        monkeypatch.delitem(CONVERTERS, DETECTION)
    prepared, _ = prepare(device, lambda n: build(n, form == "whole"))
    for count in (2, 6, 1, 0):
        scores = np.zeros((1, 8, 2), np.float32)
        scores[0, :count, 1] = np.linspace(0.9, 0.6, count)
        outputs = prepared.execute([boxes, scores])
        assert outputs[3] == count
        for output, wanted in zip(outputs[:3], judge.execute([boxes, scores]), strict=False):
            np.testing.assert_allclose(output, wanted, 1e-5)
            assert not output[0, count:].any()


def test_suppression_is_zero_past_its_count(device):
    def build(n):
        boxes = [[2.0 * each, 0, 2.0 * each + 1, 1] for each in range(4)]
        kinds = [INT32, FLOAT, INT32]
        return n.op("NON_MAX_SUPPRESSION_V5", boxes, n.input((4,)), 4, 0.5, 0.5, 0.0, to=kinds)

    prepared, _ = prepare(device, build)
    assert prepared.execute([np.float32([1, 2, 3, 4])])[0].tolist() == [3, 2, 1, 0]
    outputs = prepared.execute([np.float32([0, 0, 3, 0])])
    assert [each.tolist() for each in outputs] == [[2, 0, 0, 0], [3, 0, 0, 0], 1]


def test_an_output_that_nothing_writes(device):
    with pytest.raises(nndriver.DriverError):
        prepared, inputs = prepare(device, lambda n: [n.op("NEG", n.input((4,))), n.tensor((4,))])
        prepared.execute(inputs)


def test_a_tensor_that_is_read_before_it_is_written():
    def build(n):
        x = n.input((1, 4))
        bias = n.op("RESHAPE", x, [4])
        output = n.op("FULLY_CONNECTED", x, noise((4, 4)), bias, table="FullyConnected")
        n.writer.subgraph.operators.reverse()
        return output

    with refused("operator 0 reads tensor 2 before it is written"):
        nndriver.Model.from_tflite(built(build)[0])
