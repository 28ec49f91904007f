"""Spelled-out norms and attention become single nodes, and what only resembles them does not."""

import numpy as np
import pytest

from nndriver.engine.device import LocalDevice
from nndriver.graph.decompositions.registry import FALLBACKS
from tests.support import transformers
from tests.support.backends import Picky
from tests.support.models import noise
from tests.support.nets import BOOL, FLOAT, check_against_litert
from tests.support.transformers import mean

CUBE, GAIN, BIAS = (5, 5, 5), noise((5,)), noise((5,), seed=1)
AS_WRITTEN = ["TRANSPOSE", "MUL", "TANH", "TRANSPOSE"]
LOWEST = np.finfo(np.float32).min


def inverse_deviation(n, x, means, axes=-1, keeps=True):
    variance = mean(n, n.op("SQUARED_DIFFERENCE", x, means), axes, keeps)
    return n.op("RSQRT", n.binary("ADD", variance, 0.25))


def torch_norm(n, stats=(5, 5, 1), offset=0.0):
    x = n.input(CUBE)
    means = mean(n, x, keeps=False)
    scale = inverse_deviation(n, x, n.op("RESHAPE", means, [5, 5, 1]), keeps=False)
    shift = n.binary("SUB", n.constant(offset), n.binary("MUL", scale, means))
    scaled = n.binary("MUL", x, n.op("RESHAPE", scale, [5, 5, 1]))
    return n.binary("ADD", scaled, n.op("RESHAPE", shift, list(stats)))


def affine(n, x, gain=GAIN):
    return n.binary("ADD", n.binary("MUL", x, gain), BIAS)


def also_plain(n):
    plain = torch_norm(n)
    return [plain, affine(n, plain)]


def keras_norm(n, axes=-1):
    x = n.input(CUBE)
    means = mean(n, x, axes)
    scale = n.binary("MUL", inverse_deviation(n, x, means, axes), GAIN)
    shift = n.binary("SUB", n.constant(BIAS), n.binary("MUL", means, scale))
    return n.binary("ADD", n.binary("MUL", x, scale), shift)


def textbook_norm(n, keeps=True, divisor=5.0):
    x = n.input(CUBE)
    centred = n.binary("SUB", x, mean(n, x, keeps=keeps))
    total = n.op("SUM", n.op("SQUARE", centred), [2], table="Reducer", keepDims=True)
    variance = n.binary("ADD", n.binary("DIV", total, divisor), 0.25)
    return n.binary("DIV", centred, n.op("SQRT", variance))


def flax_norm(n, floor=lambda n, x: n.binary("MAXIMUM", x, 0.0), other_axis=-1):
    x = n.input(CUBE)
    means = mean(n, x)
    squared = n.op("SQUARE", mean(n, x, other_axis) if other_axis != -1 else means)
    variance = floor(n, n.binary("SUB", mean(n, n.op("SQUARE", x)), squared))
    scale = n.binary("MUL", n.op("RSQRT", n.binary("ADD", variance, 2.0)), GAIN)
    return n.binary("ADD", n.binary("MUL", n.binary("SUB", x, means), scale), BIAS)


def uncentred(n):
    x = n.input(CUBE)
    return n.binary("MUL", x, inverse_deviation(n, x, mean(n, x)))


def attention(shape=(2, 4, 4, 6, 2, 4), mask=(2, 1, 4, 4), **options):
    def build(n):
        q, k, v, *given = map(n.input, transformers.attention_shapes(shape, mask))
        return transformers.attention(n, q, k, v, given[0] if mask else None, shape, **options)

    return build


def plain_attention(n, leading=(3,), mask=None, bias=None, keeps_shares=False):
    q, k, v = (n.input((*leading, 4, 4)) for _ in range(3))
    scores = n.binary("DIV", n.op("BATCH_MATMUL", q, k, table="BatchMatMul", adjY=True), 2.0)
    scores = scores if bias is None else n.binary("ADD", scores, bias)
    scores = scores if mask is None else n.binary("ADD", n.constant(mask), scores)
    shares = n.op("SOFTMAX", scores, table="Softmax", beta=1.0)
    result = n.op("BATCH_MATMUL", shares, v, table="BatchMatMul")
    return [result, shares] if keeps_shares else result


def selected_attention(n, filler=LOWEST, inverted=False, condition=(1, 4, 4)):
    q, k, v = (n.input((3, 4, 4)) for _ in range(3))
    choices = n.op("BATCH_MATMUL", q, k, table="BatchMatMul", adjY=True), n.constant(filler)
    keeps = np.tri(4, k=-1, dtype=bool) ^ inverted  # The first row is all masked.
    given = n.input(condition, BOOL, np.broadcast_to(keeps, condition))
    scores = n.op("SELECT_V2", given, *choices[:: -1 if inverted else 1], to=FLOAT)
    shares = n.op("SOFTMAX", scores, table="Softmax", beta=1.0)
    return n.op("BATCH_MATMUL", shares, v, table="BatchMatMul")


def repeated_unequally(n, key_groups, value_groups):
    """Values of one group are left to the product to broadcast."""

    def for_each_head(groups):
        x = n.op("BROADCAST_TO", n.input((groups, 1, 5, 3)), [groups, 4 // groups, 5, 3])
        return n.op("RESHAPE", x, [4, 5, 3])

    options = {"table": "BatchMatMul", "adjY": True}
    scores = n.op("BATCH_MATMUL", n.input((4, 2, 3)), for_each_head(key_groups), **options)
    values = n.input((5, 3)) if value_groups == 1 else for_each_head(value_groups)
    shares = n.op("SOFTMAX", scores, table="Softmax", beta=1.0)
    return n.op("BATCH_MATMUL", shares, values, table="BatchMatMul")


def keras_attention(n, order=(0, 1, 3, 2), span=5):
    """It multiplies keys by queries, and transposes the scores."""
    q, k, v = (n.op("TRANSPOSE", n.input((2, t, 3, 4)), [0, 2, 1, 3]) for t in (3, span, span))
    scores = n.op("TRANSPOSE", n.op("BATCH_MATMUL", k, q, table="BatchMatMul", adjY=True), order)
    scores = n.binary("ADD", n.binary("MUL", scores, 0.5), n.input((2, 1, 1, span)))
    shares = n.op("SOFTMAX", scores, table="Softmax", beta=1.0)
    return n.op("TRANSPOSE", n.op("BATCH_MATMUL", shares, v, table="BatchMatMul"), [0, 2, 1, 3])


def stacked_heads(n, length, joins_masks):
    q = n.input((1, 6, length, 4))
    k, v, mask = map(n.input, [(1, 2, 5, 4), (1, 2, 4, 5), (1, 1, length, 5)])
    result = transformers.stacked_attention(n, q, k, v, mask, (length, 5, 6, 2, 4), joins_masks)
    return n.op("TRANSPOSE", result, [0, 2, 1, 3])


def activated_between_transposes(n, back=(0, 2, 1), keeps=False):
    x = n.op("RESHAPE", n.op("TRANSPOSE", n.input((2, 1, 3, 3)), [0, 3, 1, 2]), [2, 3, 3])
    x = n.op("TANH", n.binary("MUL", x, [[[0.5]]]))
    return [n.op("TRANSPOSE", x, back), *[x] * keeps]


def ops_of(build, backend=None):
    """What the backend compiles, RESHAPE aside. The results are checked against LiteRT's."""
    backend = backend or Picky()
    check_against_litert(LocalDevice({"picky": backend}), build)
    return [op for op in backend.compiled[-1] if op != "RESHAPE"]


@pytest.mark.parametrize(
    ("build", "ops"),
    [
        (lambda n: transformers.rms_norm(n, n.input(CUBE), GAIN), ["RMS_NORM"]),
        (lambda n: transformers.rms_norm(n, n.input((1, 1, 5)), GAIN, axes=[0, 2]), ["RMS_NORM"]),
        (torch_norm, ["LAYER_NORM"]),
        (lambda n: affine(n, torch_norm(n)), ["LAYER_NORM"]),
        (lambda n: affine(n, torch_norm(n), GAIN[:, None]), ["LAYER_NORM", "MUL", "ADD"]),
        (lambda n: n.binary("MUL", keras_norm(n), GAIN), ["LAYER_NORM", "MUL"]),
        (also_plain, ["LAYER_NORM", "MUL", "ADD"]),
        (textbook_norm, ["LAYER_NORM"]),
        (flax_norm, ["LAYER_NORM"]),
        (lambda n: flax_norm(n, lambda n, x: n.op("RELU", x)), ["LAYER_NORM"]),
        (lambda n: flax_norm(n, lambda n, x: x), ["LAYER_NORM"]),
        (lambda n: textbook_norm(n, keeps=False), ["MEAN", "SUB", "RMS_NORM"]),
        (activated_between_transposes, ["MUL", "TANH"]),
        (lambda n: activated_between_transposes(n, (1, 0, 2)), AS_WRITTEN),
        (lambda n: activated_between_transposes(n, keeps=True), AS_WRITTEN),
        (keras_attention, ["ATTENTION"]),
        (attention(), ["ATTENTION"]),
        (attention(mask=None, beta=0.5), ["ATTENTION"]),
        (attention(mask=(4,), cap=0.7), ["ATTENTION"]),
        (attention((1, 1, 7, 3, 3, 4), (1, 3, 1, 7)), ["ATTENTION"]),
        (attention((2, 3, 5, 4, 1, 2), (3, 5)), ["ATTENTION"]),
    ],
)
def test_patterns(build, ops):
    assert ops_of(build) == ops


@pytest.mark.parametrize(
    "build",
    [
        attention(interleaves=False),
        plain_attention,
        selected_attention,
        lambda n: selected_attention(n, inverted=True, condition=(3, 4, 4)),
        lambda n: selected_attention(n, np.full((3, 4, 4), LOWEST)),
        lambda n: repeated_unequally(n, 1, 1),
        lambda n: repeated_unequally(n, 1, 2),
        lambda n: plain_attention(n, ()),
        lambda n: plain_attention(n, mask=noise((4,)), bias=noise((3, 4, 1))),
        lambda n: plain_attention(n, mask=noise((3, 1, 4))),
        # Float32 loses the scores in such a mask, so a row that is all masked is an average.
        lambda n: plain_attention(n, mask=np.float32(-1e9) * (1 - np.tri(4, k=-1, dtype="f"))),
    ],
)
def test_attention_in_other_layouts(build):
    assert {*ops_of(build)} - {"TRANSPOSE", "TILE", "MUL", "ADD", "SELECT"} == {"ATTENTION"}


@pytest.mark.parametrize(
    "build",
    [
        lambda n: transformers.rms_norm(n, n.input(CUBE), GAIN, axes=1),
        lambda n: transformers.rms_norm(n, n.input(CUBE), GAIN, axes=[1, 2]),
        lambda n: torch_norm(n, stats=(5, 1, 5)),
        lambda n: torch_norm(n, offset=1.0),
        lambda n: keras_norm(n, axes=0),
        lambda n: textbook_norm(n, divisor=4.0),
        uncentred,
        lambda n: flax_norm(n, lambda n, x: n.binary("MAXIMUM", x, 0.9)),
        lambda n: flax_norm(n, other_axis=1),
        lambda n: selected_attention(n, np.float32(-3)),
        lambda n: repeated_unequally(n, 2, 1),
        attention(beta=0.5),
        lambda n: keras_attention(n, (0, 3, 1, 2), span=3),
        lambda n: plain_attention(n, keeps_shares=True),
        lambda n: plain_attention(n, mask=noise((2, 1, 4, 4))),
        lambda n: plain_attention(n, (2, 3, 2), mask=noise((3, 1, 4, 4))),
    ],
)
def test_near_misses_are_left_alone(build):
    assert not FALLBACKS.keys() & ops_of(build)


def attention_in(build):
    backend, graphs = Picky(), []
    compile_graph = backend.compile
    backend.compile = lambda graph: graphs.append(graph) or compile_graph(graph)
    ops_of(build, backend)
    (node,) = (each for each in graphs[-1].nodes if each.op == "ATTENTION")
    return node


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("joins_masks", [False, True])
def test_heads_that_are_stacked_as_rows_become_heads_again(length, joins_masks):
    node = attention_in(lambda n: stacked_heads(n, length, joins_masks))
    wanted = [(1, length, 6, 4), (1, 5, 2, 4), (1, 5, 2, 4), (1, 1, length, 5)]
    assert [each.shape for each in node.inputs] == wanted


def test_a_mask_of_zeros_is_dropped():
    assert not attention_in(lambda n: plain_attention(n, mask=np.zeros((4, 4), "f"))).inputs[3].size


@pytest.mark.parametrize("build", [keras_norm, attention()])
def test_a_backend_that_refuses_the_node_keeps_the_model_s_own(build):
    assert not FALLBACKS.keys() & ops_of(build, Picky(refuses=FALLBACKS))
