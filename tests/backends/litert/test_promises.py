"""What `litert` accepts before it knows the shapes, it must then compute, in any type and rank."""

import numpy as np
import pytest

import nndriver
from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.model.types import OperandType
from nndriver.operators import OPERATORS, elementwise, reduction
from nndriver.operators.attributes import Opaque
from nndriver.operators.declaration import PER_CHANNEL, Data
from nndriver_litert import LiteRTBackend
from nndriver_litert.sandbox import _Process
from tests.formats.tflite.stateful import branch, loop
from tests.support.litert import run_litert
from tests.support.models import I32, NONE, RELU6, SAME, VALID, Builder, assert_agree, noise
from tests.support.nets import INT32, built

DEEP = (2, 3, 2, 2, 3, 2, 2, 2)
IMAGE, MATRIX, INDEXES = (4, 4, 6, 3), (3, 4), (2, 1)
REDUCTIONS = [each.name for each in reduction.OPERATORS if each.name.startswith("REDUCE_")]

# The operator, and its inputs: a tuple is the shape of data, and anything else a parameter.
CALLS = [
    ("ADD", (2, 1, 2, 1, 3, 1, 2, 1), (3, 1, 2, 1, 2, 1, 2), NONE),
    ("LESS", (2, 1, 2, 1, 3, 1), (3, 1, 2, 1, 2)),
    ("SELECT", (2, 1, 2, 1, 3, 1), (3, 1, 2, 1, 2), (2,)),
    ("RELU6", DEEP),
    ("ABS", DEEP),
    ("TRANSPOSE", MATRIX, [1, 0]),
    ("TRANSPOSE", DEEP, [7, 2, 4, 0, 6, 1, 5, 3]),
    ("SLICE", MATRIX, [1, 1], [2, 2]),
    ("SLICE", DEEP, [1, 1, 0, 1, 0, 1, 0, 1], [1, 2, 2, 1, 2, 1, 2, 1]),
    ("REVERSE", DEEP, [0, 2, 3, 5, 6, 7]),
    ("PAD", MATRIX, [[1, 0], [0, 2]]),
    ("PAD_V2", DEEP, [[1, 0], [0, 1], [0, 0], [1, 1]] * 2, (1,)),
    ("PAD", (0, 2), [[1, 0], [0, 2]]),
    ("PAD", (2, 0, 1, 1, 1, 2), [[1, 0], [0, 2], [0, 0]] * 2),
    ("CONCATENATION", (0, 2), (3, 2), 0),
    *((name, (0, 3), [0], False) for name in ("REDUCE_SUM", "REDUCE_PROD", "REDUCE_MAX")),
    ("TILE", DEEP, [1, 2, 1, 1, 1, 1, 2, 1]),
    ("CONCATENATION", DEEP, DEEP, 4),
    ("GATHER", DEEP, 1, INDEXES),
    ("GATHER_ND", DEEP, INDEXES),
    ("SPACE_TO_DEPTH", IMAGE, 2),
    ("BATCH_TO_SPACE_ND", IMAGE, [2, 2]),
    ("BATCH_TO_SPACE_ND", (4, 3), [2], False, [[1, 0]]),
    ("BATCH_TO_SPACE_ND", (4, 2, 3, 2, 2), [2, 1, 2], False, [[1, 0], [0, 1], [0, 0]]),
    ("SPACE_TO_BATCH_ND", (2, 2, 3, 2, 2), [2, 1, 2], [[1, 1], [0, 1], [0, 0]]),
    ("RESIZE_BILINEAR", IMAGE, 6, 4),
    ("MAX_POOL_2D", IMAGE, SAME, 1, 1, 2, 2, RELU6),
    ("AVERAGE_POOL_2D", IMAGE, VALID, 1, 1, 2, 2, NONE),
    ("BATCH_MATMUL", (2, 3, 4), (2, 4, 5), False, False),
    ("L2_NORMALIZATION", MATRIX),
    ("SOFTMAX", DEEP, 1.0, 4),
    ("LEAKY_RELU", MATRIX, 0.5),
    ("ELU", MATRIX, 0.5),
    ("GELU", MATRIX, True),
    ("TOPK_V2", MATRIX, 2),
    ("MEAN", DEEP, [1, 3, 6], 1),
    *((name, DEEP, [1, 3, 6], False) for name in REDUCTIONS),
    *((name, DEEP, 4) for name in ("ARGMAX", "ARGMIN")),
    *(
        (each.name, *((MATRIX if isinstance(slot, Data) else NONE) for slot in each.signatures[0]))
        for each in elementwise.OPERATORS
        if each.name not in ("ELU", "LEAKY_RELU", "GELU")
    ),
]
OUTPUT_RANGES = {
    "SOFTMAX": (2**-8, 0),
    "LOGISTIC": (2**-8, 0),
    "TANH": (2**-7, 128),
    "L2_NORMALIZATION": (2**-7, 128),
}


def quantization(kind, scale=2**-4, unsigned_zero_point=0):
    if not kind.is_quantized:
        return (kind.name,)
    if not kind.is_asymmetric:
        return kind.name, scale if kind.dtype.itemsize == 1 else 2**-15
    return kind.name, scale, unsigned_zero_point + int(np.iinfo(kind.dtype).min)


def values(shape, dtype, seed):
    """Anything that is legal everywhere, so no zero and no negative real."""
    if shape == INDEXES:
        return np.array([[1], [0]], dtype)
    array = noise(shape, dtype, seed)
    if dtype.kind == "f":
        return np.abs(array) + dtype.type(0.5)
    return array if dtype.kind == "b" else array | 1


def late_model(name, arguments, row):
    builder, inputs, operands = Builder(extended=True), [], []
    for argument in arguments:
        if isinstance(argument, tuple):
            kind = row[min(len(inputs), len(row) - 1)]
            inputs.append(values(argument, kind.dtype, len(inputs)))
            argument = builder.input([0] * len(argument), *quantization(kind))
        elif isinstance(argument, float) and row[0].dtype == np.float16:
            argument = builder.constant(argument, "FLOAT16")
        operands.append(argument)
    kinds = row[1:] if name == "TOPK_V2" else row[-1:]
    first, *others = (quantization(kind, *OUTPUT_RANGES.get(name, ())) for kind in kinds)
    outputs = [builder.op(name, *operands, to=first)]
    for kind, *_ in others:
        outputs.append(builder.operand(kind, [], "TEMPORARY_VARIABLE"))
        builder.operations[-1]["outputs"].append(outputs[-1])
    return builder.model(*outputs), inputs


def rows_of(name):
    operator = OPERATORS[name]
    rows = dict.fromkeys(operator.types + operator.extended_types)
    return [row for row in rows if PER_CHANNEL not in row]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call[0]}-rank{len(call[1])}")
def test_a_late_promise_is_kept(litert, reference, call):
    name, *arguments = call
    for row in rows_of(name):
        model, inputs = late_model(name, arguments, row)
        if not all(litert.get_supported_operations(model)):
            assert name.startswith("SATURATING") or is_known_gap(name, row)
            continue
        assert_same(litert, reference, model, inputs, row)


def assert_same(litert, reference, model, inputs, row):
    judged = reference.prepare(model).execute(inputs)
    for output, wanted in zip(litert.prepare(model).execute(inputs), judged, strict=True):
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape), row
        if row[-1].is_quantized or wanted.dtype.kind == "f":
            bounds = (0, 1) if row[-1].is_quantized else (2e-3, 1e-3)
            np.testing.assert_allclose(1.0 * output, 1.0 * wanted, *bounds, err_msg=str(row))
        else:
            np.testing.assert_array_equal(output, wanted, err_msg=str(row))


@pytest.mark.parametrize(
    ("name", "data", "weights", "axis", "parameters"),
    [
        ("CONV_2D", IMAGE, (2, 3, 3, 3), 0, (SAME, 2, 2, NONE)),
        ("DEPTHWISE_CONV_2D", IMAGE, (1, 3, 3, 6), 3, (SAME, 1, 1, 2, NONE)),
        ("GROUPED_CONV_2D", IMAGE, (6, 2, 2, 1), 0, (VALID, 1, 1, 3, NONE, False)),
        ("TRANSPOSE_CONV_2D", IMAGE, (2, 3, 3, 3), 0, (1, 1, 1, 1, 2, 2, NONE, False)),
        ("FULLY_CONNECTED", MATRIX, (5, 4), 0, (NONE,)),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_late_layers(litert, reference, name, data, weights, axis, parameters, constant):
    operator, channels, scale = OPERATORS[name], weights[axis], 2**-7
    for row in operator.types + operator.extended_types:
        first, second, third, _ = row
        builder, source = Builder(extended=True), quantization(first)
        inputs = [values(data, first.dtype, 0), values(weights, second.dtype, 1)]
        inputs.append(np.arange(channels).astype(third.dtype))
        image, more = builder.input([0] * len(data), *source), {}
        kinds = [quantization(second, scale, 128), (third.name,)]
        if second is PER_CHANNEL:
            kinds[0] = (second.name,)
            more["channel_quant"] = {"scales": [scale] * channels, "channel_dim": axis}
        elif first.is_quantized:
            kinds[1] = third.name, source[1] * scale
        tensors = [
            builder.constant(array, *kind, **extra)
            if constant
            else builder.input(array.shape, *kind, **extra)
            for array, kind, extra in zip(inputs[1:], kinds, (more, {}), strict=True)
        ]
        result = quantization(first, 0.5, 128)
        model = builder.model(builder.op(name, image, *tensors, *parameters, to=result))
        assert_same(litert, reference, model, inputs[:1] if constant else inputs, row)


def is_known_gap(name, row):
    if name == "L2_NORMALIZATION":
        return row[0].is_quantized
    return name == "FLOOR_DIV" and row[0] is OperandType.TENSOR_INT64


def on_both(litert, reference, builder, output, inputs):
    model = builder.model(output)
    return [device.prepare(model).execute(inputs)[0].astype(int) for device in (litert, reference)]


def test_integer_division_by_zero_and_minus_one(litert, reference):
    numbers = np.array([-(2**31), -7, -1, 0, 1, 2, 2**31 - 1], np.int32)
    builder = Builder()
    output = builder.op("DIV", builder.input([0, 1], I32), builder.input([0], I32), NONE)
    np.testing.assert_array_equal(
        *on_both(litert, reference, builder, output, [numbers[:, None], numbers])
    )


def test_an_integer_product_in_several_pieces(litert, reference, monkeypatch):
    monkeypatch.setattr("nndriver_litert.layers._MAX_PRODUCTS", 40)
    inputs, builder = [noise((3, 7), np.int32), noise((7, 4), np.int32)], Builder()
    sources = (builder.input(each.shape, I32) for each in inputs)
    output = builder.op("BATCH_MATMUL", *sources, False, False)
    np.testing.assert_array_equal(*on_both(litert, reference, builder, output, inputs))


def test_uint16_keeps_its_zero_point_and_scale(litert, reference):
    kind, builder = "TENSOR_QUANT16_ASYMM", Builder(extended=True)
    padded = builder.op("PAD", builder.input([0], kind, 0.3, 30000), [[1, 2]])
    output = builder.op("CONCATENATION", padded, padded, 0, to=(kind, 0.2, 20000))
    found = on_both(litert, reference, builder, output, [noise((64,), np.uint16)])
    np.testing.assert_allclose(*found, atol=1)


@pytest.mark.parametrize(("build", "tries"), [(branch, True), (loop, False)])
def test_threads_are_chosen_by_trial_unless_the_file_can_loop(monkeypatch, build, tries):
    orders, load = [], _Process.load
    monkeypatch.setattr(
        _Process, "load", lambda *given: orders.append({**given[1]}) or load(*given)
    )
    content, arrays = built(build)
    inputs = tuple(Tensor(each.dtype, each.shape) for each in arrays)
    outputs = tuple(Tensor(each.dtype, each.shape) for each in run_litert(content, arrays))
    node = Node("OPAQUE", inputs, outputs, Opaque(content))
    LiteRTBackend().compile(Graph(inputs, (node,), outputs))
    assert [each["may_try"] for each in orders] == [tries]


def test_a_reshaped_tensor_is_not_overwritten_before_its_last_reader(litert, reference):
    def build(n):
        x = n.binary("ADD", n.op("NEG", n.input((5, 5), INT32, range(25))), 1)
        scaled = n.binary("MUL", n.op("RESHAPE", x, [25]), 3)
        return [n.op("NEG", scaled), n.op("ABS", x)]

    content, inputs = built(build)
    model = nndriver.Model.from_tflite(content)
    for first in (litert, nndriver.open("litert")):  # Taken apart, and free to run it whole.
        assert_agree(*(device.prepare(model).execute(inputs) for device in (first, reference)))


@pytest.mark.parametrize(
    "build",
    [
        lambda n: n.op("MEAN", n.input((0, 4)), [0], table="Reducer"),
        lambda n: n.op("SLICE", n.input((2, 4)), [0, 0], [0, 4]),
    ],
)
def test_a_file_with_nothing_to_compute_runs_in_no_sandbox(build, monkeypatch):
    content, inputs = built(build)
    prepared = nndriver.open("litert").prepare(nndriver.Model.from_tflite(content))
    monkeypatch.delattr(_Process, "call")
    (output,), (wanted,) = prepared.execute(inputs), run_litert(content, inputs)
    np.testing.assert_array_equal(output, wanted, strict=True)


@pytest.mark.parametrize("zero_point", [-42, 42])
def test_a_huge_value_saturates_when_a_constant_is_quantized(zero_point):
    def build(n):
        values = n.constant(np.float32([-np.inf, -1e30, 1e30, np.inf]))
        return [
            n.op("QUANTIZE", values, to=(np.int8, 0.02, zero_point)),
            n.op("NEG", n.input((1,))),
        ]

    content, inputs = built(build)
    prepared = nndriver.open("litert").prepare(nndriver.Model.from_tflite(content))
    assert prepared.execute(inputs)[0].tolist() == [-128, -128, 127, 127]
