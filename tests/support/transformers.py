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


def stacked_attention(n, q, k, v, mask, shape, joins_masks):
    """As for a transposed cache: q is [1,H,T,D], k is [1,G,S,D] and v is [1,G,D,S].

    The heads of a group are more rows of one product. `shape` is (T, S, H, G, D).
    """
    length, span, heads, groups, depth = shape
    repeats, options = heads // groups, {"table": "BatchMatMul", "adjY": True}
    rows = n.op("RESHAPE", n.binary("MUL", q, 0.5), [1, groups, repeats * length, depth])
    scores = n.op("BATCH_MATMUL", rows, k, **options)
    if joins_masks:
        masks = n.op("CONCATENATION", *[mask] * repeats, table="Concatenation", axis=2)
        scores = n.binary("ADD", scores, masks)
    else:
        scores = n.binary("ADD", n.op("RESHAPE", scores, [groups, repeats, length, span]), mask)
        scores = n.op("RESHAPE", scores, [1, groups, repeats * length, span])
    shares = n.op("SOFTMAX", scores, table="Softmax", beta=1.0)
    return n.op("RESHAPE", n.op("BATCH_MATMUL", shares, v, **options), [1, heads, length, depth])


def attention_shapes(shape, mask):
    batch, length, span, heads, groups, depth = shape
    shapes = [(batch, length, heads, depth), *[(batch, span, groups, depth)] * 2]
    return [*shapes, mask] if mask else shapes
