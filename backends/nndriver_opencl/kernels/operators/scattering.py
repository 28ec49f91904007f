"""Scatters, segments and WHERE, with no atomics: every run combines elements in their own order.

A key is a target in its high half, and the number of an update in its low half. Once the keys are
sorted, each output element finds its updates by bisection.
"""

import numpy as np

from nndriver.backend.contract import INDEX_OUT_OF_RANGE
from nndriver.graph.builder import constant
from nndriver.graph.decompositions import fallback
from nndriver.graph.decompositions.generators import segment_identity
from nndriver.graph.ir import Node, Tensor
from nndriver.operators.attributes import RunningSum
from nndriver.operators.scattering import BAD_SEGMENTS
from nndriver_opencl.kernels.arithmetic import wrapping
from nndriver_opencl.kernels.operators.routines import Expansion
from nndriver_opencl.kernels.syntax import ceil_div, coordinates, literal, value_type

_CHUNK = 64


def _combination(node: Node, data: Tensor) -> str:
    """Of the total `a` and an update `b`. As in LiteRT, the extremes pass over NaN."""
    if node.op.endswith(("MAX", "MIN")):
        return f"b {'>' if node.op.endswith('MAX') else '<'} a ? b : a"
    if data.dtype == np.bool_:
        return "a || b"
    return wrapping(data, "a", "*" if node.op.endswith("PROD") else "+", "b")


def scatter(node: Node) -> list[Node]:
    """SEGMENT_SUM has a row for each row of its input, and the number in use as another output."""
    build, output, is_sorted = Expansion(node), node.outputs[0], node.op == "SEGMENT_SUM"
    if node.op == "SCATTER_ND":
        indexes, data = node.inputs
        extents = output.shape[: indexes.shape[-1]]
    else:
        (data, indexes), extents = node.inputs, output.shape[:1]
    count = indexes.size // len(extents)
    keys = build.routine(
        "TARGET_KEYS",
        count,
        np.int64,
        (count,),
        {"indexes": indexes},
        extents=extents,
        is_sorted=is_sorted,
        skips_negative=node.op.startswith("UNSORTED"),
        cause=BAD_SEGMENTS if is_sorted else INDEX_OUT_OF_RANGE,
    )
    plain = constant(0, data.dtype)
    result = build.routine(
        "FOLD_UPDATES",
        output.size,
        output.dtype,
        output.shape,
        {"keys": keys if is_sorted else build.sorted(keys), "updates": data},
        kind=value_type(plain),
        identity=literal(plain, segment_identity(node)),
        combination=_combination(node, plain),
    )
    if not is_sorted:
        return build.finish(result)
    return build.finish(result, build.apply("ADD", build.take(indexes, 0, range(count)[-1:]), 1))


def where(node: Node) -> list[Node]:
    """It has a row for each element of its input, and the number in use as another output."""
    build, condition = Expansion(node), node.inputs[0]
    chunks, inputs = ceil_div(condition.size, _CHUNK), {"condition": condition}
    counts = build.routine("COUNT_NONZERO", chunks, np.int32, (chunks,), inputs, chunk=_CHUNK)
    ends = build.add("CUMSUM", [counts], counts, counts.shape, RunningSum(0, False, False))
    build.nodes += fallback(build.nodes.pop())
    rows = build.routine(
        "LIST_NONZERO",
        chunks,
        np.int64,
        node.outputs[0].shape,
        inputs | {"ends": ends},
        chunk=_CHUNK,
        position=coordinates("at", condition.shape),
    )
    return build.finish(rows, build.take(ends, 0, range(chunks)[-1:]))
