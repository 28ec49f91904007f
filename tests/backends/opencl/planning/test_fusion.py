"""What shares a kernel, and that sharing changes no result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nndriver_opencl.planning.arena import ALIGNMENT, Block, plan_arena
from tests.backends.opencl.layers import KINDS, conv, depthwise
from tests.support.models import NONE, RELU6, SAME, Builder, assert_matches_reference


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_separable_block_with_a_pooled_and_padded_shortcut_is_one_kernel(
    like_a_gpu, reference, kind
):
    b = Builder()
    x = b.input([2, 9, 7, 6], *kind)
    branch = conv(b, depthwise(b, x, 6, stride=2, activation=RELU6), 6, 12)
    pooled = b.op("MAX_POOL_2D", x, SAME, 2, 2, 2, 2, NONE)
    shortcut = b.op("PAD", pooled, [[0, 0], [0, 0], [0, 0], [0, 6]])
    total = b.op("RELU", b.op("ADD", shortcut, branch, NONE))
    model = b.model(b.op("RESHAPE", total, [2, -1]))
    assert assert_matches_reference(like_a_gpu, reference, model) == 1


def test_reshapes_cost_no_kernel(opencl, reference):
    b = Builder()
    negated = b.op("NEG", b.input([4, 6]))
    flat, tall = b.op("RESHAPE", negated, [24]), b.op("RESHAPE", negated, [12, 2])
    assert assert_matches_reference(opencl, reference, b.model(negated, flat, tall)) == 1


def test_a_tensor_that_others_need_is_stored(opencl, reference):
    b = Builder()
    x = b.input([1, 4, 4, 4])
    first, second = conv(b, x, 4, 4), conv(b, x, 4, 4, (3, 3))
    model = b.model(first, b.op("ADD", b.op("RELU", first), second, NONE))
    assert assert_matches_reference(opencl, reference, model) == 2


def test_a_result_that_is_broadcast_is_not_an_epilogue(opencl, reference):
    b = Builder()
    x = b.input([1, 5, 5, 4])
    gate = b.op("LOGISTIC", conv(b, b.op("MEAN", x, [1, 2], 1), 4, 4))
    assert assert_matches_reference(opencl, reference, b.model(b.op("MUL", x, gate, NONE))) == 3


def test_long_chains_and_wide_concatenations_stay_within_limits(opencl, reference):
    b = Builder()
    chain = b.input([3])
    for _ in range(60):
        chain = b.op("MAXIMUM", b.op("NEG", chain), b.input([3]))
    parts = [b.constant(np.full(1 + i % 2, i)) for i in range(300)]
    assert_matches_reference(opencl, reference, b.model(b.op("CONCATENATION", *parts, chain, 0)))


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 9), st.integers(0, 4))))
def test_blocks_that_live_together_do_not_overlap(rows):
    blocks = [Block(size, first, first + length) for size, first, length in rows]
    placed = sorted(zip(plan_arena(blocks), blocks, strict=True), key=lambda pair: pair[0])
    for position, (offset, block) in enumerate(placed):
        assert offset % ALIGNMENT == 0
        for later_offset, later in placed[position + 1 :]:
            apart = block.last_step < later.first_step or later.last_step < block.first_step
            assert apart or offset + block.size <= later_offset


def test_a_chain_needs_two_slots():
    assert set(plan_arena([Block(1024, step, step + 1) for step in range(9)])) == {0, 1024}


def test_a_result_that_branches_and_meets_again_is_an_epilogue(opencl, reference):
    def swish(x):
        return b.op("MUL", x, b.op("LOGISTIC", x), NONE)

    b = Builder()
    x = swish(conv(b, swish(depthwise(b, b.input([1, 5, 4, 8]), 8)), 8, 6))
    assert assert_matches_reference(opencl, reference, b.model(x)) == 1
