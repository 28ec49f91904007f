"""Faults that other runtimes have shipped, on every backend. LiteRT's reference kernels judge."""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import nndriver
from tests.formats.tflite.cases import CASES, transposed
from tests.support.litert import run_litert
from tests.support.models import F16, Builder, assert_agree, noise
from tests.support.nets import FLOAT, INT8, INT32, UINT8, VALID, built, check_against_litert


@pytest.mark.parametrize("name", ["MUL", "SUB", "DIV"])
def test_01_the_smaller_operand_first(device, name):
    def build(n):
        small, large = n.input((1, 10, 1)), n.input((1, 10, 3))
        return [n.binary(name, small, large), n.binary(name, large, small)]

    check_against_litert(device, build)


def test_02_both_operands_stretch(device):
    def build(n):
        one_channel = n.binary("MUL", n.input((1, 3, 5, 1)), n.input((1, 3, 5, 12)))
        return [n.binary("SUB", n.input((1, 10, 1)), n.input((3,))), one_channel]

    check_against_litert(device, build)


def test_03_ranks_align_from_the_right(device):
    check_against_litert(
        device, lambda n: n.binary("ADD", n.input((5, 8, 8)), n.input((1, 1, 8, 8)))
    )


@pytest.mark.parametrize("shape", [(1, 4, 4), (4, 1, 4), (4, 4, 1)])
def test_04_a_broadcast_after_a_matrix_product(device, shape):
    def build(n):
        square = n.op("BATCH_MATMUL", n.input((4, 4, 3)), n.input((4, 3, 4)), table="BatchMatMul")
        return n.binary("ADD", square, n.input(shape))

    check_against_litert(device, build)


def test_05_a_constant_on_either_side(device):
    def build(n):
        x, row = n.input((2, 3, 4, 5)), noise((5,))
        sums = [n.binary(name, *pair) for name in ("ADD", "SUB") for pair in ((x, row), (row, x))]
        return [*sums, n.binary("MUL", noise((2, 3, 4, 5), seed=7), x)]

    check_against_litert(device, build)


def test_06_a_scalar_exponent_and_an_unknown_rank(device):
    check_against_litert(device, lambda n: n.binary("POW", n.input((2, 3)), n.input((), values=3)))
    b, x = Builder(), np.float32([[2], [3]])
    prepared = device.prepare(b.model(b.op("POW", b.input([2, 1]), b.input([]))))
    assert_agree(prepared.execute([x, np.float32([1, 2])]), [np.float32([[2, 4], [3, 9]])])


def test_07_a_scalar_index_drops_the_axis(device):
    def build(n):
        return n.op("GATHER", n.input((3, 5, 2)), n.input((), INT32, 4), table="Gather", axis=1)

    assert check_against_litert(device, build)[1][0].shape == (3, 2)


@pytest.mark.parametrize(
    "name",
    [
        *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "CONV_2D"),
        *("DEPTHWISE", "TRANSPOSE_CONV-same", "AVERAGE_POOL_2D", "RESIZE_BILINEAR-False-True"),
        *("FULLY_CONNECTED", "BATCH_MATMUL", "MEAN", "TOPK_V2", "SOFTMAX-0.8", "PRELU"),
    ],
)
def test_08_a_batch_of_distinct_items(device, name):
    case = CASES[f"{name}-float32"]
    assert len(built(case)[1][0]) >= 2
    check_against_litert(device, case)


def test_09_shapes_change_and_change_back(device):
    content, _ = built(
        lambda n: n.pool(
            "MAX_POOL_2D", n.conv(n.input((-1, -1, -1, 3)), (4, 3, 3, 3), padding=VALID), (2, 2), 2
        )
    )
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    for shape in [(1, 6, 6, 3), (3, 6, 6, 3), (1, 9, 5, 3), (1, 6, 6, 3)]:
        assert_agree(prepared.execute([noise(shape)]), run_litert(content, [noise(shape)]))


@pytest.mark.parametrize("mode", ["True-False", "False-True", "False-False"])
def test_10_the_edges_of_a_resize(device, mode):
    case = CASES[f"RESIZE_BILINEAR-{mode}-float32"]
    (output,), (image,) = check_against_litert(device, case)[1], built(case)[1]
    assert np.allclose(output[:, -1, -1], image[:, -1, -1]) == (mode == "True-False")


@pytest.mark.parametrize("dilation", [2, 4])
def test_11_dilation(device, dilation):
    def build(n):
        x = n.input((1, 11, 10, 4))
        return [
            n.conv(x, (4, 3, 3, 4), dilation=dilation),
            n.depthwise(x, (3, 3, 4), dilation=dilation),
        ]

    check_against_litert(device, build)


def test_12_one_channel_multiplied_by_32(device):
    check_against_litert(device, lambda n: n.depthwise(n.input((1, 5, 7, 1)), (3, 3, 32)))


@pytest.mark.parametrize(("adj_x", "adj_y"), [*product([False, True], repeat=2)])
def test_13_adjoints_of_square_matrices(device, adj_x, adj_y):
    def build(n):
        pair = n.input((2, 5, 5)), n.input((2, 5, 5))
        return n.op("BATCH_MATMUL", *pair, table="BatchMatMul", adjX=adj_x, adjY=adj_y)

    check_against_litert(device, build)


def test_14_a_transposed_convolution_with_a_stated_size(device):
    """The usual formula gives 9 by 7."""
    _, (output,) = check_against_litert(
        device, lambda n: transposed(n, FLOAT, VALID, (3, 3), (2, 2), (10, 8))
    )
    assert output.shape == (2, 10, 8, 6)


@pytest.mark.parametrize("stride", [1, 2])
def test_15_three_channels_to_45(device, stride):
    check_against_litert(device, lambda n: n.conv(n.input((1, 13, 11, 3)), (45, 3, 3, 3), stride))


def test_16_a_half_precision_total_above_65504(device):
    b, x = Builder(), (noise((1, 40, 40, 3)) + 100).astype(np.float16)
    x[0, 20:, :, 2] *= -1
    image = b.input(x.shape, F16)
    model = b.model(b.op("MEAN", image, [1, 2], 0), b.op("REDUCE_SUM", image, [1, 2], False))
    mean, total = device.prepare(model).execute([x])
    np.testing.assert_allclose(mean, x.mean((1, 2), np.float64), rtol=1e-3, atol=1e-3)
    assert total[0, 0] == np.inf
    np.testing.assert_allclose(total[0, 2], x[..., 2].sum(dtype=np.float64), atol=0.1)


def test_17_a_tiny_constant_is_not_lost(device):
    x = 1 + noise((2, 3, 8)) / 100
    _, (output,) = check_against_litert(
        device, lambda n: n.binary("ADD", n.input(x.shape, values=x), 1e-5)
    )
    np.testing.assert_array_equal(output, x + np.float32(1e-5))


@pytest.mark.parametrize("kind", [INT8, UINT8])
def test_18_quantized_hard_swish_on_every_input(device, kind):
    codes = np.arange(256) + np.iinfo(kind[0]).min
    _, (output,) = check_against_litert(
        device,
        lambda n: n.op(
            "HARD_SWISH", n.input((256,), kind, codes), to=(kind[0], 0.017, kind[2] - 90)
        ),
    )
    x = (codes - kind[2]) * kind[1]
    exact = x * np.clip(x + 3, 0, 6) / 6 / 0.017 + kind[2] - 90
    assert np.abs(output - np.clip(exact, codes[0], codes[-1])).max() <= 0.501


@pytest.mark.parametrize("kind", [INT8, UINT8])
def test_19_drift_along_a_quantized_chain(device, kind):
    def layer(n, x, number):
        return (
            n.depthwise(x, (3, 3, 8)) if number % 2 else n.binary("ADD", n.conv(x, (8, 1, 1, 8)), x)
        )

    def chain(n):
        x = n.input((1, 6, 6, 8), kind)
        for number in range(6):
            x = layer(n, x, number)
        return x

    check_against_litert(device, lambda n: n.conv(n.input((1, 6, 6, 8), kind), (8, 1, 1, 8)))
    check_against_litert(device, lambda n: layer(n, n.input((1, 6, 6, 8), kind), 1))
    check_against_litert(device, chain, steps=3)


def test_20_weights_that_are_not_plain_constants(device):
    def build(n):
        x, shape = n.input((1, 5, 5, 3)), (4, 3, 3, 3)
        halves = n.op("DEQUANTIZE", n.constant(noise(shape), (np.float16, 0, 0)), to=FLOAT)
        return [
            n.op("CONV_2D", x, weights, noise((4,)), table="Conv2D", strideW=1, strideH=1)
            for weights in (halves, n.input(shape))
        ]

    prepared, _ = check_against_litert(device, build)
    content, (x, weights) = built(build)
    assert_agree(prepared.execute([x, -weights]), run_litert(content, [x, -weights]))


def test_21_one_bias_for_two_layers(device):
    def build(n):
        x, bias = n.input((2, 7)), n.constant(noise((5,)))
        both = n.constant(noise((5, 7))), n.input((5, 7))
        return [n.op("FULLY_CONNECTED", x, each, bias, table="FullyConnected") for each in both]

    check_against_litert(device, build)


@pytest.mark.parametrize(
    "name", ["CONV_2D-int8", "CONV_2D-hybrid-True-float32", "CONV_2D-hybrid-False-float32"]
)
def test_22_per_channel_and_hybrid_weights(device, name):
    check_against_litert(device, CASES[name])


def test_23_what_is_supported_prepares(device):
    def build(n):
        x = n.input((1, 2, 1, 2, 1, 3, 4))
        dense = n.op(
            "FULLY_CONNECTED", x, *n.weights(x, (5, 4)), table="FullyConnected", keepNumDims=True
        )
        return [dense, n.binary("MUL", n.input((2, 3, 3, 4)), n.input((2, 1, 1, 4)))]

    assert all(device.get_supported_operations(nndriver.Model.from_tflite(built(build)[0])))
    check_against_litert(device, build)


@pytest.fixture
def two_models(device):
    """Each with inputs, and the outputs of a lone run on them."""
    found = []
    for name in ("CONV_2D-float32", "DEPTHWISE-int8"):
        content, (like,) = built(CASES[name])
        prepared = device.prepare(nndriver.Model.from_tflite(content))
        inputs = [[noise(like.shape, like.dtype, seed)] for seed in range(7)]
        found.append([(prepared, each, prepared.execute(each)[0]) for each in inputs])
    return found


def repeat(runs, times):
    for turn in range(times):
        prepared, inputs, lone = runs[turn % len(runs)]
        assert np.array_equal(prepared.execute(inputs)[0], lone)


def test_24_threads(two_models):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(repeat, two_models, [200, 200]))
        list(threads.map(repeat, [two_models[0][start:] for start in range(7)], [100] * 7))


def test_25_two_models_in_turn_10000_times(two_models):
    def resident_bytes():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    in_turn = [run for pair in zip(*two_models, strict=True) for run in pair]
    repeat(in_turn, 500)
    before = resident_bytes()
    repeat(in_turn, 10_000)
    assert resident_bytes() - before < 2**20
