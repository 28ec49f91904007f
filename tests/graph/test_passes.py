"""Each rewrite, seen in the nodes that the reference is left to run."""

import numpy as np

from tests.support.models import NONE, QU8, RELU6, VALID, Builder, noise


def run(reference, model, *inputs):
    outputs, timing = reference.prepare(model).execute_timed(inputs, kernels=True)
    return outputs[0], [kernel.name for kernel in timing.kernels]


def test_transposes_between_nchw_operations_cancel(reference):
    b, x = Builder(), noise((2, 3, 4, 4))
    pooled = b.input(x.shape)
    for _ in range(2):
        pooled = b.op("MAX_POOL_2D", pooled, VALID, 2, 1, 2, 1, NONE, True)
    output, nodes = run(reference, b.model(pooled), x)
    assert nodes == ["TRANSPOSE", "MAX_POOL_2D", "MAX_POOL_2D", "TRANSPOSE"]
    np.testing.assert_array_equal(output, x.max(3, keepdims=True))


def test_reshapes_and_idle_transposes_merge(reference):
    b, x = Builder(), noise((2, 1, 3))
    moved = b.op("TRANSPOSE", b.input(x.shape), [1, 0, 2])
    output, nodes = run(reference, b.model(b.op("RESHAPE", moved, [6])), x)
    assert nodes == ["RESHAPE"]
    np.testing.assert_array_equal(output, x.ravel())


def test_clamp_is_dropped_only_when_the_type_already_has_its_range(reference):
    for scale, largest, wanted in [(6 / 255, 255, False), (6 / 200, 200, True)]:
        b = Builder()
        x = b.input([1], QU8, scale)
        output, nodes = run(reference, b.model(b.op("ADD", x, x, RELU6)), np.uint8([250]))
        assert (output.item(), "CLAMP" in nodes) == (largest, wanted)


def test_only_zero_padding_folds_into_a_convolution(reference):
    for value, wanted in [(0.0, ["CONV_2D"]), (1.0, ["PAD", "CONV_2D"])]:
        b = Builder()
        padded = b.op("PAD_V2", b.input([1, 1, 2, 1]), [[0, 0], [0, 0], [1, 2], [0, 0]], value)
        weights, bias = b.constant(np.ones((1, 1, 2, 1))), b.constant([0])
        model = b.model(b.op("CONV_2D", padded, weights, bias, VALID, 1, 1, NONE))
        output, nodes = run(reference, model, np.float32([[[[3], [4]]]]))
        assert nodes == wanted
        assert output.ravel().tolist() == [3 + value, 7, 4 + value, 2 * value]


def test_constant_and_unused_operations_do_not_run(reference):
    b = Builder()
    x = b.input([2])
    b.op("RSQRT", x)
    model = b.model(b.op("MUL", x, b.op("NEG", b.constant([1, 2])), NONE))
    output, nodes = run(reference, model, np.float32([3, 4]))
    assert (output.tolist(), nodes) == ([-3, -8], ["MUL"])
