"""Graphs of transformer layers with seeded weights, and their comparison with the reference."""

from dataclasses import replace

import numpy as np

from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.ir import OMITTED, Graph, Tensor, Variable
from nndriver.graph.passes import simplify
from nndriver.model.narrow import Encoding
from nndriver.operators.attributes import Attention, NarrowWeights, Norm
from nndriver_reference import ReferenceBackend
from tests.backends.opencl.stateful_graphs import floats
from tests.support.models import assert_agree, noise, refused

WORDS, SPAN = 50, 130


def integers(*shape):
    return Tensor(np.dtype(np.int32), shape)


def graph_of(build, *inputs, half=False):
    n = NodeBuilder(0)
    outputs = build(n, *inputs)
    return Graph(inputs, tuple(n.nodes), tuple(outputs), half)


def check(backend, graph, inputs=None):
    """Gives the workload."""
    inputs = inputs or [noise(each.shape, seed=n) for n, each in enumerate(graph.inputs)]
    workload = backend.compile(graph)
    outputs, expected = workload.run(inputs), ReferenceBackend().compile(graph).run(inputs)
    if graph.allows_half:
        for output, wanted in zip(outputs, expected, strict=True):
            assert np.linalg.norm(output - wanted) < 2e-3 * np.linalg.norm(wanted)
    else:
        assert_agree(outputs, expected)
    return workload


class Matrix:
    """Narrow weights whose product keeps its input's magnitude."""

    def __init__(self, encoding, rows, depth, blocks=1, zeros=False, seed=0):
        self.rows, self.attributes = rows, NarrowWeights(encoding, depth)
        if encoding.is_float:
            real = noise((rows, depth), seed=seed) / np.float32(depth**0.5)
            stored = real.view(np.uint32) >> 16 if encoding is Encoding.BFLOAT16 else real
            self.operands = [constant(stored, encoding.dtype), OMITTED, OMITTED]
            return
        stored = noise((rows, encoding.columns(depth)), encoding.dtype, seed)
        scales = (2 + noise((rows, blocks), seed=seed) / 2) / 2**encoding.bits / depth**0.5
        kind = np.float16 if blocks > 1 else np.float32
        self.operands = [
            constant(stored, encoding.dtype),
            constant(scales, kind),
            constant(noise((rows, blocks), np.uint8) % 4, kind) if zeros else OMITTED,
        ]

    def times(self, n, x, bias=OMITTED):
        inputs, shape = [x, *self.operands, bias], (*x.shape[:-1], self.rows)
        return n.add("WEIGHT_ONLY_FULLY_CONNECTED", inputs, x, shape, self.attributes)

    def rows_at(self, n, indexes):
        inputs, shape = [indexes, *self.operands], (*indexes.shape, self.attributes.depth)
        return n.add("WEIGHT_ONLY_GATHER", inputs, floats(), shape, self.attributes)


def vector(length, seed=0):
    return constant(1 + noise((length,), seed=seed) / 4, np.float32)


def rms_norm(n, x, seed=0):
    return n.add("RMS_NORM", [x, vector(x.shape[-1], seed)], x, x.shape, Norm(1e-3))


def layer_norm(n, x):
    affine = vector(x.shape[-1]), vector(x.shape[-1], 1)
    return n.add("LAYER_NORM", [x, *affine], x, x.shape, Norm(1e-3))


def attention(n, q, k, v, mask=OMITTED, cap=0.0):
    shape = (*q.shape[:3], v.shape[3])
    return n.add("ATTENTION", [q, k, v, mask], q, shape, Attention(q.shape[3] ** -0.5, cap))


def update(n, operand, part, starts):
    return n.add("DYNAMIC_UPDATE_SLICE", [operand, part, starts], operand, operand.shape)


def _rotated(n, x, cosine, sine):
    low, high = n.take(x, 3, range(4)), n.take(x, 3, range(4, 8))
    first = n.apply("SUB", n.apply("MUL", low, cosine), n.apply("MUL", high, sine))
    second = n.apply("ADD", n.apply("MUL", high, cosine), n.apply("MUL", low, sine))
    return n.concatenate([first, second], 3)


def decoder(layers, length=1):
    """It takes tokens, their positions and its caches, and gives logits and the caches."""
    n, tokens, positions = NodeBuilder(0), integers(1, length), integers(length)
    olds, news = [floats(1, SPAN, 1, 8) for _ in range(2 * layers)], []
    table = Matrix(Encoding.INT8, WORDS, 96)
    x = table.rows_at(n, tokens)
    angles = n.apply("MUL", n.cast(n.reshape(positions, (1, -1, 1, 1)), np.float32), vector(4))
    turn = n.apply("COS", angles), n.apply("SIN", angles)
    causal = constant(np.where(np.tri(SPAN), 0, -np.inf), np.float32)
    mask = n.reshape(n.gather(causal, positions, 0), (1, 1, length, SPAN))
    first = n.take(positions, 0, range(1))
    starts = n.concatenate([constant([0], np.int32), first, constant([0, 0], np.int32)], 0)
    for layer in range(layers):

        def dense(x, rows, seed=0, layer=layer):
            return Matrix(Encoding.INT8, rows, x.shape[-1], seed=2 * layer + seed).times(n, x)

        heads = n.reshape(dense(rms_norm(n, x, layer), 32), (1, length, 4, 8))
        q, k, v = (n.take(heads, 2, each) for each in (range(2), range(2, 3), range(3, 4)))
        news.append(update(n, olds[2 * layer], _rotated(n, k, *turn), starts))
        news.append(update(n, olds[2 * layer + 1], v, starts))
        attended = attention(n, _rotated(n, q, *turn), *news[-2:], mask)
        x = n.apply("ADD", x, dense(n.reshape(attended, (1, length, 16)), 96))
        normal = rms_norm(n, x, layer + 9)
        gate = dense(normal, 48)
        gated = n.apply("MUL", gate, n.apply("LOGISTIC", gate))
        x = n.apply("ADD", x, dense(n.apply("MUL", gated, dense(normal, 48, 1)), 96))
    outputs = (table.times(n, rms_norm(n, x)), *news)
    graph = simplify(Graph((tokens, positions, *olds), tuple(n.nodes), outputs))
    return replace(graph, variables=tuple(map(Variable, olds, news)))


def assert_decodes(backend, graph, steps=(0, 70)):
    """Each step follows two that are refused, and must leave the caches alone."""
    workload, judge = backend.compile(graph), ReferenceBackend().compile(graph)
    caches = [noise(each.old.shape, seed=n) for n, each in enumerate(graph.variables)]
    held = [backend.device_tensor(each.dtype, each.shape) for each in caches]
    for tensor, cache in zip(held, caches, strict=True):
        tensor.write(cache)
    length = graph.inputs[1].size
    for position in steps:
        tokens = noise((1, length), np.uint8, position).astype(np.int32) % WORDS
        positions = np.arange(length, dtype=np.int32) + position
        for bad in ([tokens + WORDS, positions], [tokens, positions + SPAN]):
            with refused("out of range"):
                workload.run_on_device([*bad, *held], [None, *held])
        assert_agree([each.read() for each in held], caches)
        wanted, *caches = judge.run([tokens, positions, *caches])
        logits, *_ = workload.run_on_device([tokens, positions, *held], [None, *held])
        assert_agree([logits, *(each.read() for each in held)], [wanted, *caches])
    return workload
