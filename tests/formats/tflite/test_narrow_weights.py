"""Every way that a file stores narrow weights, against float arithmetic on the same weights."""

from dataclasses import dataclass

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import nndriver
from nndriver.engine.device import LocalDevice
from nndriver.formats.tflite import schema, writer
from nndriver.graph.decompositions.registry import FALLBACKS
from tests.support.backends import Picky
from tests.support.litert import run_litert
from tests.support.models import assert_agree, noise, refused
from tests.support.nets import FLOAT, INT32, Handle, Net

BITS = {"INT8": 8, "UINT8": 8, "INT4": 4, "UINT4": 4, "INT2": 2}


@dataclass(frozen=True)
class Form:
    kind: str
    by: str = "channel"
    zero_points: bool = False
    depth: int = 64
    block: int = 32

    def __str__(self):
        return "-".join(map(str, vars(self).values()))

    def write(self, n, transposed=False):
        """Adds the constant. Gives it, and the [6, depth] matrix that it stands for."""
        shape = (6, self.depth)
        if self.kind in BITS:
            bits, random = BITS[self.kind], np.random.default_rng(0)
            low = 0 if self.kind.startswith("U") else -(2 ** (bits - 1))
            stored = random.integers(low, low + 2**bits, shape)
            grid = {"tensor": (1, 1), "channel": (6, 1), "block": (6, self.depth // self.block)}[
                self.by
            ]
            scales = (random.uniform(0.5, 1.5, grid) / 2**bits).astype(np.float16)
            zeros = random.integers(low, low + 2**bits, grid) * self.zero_points
            spread = [each.repeat(self.depth // grid[1], 1) for each in (zeros, scales)]
            real = (stored - spread[0]) * spread[1].astype(np.float64)
            fields = (stored.T if transposed else stored).reshape(-1, 1) >> np.arange(bits) & 1
            data = np.packbits(fields.astype(np.uint8), bitorder="little")
        elif self.kind == "FLOAT16":
            real = noise(shape, np.float16)
            data = real.T if transposed else real
        else:
            halves = (noise(shape).view(np.uint32) >> 16).astype(np.uint16)
            real = (halves.astype(np.uint32) << 16).view(np.float32)
            data = halves.T if transposed else halves
        tensor = schema.TensorT(shape=shape[:: -1 if transposed else 1], name="weights")
        tensor.type = getattr(schema.TensorType, self.kind)
        if self.kind in BITS and self.by == "block":
            blocks = schema.BlockwiseQuantizationT(n.writer.constant(scales), -1, self.block)
            if self.zero_points:
                blocks.zeroPoints = n.writer.constant(zeros.astype(np.int32))
            kind = schema.QuantizationDetails.BlockwiseQuantization
            tensor.quantization = schema.QuantizationParametersT(detailsType=kind, details=blocks)
        elif self.kind in BITS:
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales.ravel().tolist(),
                zeroPoint=zeros.ravel().tolist(),
                quantizedDimension=int(transposed),
            )
        return Handle(n.writer.adopt_tensor(tensor, data.tobytes())), real.astype(np.float64)


FORMS = [
    *(Form(kind, by) for kind in ("INT8", "INT4", "INT2") for by in ("tensor", "channel", "block")),
    *(Form("INT8", by, zero_points=True) for by in ("tensor", "channel")),
    *(
        Form(kind, by, zero_points=True)
        for kind in ("INT4", "UINT4")
        for by in ("channel", "block")
    ),
    Form("INT4", "block", block=16),
    Form("INT4", depth=7),
    Form("INT2", depth=7),
    Form("FLOAT16"),
    Form("BFLOAT16"),
]


def widened(n, weights, form):
    return n.op("CAST" if form.kind == "BFLOAT16" else "DEQUANTIZE", weights, to=FLOAT)


def fully_connected(n, form, through=lambda n, weights, form: weights):
    x, (weights, real), bias = n.input((2, 3, form.depth)), form.write(n), noise((6,))
    options = {"table": "FullyConnected", "keepNumDims": True, "fusedActivationFunction": 1}
    result = n.op("FULLY_CONNECTED", x, through(n, weights, form), bias, **options)
    return result, np.maximum(n.arrays[0] @ real.T + bias, 0)


def dequantized_layer(n, form):
    return fully_connected(n, form, widened)


def matmul(n, form):
    by_block = form.by == "block"  # Blocks lie along the last axis.
    x, (weights, real) = n.input((2, 3, form.depth)), form.write(n, transposed=not by_block)
    return n.op("BATCH_MATMUL", x, weights, table="BatchMatMul", adjY=by_block), n.arrays[
        0
    ] @ real.T


def lookup(n, form):
    indexes, (weights, real) = n.input((3,), INT32, [5, 0, 3]), form.write(n)
    return n.op("EMBEDDING_LOOKUP", indexes, weights, to=FLOAT), real[[5, 0, 3]]


def gather(n, form):
    indexes, (weights, real) = n.input((1, 2), INT32, [4, 1]), form.write(n)
    return n.op("GATHER", widened(n, weights, form), indexes, table="Gather"), real[None, [4, 1]]


USES = [fully_connected, dequantized_layer, matmul, lookup, gather]


def built(use, form):
    net = Net()
    result, expected = use(net, form)
    return net.to_bytes(result), net.arrays, expected.astype(np.float32)


def types_of(model):
    return [operation.type for operation in model.main.operations]


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("use", USES)
def test_each_form_is_one_weight_only_operation(reference, use, form):
    content, inputs, expected = built(use, form)
    model = nndriver.Model.from_tflite(content)
    kind = "GATHER" if use in (lookup, gather) else "FULLY_CONNECTED"
    assert types_of(model) == [f"WEIGHT_ONLY_{kind}"]
    for device in (reference, LocalDevice({"apart": Picky(refuses=FALLBACKS)})):
        assert_agree(device.prepare(model).execute(inputs), [expected])


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("use", USES)
def test_litert_runs_whole_only_what_it_reads_alike(use, form):
    content, inputs, expected = built(use, form)
    (output,) = nndriver.open("litert").prepare(nndriver.Model.from_tflite(content)).execute(inputs)
    # It may round the data to 8 bits.
    assert np.linalg.norm(output - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "form", [Form("INT8"), Form("INT4"), Form("INT2"), Form("INT4", "block")], ids=str
)
def test_the_layouts_are_litert_s(form):
    content, inputs, expected = built(lookup, form)
    assert_agree(run_litert(content, inputs, OpResolverType.BUILTIN), [expected])


@pytest.mark.parametrize("form", [Form("INT4", "block"), Form("INT8"), Form("BFLOAT16")], ids=str)
def test_weights_after_the_flatbuffer_stay_views(reference, monkeypatch, form):
    monkeypatch.setattr(writer, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(writer, "_LEAST_APPENDED_BYTES", 1)
    net = Net()
    result, expected = fully_connected(net, form)
    net.end_subgraph(result)
    content = net.writer.to_content()
    model = nndriver.Model.from_tflite(content)
    weights = model.main.operands[model.main.operations[0].inputs[1]].value()
    assert np.shares_memory(weights, np.frombuffer(content, np.uint8))
    assert_agree(reference.prepare(model).execute(net.arrays), [np.float32(expected)])


@pytest.mark.parametrize("form", [Form("INT2", "block"), Form("INT8"), Form("BFLOAT16")], ids=str)
@pytest.mark.parametrize("reader", ["ADD", "GATHER"])
def test_weights_that_something_needs_in_float_are_widened(reference, form, reader):
    net = Net()
    weights, real = form.write(net)
    wide = widened(net, weights, form)
    if reader == "ADD":
        result, expected = net.binary("ADD", wide, net.input((1,), values=[2])), real + 2
    else:
        columns = net.input((1,), INT32, [9])
        result, expected = net.op("GATHER", wide, columns, table="Gather", axis=1), real[:, [9]]
    model = nndriver.Model.from_tflite(net.to_bytes(result))
    assert_agree(reference.prepare(model).execute(net.arrays), [np.float32(expected)])


def test_a_layer_with_a_scheme_of_its_own_is_left_to_litert():
    net = Net()
    result, _ = fully_connected(net, Form("INT8"))
    net.last.builtinOptions.quantSpec = [1]
    assert types_of(nndriver.Model.from_tflite(net.to_bytes(result))) == ["tflite:FULLY_CONNECTED"]


@pytest.mark.parametrize("use", [matmul, gather])
def test_rows_of_a_batch(reference, use):
    content, (x,), expected = built(use, Form("INT4", "block"))
    shapes = [(1, *x.shape[1:])]
    model = nndriver.with_batch(
        nndriver.Model.from_tflite(content, input_shapes=shapes), 2 * len(x)
    )
    outputs = reference.prepare(model).execute([np.concatenate([x, x[::-1]])])
    assert_agree(outputs, [np.concatenate([expected, expected[::-1]])])


def test_an_index_out_of_range_fails_the_run(reference):
    prepared = reference.prepare(nndriver.Model.from_tflite(built(lookup, Form("INT4"))[0]))
    with refused("an index is out of range"):
        prepared.execute([np.int32([0, 6, 0])])


def test_weights_that_are_cut_short():
    net = Net()
    result, _ = lookup(net, Form("INT4"))
    net.writer.root.buffers[1].data = net.writer.root.buffers[1].data[:-1]
    with refused("needs 192 bytes of data, but has 191"):
        nndriver.Model.from_tflite(net.to_bytes(result))
