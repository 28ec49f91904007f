"""Small files with explicit state, laid out as converters write a decoder."""

import numpy as np

import nndriver
from nndriver.formats.tflite import schema
from tests.support.models import noise
from tests.support.nets import FLOAT, INT32, built

ROW = np.float32([[1, 2, 3]])


def sign(n, signatures):
    """`signatures` gives each one's subgraph, and the names of its inputs and of its outputs."""

    def named(names, tensors):
        return [schema.TensorMapT(*each) for each in zip(names, tensors, strict=True)]

    graphs = n.writer.root.subgraphs
    n.writer.root.signatureDefs = [
        schema.SignatureDefT(
            named(inputs, graphs[index].inputs), named(outputs, graphs[index].outputs), key, index
        )
        for key, (index, inputs, outputs) in signatures.items()
    ]


def summing_file(width=3, last="NEG", ballast=0):
    """`step` adds x to `total`, and doubles `other` before it adds x. `fill` adds 10 x to `total`.

    `step` also gives y, which is `last` of the new total, and z, the new `other` plus 1.
    """

    def fill(n):
        x, total = n.input((1, width)), n.input((1, width))
        return n.binary("ADD", total, n.binary("MUL", x, [10.0]))

    def step(n):
        second = n.subgraph(fill)
        n.constant(np.ones(ballast, np.float32))
        total, x, other = (n.input((1, width)) for _ in range(3))
        total = n.binary("ADD", total, x)
        other = n.binary("ADD", n.binary("ADD", other, other), x)
        y = n.op(last, total, to=FLOAT)
        outputs = [other, y, total, n.binary("ADD", other, [1.0])]
        n.end_subgraph(outputs)
        names = ["total", "x", "other"], ["other", "y", "total", "z"]
        sign(n, {"step": (0, *names), "fill": (second, ["x", "total"], ["total"])})
        return outputs

    return built(step)[0]


def summing(signature="step", **options):
    return nndriver.Model.from_tflite(summing_file(**options), signature=signature)


CACHE, WORDS = 8, 5


def decoder_file(prefill=2):
    """The cache holds each token's embedding, and the logits mix it with the latest position.

    Past the cache's end, and for a token that is not under WORDS, a step is refused.
    """

    def updated(n, length):
        tokens, positions = n.input((1, length), INT32), n.input((length,), INT32)
        words = n.op("GATHER", noise((WORDS, 4)), tokens, to=FLOAT, table="Gather")
        first = n.op("RESHAPE", n.op("SLICE", positions, [0], [1]), np.int32([]))
        starts = n.op("PACK", 0, first, 0, to=INT32, table="Pack", valuesCount=3)
        return n.op("DYNAMIC_UPDATE_SLICE", n.input((1, CACHE, 4)), words, starts), positions

    def decode(n):
        second = n.subgraph(lambda inner: updated(inner, prefill)[0])
        cache, position = updated(n, 1)
        gains = n.op("GATHER", noise((CACHE, 4), seed=1), position, to=FLOAT, table="Gather")
        flat = n.op("RESHAPE", n.binary("MUL", cache, gains), [1, 4 * CACHE])
        weights = noise((WORDS, 4 * CACHE), seed=2)
        n.end_subgraph(outputs := [n.op("FULLY_CONNECTED", flat, weights, None), cache])
        inputs = ["tokens", "input_pos", "cache"]
        signatures = {"decode": (0, inputs, ["logits", "cache"])}
        sign(n, signatures | {f"prefill_{prefill}": (second, inputs, ["cache"])})
        return outputs

    return built(decode)[0]


def decoder(signature="decode"):
    return nndriver.Model.from_tflite(decoder_file(), signature=signature)


def token_at(token, position):
    return [np.int32([[token]]), np.int32([position])]
