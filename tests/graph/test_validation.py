"""Invalid models and files are refused with the cause."""

import json
import pickle

import numpy as np
import pytest

import nndriver
from tests.support.models import F16, I32, NONE, QU8, VALID, Builder, refused


def sum_then_relu():
    """Operands: 0 and 1 inputs, 2 activation, 3 sum, 4 output."""
    builder = Builder()
    total = builder.op("ADD", builder.input([2, 3]), builder.input([3]), NONE)
    return builder.document(builder.op("RELU", total))


def operand(index, **changes):
    return lambda main: main["operands"][index].update(changes)


def operation(position, **changes):
    return lambda main: main["operations"][position].update(changes)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda main: main["operations"].reverse(), "reads operand 3 before it is written"),
        (lambda main: main["operations"].pop(), "no operation writes operand 4"),
        (lambda main: main["operations"].clear(), "no operations"),
        (lambda main: main["inputs"].pop(), "operand 1 .* is not listed"),
        (lambda main: main["inputs"].append(0), "listed twice"),
        (lambda main: main["outputs"].append(9), "operand 9 does not exist"),
        (operand(0, type="TENSOR_FLOAT128"), "operand 0: unknown type 'TENSOR_FLOAT128'"),
        (operand(0, type="TENSOR_INT64"), "extended"),
        (operand(0, lifetime=None), '"lifetime" is missing'),
        (operand(0, dimensions=[-1]), "dimensions"),
        (operand(0, dimensions="2x3"), "dimensions"),
        (operand(0, dimensions=[2**16, 2**16, 3]), "4 GiB"),
        (operand(0, dimensions=[1, 1, 1, 2, 3]), "rank 5"),
        (operand(0, scale=0.5), "takes no scale"),
        (operand(0, zero_point=1), "takes no zero point"),
        (operand(0, type=QU8), "scale above 0"),
        (operand(0, type=QU8, scale=1.0, zero_point=256), "outside 0..255"),
        (operand(0, type=F16), r"operation 0 \(ADD\): it does not take \(TENSOR_FLOAT16"),
        (operand(1, dimensions=[4]), r"\[2, 3\] and \[4\] do not broadcast"),
        (operand(2, dimensions=[1]), "a scalar of type INT32 has dimensions"),
        (operand(2, type="FLOAT32"), r"input 2 \(activation\) cannot be operand 2"),
        (operand(2, data="AA=="), "needs 4 bytes of data, but has 1"),
        (operand(2, data="BwAAAA=="), "activation, operand 2: it must be one of"),
        (operand(2, lifetime="NO_VALUE"), "cannot be omitted"),
        (operand(3, dimensions=[3, 2]), r"declared as \[3, 2\], but comes out as \[2, 3\]"),
        (operation(0, type="FROB"), r"operation 0 \(FROB\): unknown operation type"),
        (operation(0, inputs=[0, 1]), "2 inputs, but takes 3"),
        (operation(0, inputs=[0, 7, 2]), "operand 7 does not exist"),
        (operation(0, outputs=[1]), "it writes operand 1, a SUBGRAPH_INPUT"),
        (operation(1, outputs=[3]), "already written"),
    ],
)
def test_invalid_model(reference, mutate, message):
    document = sum_then_relu()
    mutate(document["main"])
    for call in (reference.get_supported_operations, reference.prepare):
        with refused(message):
            call(nndriver.Model.from_dict(document))


def convolution(b, depth=3, bias=4, stride=1, side=5):
    image, weights = b.input([1, side, side, 3]), b.constant(np.ones((4, 3, 3, depth)))
    return b.op("CONV_2D", image, weights, b.constant(np.ones(bias)), VALID, stride, 1, NONE)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b: convolution(b, depth=2), "3 channels, but the filter takes 2"),
        (lambda b: convolution(b, bias=5), "4 output channels"),
        (lambda b: convolution(b, stride=0), "stride_width.* at least 1"),
        (lambda b: convolution(b, side=2), "window of 3 does not fit"),
        (lambda b: b.op("RESHAPE", b.input([6]), [4, -1]), "cannot be reshaped"),
        (lambda b: b.op("RESHAPE", b.input([6]), [-1, -1]), "one -1"),
        (lambda b: b.op("SOFTMAX", b.input([6]), 1.0, 1), "axis 1 is out of range"),
        (lambda b: b.op("SOFTMAX", b.input([6]), 0.0), "beta must be above 0"),
        (lambda b: b.op("SOFTMAX", b.input([6], F16), 1.0), "beta"),
        (lambda b: b.op("PAD", b.input([6]), [[1, -1]]), "not negative"),
        (lambda b: b.op("SPACE_TO_DEPTH", b.input([1, 4, 5, 1]), 2), "does not divide"),
        (lambda b: b.op("BATCH_TO_SPACE_ND", b.input([3, 1, 1, 1]), [2, 2]), "does not divide"),
        (lambda b: b.op("CONCATENATION", b.input([2, 3]), b.input([3, 3]), 1), "only on axis 1"),
        (lambda b: b.op("ADD", b.input([2], I32), b.input([2], I32), 1), "no fused activation"),
        (lambda b: b.op("LOGISTIC", b.input([2], QU8, 0.5)), "scale 1/256"),
        (lambda b: b.op("RELU", b.input([2], QU8, 0.5), to=(QU8, 1.0)), "must be the input's"),
        (lambda b: b.op("IDENTITY", b.input([2])), "extended"),
        (
            lambda b: b.op("MAX_POOL_2D", b.input([1, 2, 2, 1]), 2, 0, 0, 0, 1, 1, 2, 2, NONE),
            "wholly outside",
        ),
    ],
)
def test_invalid_operation(reference, build, message):
    builder = Builder()
    with refused(message):
        reference.prepare(builder.model(build(builder)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_operation_list_as_editors_save_it(reference, tmp_path, encoding):
    path = tmp_path / "net.txt"
    document = {**sum_then_relu(), "comment": "ünknown keys are ignored"}
    path.write_text(json.dumps(document, indent="\t", ensure_ascii=False), encoding, newline="\r\n")
    prepared = reference.prepare(nndriver.Model.load(path))
    (output,) = prepared.execute([np.ones((2, 3), np.float32), np.float32([-5, 0, 2])])
    assert output.tolist() == [[0, 1, 3]] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n", "neither a .tflite file nor a JSON operation list"),
        (b'{"main": {', "line 1 column 11"),
        (b"[1, 2]", 'the key "main"'),
        (b'{"main": 3}', "not a valid operation list"),
        (b'{"main": {}, "format_version": 2}', "format version 2"),
        (b"\xff\xff\xff\x7fTFL3", "truncated or damaged"),
    ],
)
def test_file_that_is_no_model(tmp_path, content, message):
    (tmp_path / "net").write_bytes(content)
    with refused(f"net: .*{message}"):
        nndriver.Model.load(tmp_path / "net")


def test_missing_file(tmp_path):
    with refused("No such file"):
        nndriver.Model.load(tmp_path / "absent.tflite")


def test_error_survives_a_process_pool():
    error = nndriver.DriverError(nndriver.ErrorStatus.GENERAL_FAILURE, "cause")
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.status, str(copy)) == (error.status, "cause")


def test_equal_operations_are_each_held_to_their_own_shapes_and_parameters(reference):
    b = Builder()
    wide, narrow = (b.op("NEG", b.input([2, size])) for size in (6, 4))
    results = [b.op("RESHAPE", x, shape) for x, shape in [(wide, [-1, 2]), (wide, [-1, 3])]]
    results.append(b.op("RESHAPE", narrow, [-1, 2]))
    prepared = reference.prepare(b.model(*results))
    assert [each.shape for each in prepared.outputs] == [(6, 2), (4, 3), (4, 2)]
    with refused(r"operation 5 \(RESHAPE\)"):
        reference.prepare(b.model(*results, b.op("RESHAPE", narrow, [-1, 3])))
