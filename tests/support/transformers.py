"""Norms and attention as converters spell them out, for a `Net`."""

import numpy as np


def mean(n, x, axes=-1, keeps=True):
    return n.op("MEAN", x, np.atleast_1d(axes), table="Reducer", keepDims=keeps)


def rms_norm(n, x, gain, epsilon=0.25, axes=-1):
    power = n.binary("ADD", mean(n, n.binary("MUL", x, x), axes), epsilon)
    return n.binary("MUL", n.binary("MUL", x, n.op("RSQRT", power)), gain)


def attention(n, q, k, v, mask, shape, scale=0.25, cap=0.0, interleaves=True, beta=1.0):
    """`shape` is (batch, length, span, heads, groups, depth)."""
    batch, length, span, heads, groups, depth = shape

    def heads_first(x):
        return n.op("TRANSPOSE", x, [0, 2, 1, 3])

    def for_each_head(x):
        if heads == groups:
            return heads_first(x)
        order = 1 if interleaves else -1
        x = n.op("RESHAPE", heads_first(x), [batch, *[groups, 1][::order], span, depth])
        x = n.op("BROADCAST_TO", x, [batch, *[groups, heads // groups][::order], span, depth])
        return n.op("RESHAPE", x, [batch, heads, span, depth])

    def product(first, second, rows):
        stacks = (
            n.op("RESHAPE", x, [batch * heads, count, size])
            for x, count, size in zip((first, second), (length, rows[0]), rows, strict=True)
        )
        result = n.op("BATCH_MATMUL", *stacks, table="BatchMatMul")
        return n.op("RESHAPE", result, [batch, heads, length, rows[1]])

    root = np.float32(np.sqrt(scale))
    keys = n.op("TRANSPOSE", n.binary("MUL", for_each_head(k), root), [0, 1, 3, 2])
    scores = product(heads_first(n.binary("MUL", q, root)), keys, (depth, span))
    if cap:
        scores = n.binary("MUL", n.op("TANH", n.binary("DIV", scores, cap)), cap)
    if mask is not None:
        scores = n.binary("ADD", scores, mask)
    shares = n.op("SOFTMAX", scores, table="Softmax", beta=beta)
    return heads_first(product(shares, for_each_head(v), (span, depth)))


def attention_shapes(shape, mask):
    batch, length, span, heads, groups, depth = shape
    shapes = [(batch, length, heads, depth), *[(batch, span, groups, depth)] * 2]
    return [*shapes, mask] if mask else shapes
