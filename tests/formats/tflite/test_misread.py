"""Files that LiteRT gets wrong give the formula's answer, also on `litert`."""

import numpy as np
import pytest

import nndriver
from tests.support.models import noise, refused
from tests.support.nets import BOOL, FLOAT, INT32, INT64, built

PLAIN_INT8, HALF = (np.int8, 0, 0), (np.float16, 0, 0)
TABLE = noise((3, 2, 2)).astype(np.float16)


def sliced(begin, end, stride, **options):
    def build(n):
        data = n.input((5,), INT32, range(5))
        return n.op(
            "STRIDED_SLICE", data, [begin], [end], [stride], table="StridedSlice", **options
        )

    return build


def quantized(name, first, second, to):
    def build(n):
        inputs = (n.input((1,), (np.int8, scale, 0), [value]) for value, scale in (first, second))
        return n.binary(name, *inputs, to=(np.int8, to, 0))

    return build


def rank_in_branch(n):
    body = n.subgraph(lambda inner: inner.op("RANK", inner.input((2, 3)), to=INT32))
    inputs = n.input((1,), BOOL), n.input((2, 3))
    return n.op("IF", *inputs, to=INT32, table="If", thenSubgraphIndex=body, elseSubgraphIndex=body)


def fibonacci(n):
    def arguments(n):
        return n.input((), INT32), n.input((), INT32)

    def body(n):
        latest, previous = arguments(n)
        return [n.binary("ADD", latest, previous), latest]

    condition = n.subgraph(lambda inner: inner.op("LESS", arguments(inner)[0], 10, to=BOOL))
    options = {"condSubgraphIndex": condition, "bodySubgraphIndex": n.subgraph(body)}
    given = n.input((), INT32, 1), n.input((), INT32, 1)
    return n.op("WHILE", *given, to=[INT32, INT32], table="While", **options)[1]


CASES = {
    "int64 permutation": (
        lambda n: n.op("TRANSPOSE", n.input((1, 2), INT32, [3, 4]), n.constant([0, 1], INT64)),
        [[3, 4]],
    ),
    "transposed scalar": (lambda n: n.op("TRANSPOSE", n.input((), INT32, 7), np.int32([])), 7),
    "offset past the end": (sliced(3, 4, 1, offset=True), [3, 4]),
    "offset before the start": (sliced(0, -1, 1, offset=True), []),
    "shrunk backwards": (sliced(3, 0, -1, shrinkAxisMask=1), 3),
    "selection of one element": (
        lambda n: n.op(
            "SELECT", n.input((), BOOL, True), *(n.input((1,), INT32, x) for x in (3, 4)), to=INT32
        ),
        [3],
    ),
    "unequal scales": (quantized("MAXIMUM", (10, 1.0), (20, 0.25), 1.0), [10]),
    "int16 comparison": (
        lambda n: n.binary(
            "LESS", *(n.input((1,), (np.int16, s, 0), [x]) for x, s in ((9, 0.1), (5, 1))), to=BOOL
        ),
        [True],
    ),
    "tiny quotient": (quantized("DIV", (-17, 0.0078), (-2, 5.57), 0.049), [0]),
    "plain bytes": (lambda n: n.binary("MUL", x := n.input((1,), PLAIN_INT8, [-3]), x), [9]),
    "log softmax of a scalar": (lambda n: n.op("LOG_SOFTMAX", n.input(())), 0),
    "spectrum of one column": (
        lambda n: n.op(
            "IMAG",
            n.op("RFFT2D", n.input((2, 2), FLOAT, [1, 9, 2, 9]), [4, 1], to=(np.complex64, 0, 0)),
            to=FLOAT,
        ),
        [[0], [-2], [0], [2]],
    ),
    "reciprocal root of a stored 0": (lambda n: n.op("RSQRT", [0.0, 4.0]), [np.inf, 0.5]),
    "rank in a branch": (rank_in_branch, 2),
    "loop that keeps its last state": (fibonacci, 8),
    "float16 filter": (
        lambda n: n.op(
            "CONV_2D",
            *(n.input((1, 1, 1, 2), FLOAT, [2, 3]), n.constant([[[[0.5, 4]]]], HALF), [1.0]),
            **{"table": "Conv2D", "strideW": 1, "strideH": 1},
        ),
        [[[[14]]]],
    ),
    "float16 table": (
        lambda n: n.op(
            "EMBEDDING_LOOKUP",
            n.input((1,), INT32, [2]),
            n.constant(TABLE, HALF),
            to=FLOAT,
        ),
        TABLE[2:].tolist(),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("compute", ["reference", "litert"])
def test_the_answer(compute, name):
    build, wanted = CASES[name]
    content, inputs = built(build)
    model = nndriver.Model.from_tflite(content)
    assert model.whole_file is None
    assert nndriver.open(compute).prepare(model).execute(inputs)[0].tolist() == wanted


@pytest.mark.parametrize(("entries", "new_axes"), [(1, 0), (2, 1)])
def test_an_opaque_slice_that_would_read_past_its_ends_is_refused(entries, new_axes):
    def build(n):
        data = n.tensor((2, 3), (np.object_, 0, 0))
        n.inputs.append(data)
        options = {"table": "StridedSlice", "offset": True, "newAxisMask": new_axes}
        return n.op("STRIDED_SLICE", data, *[[1] * entries] * 3, **options)

    with refused("an end for every axis"):
        nndriver.Model.from_tflite(built(build)[0])
