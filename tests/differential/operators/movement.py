"""Operators that reshape, join, pad and resize."""

import math

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

from tests.differential.drawing import ANY, NUMBERS, REAL, draws
from tests.differential.graphs import INT32, INT64


@draws("RESHAPE", weight=2)
def reshape(d):
    x = d.data()
    shape = d.sample(x.shape, x.rank) + [1] * d.randint(0, 1)
    if len(shape) > 1 and d.chance():
        shape[:2] = [shape[0] * shape[1]]
    if shape and d.chance():
        shape[d.randrange(len(shape))] = -1
    if d.chance(0.2):
        return d.step([x], d.moved(x.kind), "Reshape", newShape=shape or [0])
    return d.step([x, d.parameter(shape)], d.moved(x.kind))


@draws("SQUEEZE")
def squeeze(d):
    x = d.data()
    ones = [axis - d.choice((0, x.rank)) for axis, n in enumerate(x.shape) if n == 1]
    axes = [axis for axis in ones * 2 if d.chance(0.3)]
    return d.step([x], d.moved(x.kind), "Squeeze", squeezeDims=axes)


@draws("EXPAND_DIMS")
def expand(d):
    x = d.data()
    return d.step([x, d.number(d.axis(x.rank + 1))], d.moved(x.kind))


@draws("TRANSPOSE", weight=2)
def transpose(d):
    x = d.data(ANY, range(1, 8))  # On a scalar, LiteRT may never return.
    order = [axis - x.rank * d.chance(0.1) for axis in d.sample(range(x.rank), x.rank)]
    return d.step([x, d.parameter(order)], d.moved(x.kind))


@draws("TILE")
def tile(d):
    x = d.data()
    times = [d.choice((1, 1, 1, 2, 2, 3, d.randint(0, 2))) for _ in x.shape]
    return d.step([x, d.parameter(times)], d.moved(x.kind))


@draws("BROADCAST_TO")
def broadcast(d):
    x = d.data()
    shape = [*d.shape(d.randint(0, 1)), *(d.extent() % 4 if n == 1 else n for n in x.shape)]
    return d.step([x, d.parameter(shape)], d.moved(x.kind))


@draws("BROADCAST_ARGS", weight=0.5)
def broadcast_shapes(d):
    shape, kind = d.shape(), d.parameter_kind()
    return d.step([d.parameter(d.broadcasting(shape), kind) for _ in range(2)], kind)


@draws("FILL")
def fill(d):
    value = d.data(ANY, 0)
    return d.step([d.parameter(d.shape()), value], d.moved(value.kind))


@draws("SHAPE", "RANK")
def shape_of(d):
    if d.name == "RANK":
        return d.step([d.data()], INT32)
    kind = d.choice((INT32, INT64))
    return d.step([d.data()], kind, "Shape", outType=getattr(TensorType, kind.type))


@draws("CONCATENATION", weight=2)
def concatenate(d):
    x = d.data()
    axis, parts = d.axis(x.rank), [x]
    for _ in range(d.randint(0, 3)):
        shape = [d.extent() if (at - axis) % x.rank == 0 else n for at, n in enumerate(x.shape)]
        kind = d.rescaled(x.kind) if x.kind.type == "UINT8" else d.moved(x.kind)
        parts.insert(d.randint(0, 1), d.tensor(kind, shape))
    options = {"axis": axis, "fusedActivationFunction": d.activation() * d.chance(0.1)}
    return d.step(parts, d.moved(x.kind), "Concatenation", **options)


@draws("PACK")
def pack(d):
    x = d.data()
    parts = [x, *(d.tensor(x.kind, x.shape) for _ in range(d.randint(0, 3)))]
    return d.step(parts, x.kind, "Pack", valuesCount=len(parts), axis=d.axis(x.rank + 1))


@draws("UNPACK")
def unpack(d):
    x = d.data(ANY, range(1, 7))
    count = x.shape[axis := d.randrange(-x.rank, x.rank)]
    return d.step([x], [x.kind] * count, "Unpack", num=count, axis=axis)


@draws("SPLIT", "SPLIT_V")
def split(d):
    x = d.data(ANY, range(1, 7))
    extent = x.shape[axis := d.randrange(-x.rank, x.rank)]
    if d.name == "SPLIT":
        count = d.choice([n for n in range(1, 6) if extent % n == 0])
        return d.step([d.number(axis), x], [d.moved(x.kind)] * count, "Split", numSplits=count)
    sizes = np.diff([0, *sorted(d.choices(range(extent + 1), k=d.randint(0, 3))), extent])
    if d.chance():
        sizes[d.randrange(len(sizes))] = -1
    inputs = [x, d.parameter(sizes), d.number(axis)]
    return d.step(inputs, [d.moved(x.kind)] * len(sizes), "SplitV", numSplits=len(sizes))


def margins(d, reaches):
    pairs = [[d.randint(0, max(reach, 0)) * d.chance() for _ in range(2)] for reach in reaches]
    return np.reshape(pairs, (-1, 2))


@draws("PAD", "PADV2")
def pad(d):
    x = d.data()
    inputs = [x, d.parameter(margins(d, [2] * x.rank))]
    if d.name == "PADV2":
        inputs.append(d.tensor(d.moved(x.kind), d.choice(((), (1,))), constant=0.7))
    return d.step(inputs, d.moved(x.kind))


@draws("MIRROR_PAD")
def mirror(d):
    x, mode = d.data(NUMBERS), d.randint(0, 1)
    pairs = margins(d, [min(n - 1 + mode + d.chance(0.03), 3) for n in x.shape])
    return d.step([x, d.parameter(pairs)], d.moved(x.kind), "MirrorPad", mode=mode)


@draws("DILATE", weight=0.3)
def dilate(d):
    x = d.data(NUMBERS)
    return d.step(
        [x, d.parameter([d.randint(1, 3) for _ in x.shape]), d.tensor(x.kind, ())], x.kind
    )


@draws("STABLEHLO_PAD", weight=0.5)
def pad_between(d):
    x = d.data(NUMBERS, range(1, 5))
    low, high, interior = ([d.randint(least, 2) for _ in x.shape] for least in (-1, -1, 0))
    options = {"edgePaddingLow": low, "edgePaddingHigh": high, "interiorPadding": interior}
    return d.step([x, d.tensor(x.kind, ())], x.kind, "StablehloPad", **options)


@draws("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def by_blocks(d):
    x, block = d.data(NUMBERS, 4), d.randint(1, 3)
    if x not in d.earlier:
        factors = (1, block, block, 1) if d.name == "SPACE_TO_DEPTH" else (1, 1, 1, block**2)
        x = d.tensor(x.kind, np.multiply(x.shape, factors))
    return d.step([x], d.moved(x.kind), d.name.title().replace("_", ""), blockSize=block)


@draws("SPACE_TO_BATCH_ND")
def space_to_batch(d):
    x = d.data(NUMBERS, (3, 4))
    block, pairs = [d.randint(1, 3) for _ in x.shape[2:]], margins(d, [2] * (x.rank - 2))
    pairs[:, 1] += -(pairs.sum(1) + x.shape[1:-1]) % block
    return d.step([x, d.parameter(block), d.parameter(pairs)], d.moved(x.kind))


@draws("BATCH_TO_SPACE_ND")
def batch_to_space(d):
    x = d.data(NUMBERS, (3, 4))
    block = [d.randint(1, 3) for _ in x.shape[2:]]
    if x not in d.earlier:
        x = d.tensor(x.kind, (x.shape[0] % 3 * math.prod(block), *x.shape[1:]))
    return d.step([x, d.parameter(block), d.parameter(margins(d, block))], d.moved(x.kind))


@draws("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", weight=2)
def resize(d):
    x = d.data(REAL, 4)
    size = [d.choice((2 * n, n, d.randint(1, 12), d.randint(1, 12))) for n in x.shape[1:3]]
    options = {"alignCorners": d.chance(0.4), "halfPixelCenters": d.chance(0.4)}
    table = d.name.title().replace("_", "")
    return d.step([x, d.parameter(size)], d.moved(x.kind), table, **options)
