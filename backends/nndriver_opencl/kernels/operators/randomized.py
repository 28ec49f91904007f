"""Hashing and sampling."""

import numpy as np

from nndriver.graph import draws
from nndriver.graph.ir import Node
from nndriver.operators.attributes import Projection
from nndriver_opencl.kernels.operators.routines import Expansion

_TO_BITS = {"float32": "as_uint", "float16": "to_half"}


def project(node: Node) -> list[Node]:
    build, (seeds, data, weights), output = Expansion(node), node.inputs, node.output
    signatures = build.routine(
        "PROJECT",
        output.size,
        np.int32,
        output.shape,
        {"seeds": seeds, "data": data, "weights": weights},
        bits=seeds.size // output.size,
        offsets=node.attributes_as(Projection).offsets,
        to_bits=_TO_BITS.get(data.dtype.name, ""),
    )
    return build.finish(signatures)


def multinomial(node: Node) -> list[Node]:
    """It has one more input: a number that is new in each run, and stands in for seeds of 0."""
    build, (logits, seeds, entropy), output = Expansion(node), node.inputs, node.output
    inputs = {"logits": logits}
    totals = build.routine(
        "SUM_SHARES", logits.shape[0], np.int64, logits.shape, inputs, cause=draws.NO_CLASS
    )
    inputs = {"totals": totals, "seeds": seeds, "entropy": entropy}
    generator = {"STEP": draws.STEP, "ROUNDS": draws.ROUNDS}
    return build.finish(
        build.routine(
            "DRAW_CLASSES", output.size, np.int32, output.shape, inputs, generator=generator
        )
    )
