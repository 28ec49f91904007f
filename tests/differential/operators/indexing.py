"""Operators that pick elements out, or put them in."""

import numpy as np

from tests.differential.drawing import ANY, NUMBERS, draws
from tests.differential.graphs import FLOAT, INT32, INT64, Graph, Kind, Step, Tensor
from tests.differential.operators.layers import narrow_weights

SOME_RANK = range(1, 6)
TABLES = ("FLOAT32", "INT8", "UINT8", "INT32")
SUMMED = ("FLOAT32", "INT32")


@draws("SLICE", weight=2)
def take_slice(d):
    x, kind = d.data(), d.parameter_kind()
    begin = [d.randint(0, n) if d.chance(0.1) else d.randrange(max(n, 1)) for n in x.shape]
    left = [n - start for n, start in zip(x.shape, begin, strict=True)]
    size = [d.choice((-1, n, d.randint(min(n, 1), n), d.randint(0, n))) for n in left]
    return d.step([x, d.parameter(begin, kind), d.parameter(size, kind)], d.moved(x.kind))


@draws("STRIDED_SLICE", weight=4)
def strided_slice(d):
    x = d.data(ANY, SOME_RANK)
    count = d.choice((x.rank, x.rank, d.randint(1, x.rank + d.chance(0.3))))
    strides = [d.choice((1, 1, 1, 2, -1, -2, 3)) for _ in range(count)]
    bounds = [
        sorted((d.randint(-1, n), d.randint(0, n + 1)), reverse=stride < 0)
        for n, stride in zip((*x.shape, 2), strides, strict=False)
    ]
    begin, end = ([pair[side] - d.choice((0, 0, 0, 3)) for pair in bounds] for side in (0, 1))

    def mask(probability):
        return d.getrandbits(count) if d.chance(probability) else 0

    options = {"beginMask": mask(0.6), "endMask": mask(0.6), "shrinkAxisMask": mask(0.3)}
    options |= {"newAxisMask": mask(0.15), "ellipsisMask": d.chance(0.15) << d.randrange(count)}
    inputs = [x, *(d.parameter(each, INT32) for each in (begin, end, strides))]
    return d.step(inputs, d.moved(x.kind), "StridedSlice", offset=d.chance(0.1), **options)


@draws("REVERSE_V2")
def reverse(d):
    x = d.data(ANY, SOME_RANK)
    axes = [d.axis(x.rank) for _ in range(d.choice((1, 1, 1, 2)))]
    return d.step([x, d.parameter(axes)], d.moved(x.kind))


@draws("REVERSE_SEQUENCE", weight=0.3)
def reverse_sequences(d):
    x = d.data(NUMBERS, range(2, 5))
    along, batch = d.sample(range(x.rank), 2)
    lengths = d.indexes((x.shape[batch],), x.shape[along] + 1)
    return d.step([x, lengths], x.kind, "ReverseSequence", seqDim=along, batchDim=batch)


@draws("GATHER", weight=2)
def gather(d):
    x = narrow_weights(d, d.shape(2)) if d.chance(0.05) else d.data(ANY, SOME_RANK)
    axis = d.randrange(x.rank)
    batch = d.randint(0, axis) * d.chance(0.4)
    indexes = d.indexes((*x.shape[:batch], *d.shape(d.randint(0, 2))), x.shape[axis])
    options = {"axis": axis - d.choice((0, x.rank)), "batchDims": batch}
    options["batchDims"] -= indexes.rank * d.chance(0.2)
    result = d.moved(x.kind) if x.kind.type in ANY or x.role != "constant" else FLOAT
    return d.step([x, indexes], result, "Gather", **options)


def coordinates(d, shape, kind=None):
    depth = d.randint(0 if d.chance(0.1) else 1, len(shape))
    return d.indexes((*d.shape(d.randint(0, 2)), depth), shape[:depth], kind)


@draws("GATHER_ND")
def gather_nd(d):
    x = d.data(ANY, SOME_RANK)
    return d.step([x, coordinates(d, x.shape)], d.moved(x.kind))


@draws("SCATTER_ND")
def scatter_nd(d):
    indexes = coordinates(d, shape := d.shape(d.randint(1, 4)), INT32)
    updates = d.tensor(d.kind(), (*indexes.shape[:-1], *shape[indexes.shape[-1] :]))
    return d.step([indexes, updates, d.parameter(shape)], updates.kind)


@draws("SPARSE_TO_DENSE", weight=0.3)
def sparse_to_dense(d):
    shape, count, kind = d.shape(d.randint(1, 4)), d.extent(), d.kind(NUMBERS)
    inputs = [d.indexes((count, len(shape)), shape, INT32), d.parameter(shape)]
    values = [d.tensor(kind, d.choice(((), (count,)))), d.tensor(kind, ())]
    return d.step(inputs + values, kind, "SparseToDense")


@draws("EMBEDDING_LOOKUP", weight=2)
def lookup(d):
    table = narrow_weights(d, d.shape(d.randint(2, 3))) if d.chance() else d.data(TABLES, (2, 3))
    indexes = d.indexes(d.shape(1), table.shape[0], INT32)
    return d.step([indexes, table], FLOAT if table.role == "constant" or d.chance() else table.kind)


@draws("HASHTABLE_LOOKUP", weight=0.5)
def lookup_by_key(d):
    values = d.data(NUMBERS, (1, 2, 3))
    keys = d.tensor(INT32, values.shape[:1], sorted(d.sample(range(-3, 999), values.shape[0])))
    count = d.extent()
    wanted = d.tensor(INT32, (count,), d.choices([*keys.value, 5], k=count))
    return d.step([wanted, keys, values], [values.kind, Kind("UINT8")])


@draws("DYNAMIC_UPDATE_SLICE")
def update_slice(d):
    x = d.data(ANY, SOME_RANK)
    update = d.tensor(d.moved(x.kind), [d.choice((n, d.randint(min(n, 1), n))) for n in x.shape])
    starts = d.tensor(d.parameter_kind(), (x.rank,), [d.randint(-1, n) for n in x.shape])
    return d.step([x, update, starts], d.moved(x.kind))


@draws("ONE_HOT")
def one_hot(d):
    depth, kind = d.extent(), d.kind()
    indexes = d.indexes(d.shape(d.randint(0, 3)), depth + 1)
    inputs = [indexes, d.parameter(depth, INT32), d.tensor(kind, ()), d.tensor(kind, ())]
    return d.step(inputs, kind, "OneHot", axis=d.randint(-1, indexes.rank))


@draws("WHERE")
def where(d):
    return d.step([d.data(("BOOL", "BOOL", *NUMBERS))], INT64)


@draws("UNIQUE", weight=0.3)
def unique(d):
    x = d.data(NUMBERS, 1)
    return d.step([x], [x.kind, INT32], "Unique")


@draws("SEGMENT_SUM")
@draws(*(f"UNSORTED_SEGMENT_{each}" for each in ("SUM", "PROD", "MAX", "MIN")), weight=0.5)
def segments(d):
    x, count = d.data(SUMMED, SOME_RANK), d.randint(1, 4)
    if d.name == "SEGMENT_SUM":
        steps = [position and d.randint(0, 1) for position in range(x.shape[0])]
        return d.step([x, d.tensor(INT32, x.shape[:1], np.cumsum(steps))], x.kind)
    numbers = d.indexes(x.shape[: d.randint(1, x.rank)], count, INT32)
    return d.step([x, numbers, d.number(count)], x.kind)


@draws("MATRIX_DIAG", "MATRIX_SET_DIAG", weight=0.3)
def diagonal(d):
    x = d.data(NUMBERS, (2, 3))
    other = d.tensor(x.kind, (*x.shape[:-2], min(x.shape[-2:])))
    return d.step([x] if d.name == "MATRIX_DIAG" else [x, other], x.kind)


def combining(d, kind):
    """The body with which a StableHLO operator makes two elements one."""
    pair = [Tensor(kind, "input", np.zeros((), kind.dtype)) for _ in range(2)]
    name = d.choice(("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"))
    return Graph.of([Step(f"STABLEHLO_{name}", pair, [Tensor(kind)])])


@draws("STABLEHLO_GATHER", "STABLEHLO_SCATTER")
def windows_at_indexes(d):
    x, count = d.data(NUMBERS, (1, 2, 3)), d.randint(1, 4)
    indexed = d.sample(range(x.rank), d.randint(1, x.rank))
    collapsed = sorted(axis for axis in indexed if d.chance())
    sizes = [1 if at in collapsed else d.randint(min(n, 1), n) for at, n in enumerate(x.shape)]
    window = [size for axis, size in enumerate(sizes) if axis not in collapsed]
    starts = d.indexes((count, len(indexed)), [x.shape[axis] for axis in indexed])
    place = d.randint(0, len(window))
    offsets = [axis for axis in range(len(window) + 1) if axis != place]
    if d.name == "STABLEHLO_GATHER":
        options = {"offsetDims": offsets, "collapsedSliceDims": collapsed, "sliceSizes": sizes}
        options |= {"startIndexMap": indexed, "indexVectorDim": 1}
        step = d.step([x, starts], x.kind, "StablehloGather", **options)
        step.outputs[0].stated_rank = len(window) + 1
        return step
    options = {"updateWindowDims": offsets, "insertedWindowDims": collapsed, "indexVectorDim": 1}
    options |= {"scatterDimsToOperandDims": indexed}
    options |= {"updateComputationSubgraphIndex": combining(d, x.kind)}
    updates = d.tensor(x.kind, (*window[:place], count, *window[place:]))
    return d.step([x, starts, updates], x.kind, "StablehloScatter", **options)


@draws("STABLEHLO_REDUCE_WINDOW", "REDUCE_WINDOW", weight=0.5)
def reduce_window(d):
    x = d.data(NUMBERS, (1, 2, 3))
    size, strides, dilations, spacing = ([d.choice((1, 1, 2)) for _ in x.shape] for _ in range(4))
    inputs = [x, d.tensor(x.kind, ())]
    if d.name == "REDUCE_WINDOW":
        inputs += [d.parameter(each, INT64) for each in (size, strides, dilations)]
        return d.step(inputs, x.kind, "ReduceWindow", reduceFunction=d.randint(1, 4))
    options = {"windowDimensions": size, "windowStrides": strides, "windowDilations": dilations}
    options |= {"baseDilations": spacing, "padding": [d.randint(-1, 2) for _ in x.shape * 2]}
    body = combining(d, x.kind)
    return d.step(inputs, x.kind, "StablehloReduceWindow", bodySubgraphIndex=body, **options)
