"""Small files with explicit state, laid out as converters write a decoder."""

import numpy as np

import nndriver
from nndriver.formats.tflite import schema
from tests.support.nets import FLOAT, built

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
