"""Small results from the HAL's specification, many in forms that Android's cases leave out."""

import math

import numpy as np
import pytest

from tests.operators.single import FLOAT, HALF, INT, Given, assert_close, run, single
from tests.support.models import PER_CHANNEL, QU8, SAME, Builder, refused


def test_channel_shuffle(device):
    kind, data = (QU8, 0.5, 3), np.arange(12).reshape(1, 6, 2)
    outputs = run(device, "CHANNEL_SHUFFLE", Given(data, kind), 2, -2, to=[kind])
    assert_close(outputs, data[:, [0, 3, 1, 4, 2, 5]])


@pytest.mark.parametrize(("kind", "nchw"), [(FLOAT, False), (HALF, True)])
def test_instance_normalization(device, kind, nchw):
    """The squares of the last channel do not fit float16."""
    data = np.reshape([[1, 7, 1, 7], [5, 5, 5, 5], [-900, -900, 900, 900]], (1, 3, 2, 2))
    expected = np.reshape([[-0.2, 2.2, -0.2, 2.2], [1] * 4, [-1, -1, 3, 3]], data.shape)
    order = (0, 1, 2, 3) if nchw else (0, 2, 3, 1)
    operands = Given(data.transpose(order), kind), 2.0, 1.0, 16.0, nchw
    outputs = run(device, "INSTANCE_NORMALIZATION", *operands, to=[kind])
    assert_close(outputs, expected.transpose(order), tolerance=1e-3 if kind is HALF else 3e-5)


def test_top_k_puts_the_later_of_equals_first(device):
    outputs = run(device, "TOPK_V2", Given([[5, 7, 5, 7, 1], [2] * 5]), 3, to=[FLOAT, INT])
    assert_close(outputs, [[7, 7, 5], [2, 2, 2]], [[3, 1, 2], [4, 3, 2]])


def test_elu_with_a_negative_alpha(device):
    assert_close(run(device, "ELU", Given([-1, 0, 1]), -2.0), [0, 0, 3 - 2 * math.e])


def test_a_matrix_product_needs_both_flags(reference):
    row, column = Given([[1, 2]]), Given([[3], [4]])
    assert_close(run(reference, "BATCH_MATMUL", row, column, False, False), [[11]])
    assert_close(run(reference, "BATCH_MATMUL", column, column, True, False), [[25]])
    with refused("it has 3 inputs, but takes 4"):
        run(reference, "BATCH_MATMUL", column, column, True)


def test_an_rnn_needs_no_activation(reference):
    tensors = map(Given, ([[1]], [[-2]], [[3]], [-9], [[1]]))
    assert_close(run(reference, "RNN", *tensors, None, to=[FLOAT] * 2), [[-8]], [[-8]])


@pytest.mark.parametrize(
    ("time_weights", "state", "new_state", "output"),
    [
        ([1, 10, 100], [1, 2], [2, 6], 621),
        ([1, 10, 100], [1, 2, 0], [2, 6, 0], 621),
        ([100], [], [], 600),
    ],
)
def test_svdf_takes_a_state_with_or_without_room(reference, time_weights, state, new_state, output):
    operands = Given([[2]]), Given([[3]]), Given([time_weights]), None, Given([state]), 1, None
    assert_close(run(reference, "SVDF", *operands, to=[FLOAT] * 2), [new_state], [[output]])


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("GATHER", lambda index: (Given(np.ones((2, 3))), 1, Given([0, index], INT))),
        ("EMBEDDING_LOOKUP", lambda index: (Given([index], INT), Given(np.ones((3, 2))))),
    ],
)
def test_an_index_out_of_range_fails_the_run(exact, name, operands):
    prepared = exact.prepare(single(name, *operands(0))[0])
    for index in (-1, 3, -(2**31)):
        with refused("an index is out of range"):
            prepared.execute(single(name, *operands(index))[1])


IMAGE, KEYS = Given(np.ones((1, 1, 1, 1))), Given([1], INT)


@pytest.mark.parametrize(
    ("message", "operands", "to"),
    [
        ("do not divide", ("CHANNEL_SHUFFLE", Given([1, 2, 3]), 2, 0), [FLOAT]),
        ("axis 1 is out of range", ("CHANNEL_SHUFFLE", Given([1, 2]), 2, 1), [FLOAT]),
        ("needs rank 4", ("INSTANCE_NORMALIZATION", Given([1]), 1.0, 0.0, 0.1, False), [FLOAT]),
        (
            "a batch of 1 and 1 channels",
            (
                "TRANSPOSE_CONV_2D",
                IMAGE,
                IMAGE,
                Given([0]),
                Given([1, 1, 1, 2], INT),
                SAME,
                1,
                1,
                0,
                False,
            ),
            [FLOAT],
        ),
        (
            "must be the input's",
            ("HASHTABLE_LOOKUP", KEYS, KEYS, Given([[1]], (QU8, 0.5))),
            [(QU8, 1.0)] * 2,
        ),
    ],
)
def test_refused(reference, message, operands, to):
    with refused(message):
        run(reference, *operands, to=to)


def test_a_bad_index_fails_the_run_even_where_its_element_is_dropped(exact):
    builder = Builder()
    gathered = builder.op("GATHER", builder.input((3,)), 0, builder.input((2,), *INT))
    prepared = exact.prepare(builder.model(builder.op("SLICE", gathered, [0], [1])))
    with refused("an index is out of range"):
        prepared.execute([np.zeros(3, np.float32), np.int32([0, 9])])


def test_the_rank_of_a_tensor_with_a_scale_for_each_channel(device):
    builder, scales = Builder(), {"scales": [0.5, 2.0], "channel_dim": 0}
    weights = builder.input((2, 3), PER_CHANNEL, channel_quant=scales)
    prepared = device.prepare(builder.model(builder.op("RANK", weights, to=("INT32",))))
    assert prepared.execute([np.zeros((2, 3), np.int8)])[0] == 2
