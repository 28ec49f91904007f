"""Models that grow in one way each. A function takes a size and gives a .tflite file."""

from itertools import cycle, islice, pairwise

import numpy as np

from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.v1 import model_pb2


def _finished(writer, inputs, outputs):
    writer.set_boundary(inputs, outputs)
    return writer.to_bytes()


def _op(writer, name, inputs, shape, table=None, dtype=np.float32, **options):
    writer.operator(name, inputs, [result := writer.tensor(shape, dtype)], table, **options)
    return result


def _dense(writer, x, depth, width, random):
    weights = writer.constant(random.random((width, depth), np.float32) / depth)
    bias = writer.constant(random.random(width, np.float32))
    return _op(writer, "FULLY_CONNECTED", [x, weights, bias], [1, width], "FullyConnected")


def chain(size):
    writer = TfliteWriter()
    x = first = writer.tensor([64])
    for name in islice(cycle(("NEG", "ABS")), size):
        x = _op(writer, name, [x], [64])
    return _finished(writer, [first], [x])


def fan(size):
    """Each operation has an input and an output of its own, and one more joins them all."""
    writer = TfliteWriter()
    shared, *inputs = (writer.tensor([16]) for _ in range(size + 1))
    outputs = [_op(writer, "MUL", [each, shared], [16], "Mul") for each in inputs]
    joined = _op(writer, "CONCATENATION", outputs, [16 * size], "Concatenation")
    return _finished(writer, [shared, *inputs], [*outputs, joined])


def layers(size):
    """Each has its own weights."""
    writer, random = TfliteWriter(), np.random.default_rng(0)
    x = first = writer.tensor([1, 16])
    for depth, width in pairwise(islice(cycle((16, 24, 32)), size + 1)):
        x = _dense(writer, x, depth, width, random)
    return _finished(writer, [first], [x])


def subgraphs(size):
    """Loops of one turn, one after another, each with subgraphs of its own."""
    writer = TfliteWriter()
    main, first = writer.subgraph, writer.tensor([1])
    x = first
    for _ in range(size // 4):
        number = len(writer.root.subgraphs)
        writer.begin_subgraph()
        given, zero = writer.tensor([1]), writer.constant(np.float32([0]))
        writer.set_boundary([given], [_op(writer, "GREATER", [given, zero], [1], dtype=bool)])
        writer.begin_subgraph()
        writer.set_boundary([given := writer.tensor([1])], [_op(writer, "NEG", [given], [1])])
        writer.subgraph = main
        callees = {"condSubgraphIndex": number, "bodySubgraphIndex": number + 1}
        x = _op(writer, "ABS", [_op(writer, "WHILE", [x], [1], "While", **callees)], [1])
    return _finished(writer, [first], [x])


def weights(size):
    """8 KiB for each unit of size."""
    writer = TfliteWriter()
    x = writer.tensor([1, 1024])
    return _finished(writer, [x], [_dense(writer, x, 1024, 2 * size, np.random.default_rng(0))])


def image(size):
    """An input of 4 KiB for each unit of size."""
    writer, shape = TfliteWriter(), [1, size, 128, 8]
    x = writer.tensor(shape)
    kernel, bias = (writer.constant(np.ones(each, np.float32)) for each in ((8, 3, 3, 8), 8))
    result = _op(writer, "CONV_2D", [x, kernel, bias], shape, "Conv2D", strideW=1, strideH=1)
    return _finished(writer, [x], [result])


def steps(size):
    """A recurrent layer, whose steps are unrolled into five operations each."""
    writer, shape = TfliteWriter(), [1, size // 5, 16]
    x, state = writer.tensor(shape), writer.tensor([1, 16])
    writer.subgraph.tensors[state].isVariable = True
    stored = [writer.constant(np.full(each, 0.01, np.float32)) for each in ((16, 16), (16, 16), 16)]
    name, table = "UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN"
    return _finished(writer, [x], [_op(writer, name, [x, *stored, state], shape, table)])


def nest(depth):
    """Each branch calls the next, and the innermost negates."""
    writer = TfliteWriter()
    for level in range(depth + 2):
        if level:
            writer.begin_subgraph()
        inputs = [writer.tensor([1], bool), writer.tensor([1])]
        callees = {"thenSubgraphIndex": level + 1, "elseSubgraphIndex": depth + 1}
        if level < depth:
            result = _op(writer, "IF", [inputs[0], *inputs], [1], "If", **callees)
        else:
            result = _op(writer, "NEG", inputs[1:], [1])
        writer.set_boundary(inputs, [result])
    return writer.to_bytes()


SHAPES = {each.__name__: each for each in (chain, fan, layers, subgraphs, steps, weights, image)}


def as_operation_list(model):
    """An imported file's operations. Its variables become inputs and outputs."""
    message = model_pb2.OperationList(extended=True)
    for subgraph in (model.main, *model.referenced):
        part = message.main if subgraph is model.main else message.referenced.add()
        part.inputs.extend(subgraph.inputs)
        part.outputs.extend(subgraph.outputs)
        for each in subgraph.operations:
            part.operations.add(type=each.type, inputs=each.inputs, outputs=each.outputs)
        for each in subgraph.operands:
            operand = part.operands.add(type=each.type.name, lifetime=each.lifetime.name)
            operand.scale, operand.zero_point, operand.data = (
                each.scale,
                each.zero_point,
                bytes(each.data),
            )
            if each.shape is not None and each.type.is_tensor:
                operand.shape.CopyFrom(model_pb2.Shape(extents=each.shape))
            if each.channels:
                operand.channel_quant.scales.extend(each.channels.scales)
                operand.channel_quant.channel_dim = each.channels.axis
    return message
