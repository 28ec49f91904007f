"""The operators that LiteRT has from StableHLO, on every backend, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import nndriver
from nndriver_litert import sandbox
from tests.support.litert import run_litert
from tests.support.models import assert_agree, noise, refused
from tests.support.nets import BOOL, FLOAT, INT8, INT32, INT64, built

BYTES = (np.int8, 0, 0)


def body(n, name, kind):
    def build(inner):
        pair = inner.input((), kind), inner.input((), kind)
        return inner.op(name, *pair) if name else pair[1]

    return n.subgraph(build)


def arithmetic(n, kind, *names):
    x, y = n.input((3, 4), kind), n.input((3, 4), kind)
    for name in names:
        x, y = n.op(f"STABLEHLO_{name}", x, y), x
    return x


def shift(n):
    counts = n.input((6,), BYTES, [0, 1, 2, 5, 7, 9])
    return n.op("STABLEHLO_SHIFT_LEFT", n.input((6,), BYTES), counts)


def pad(n):
    margins = {"edgePaddingLow": [2, -3], "edgePaddingHigh": [-1, 1], "interiorPadding": [1, 2]}
    inputs = n.input((3, 4), INT8), n.input((), INT8)
    return n.op("STABLEHLO_PAD", *inputs, table="StablehloPad", **margins)


def windows(n, kind, name):
    options = {"windowDimensions": [1, 3, 2], "windowStrides": [1, 2, 1]}
    options |= {"baseDilations": [1, 1, 2], "windowDilations": [1, 1, 3]}
    options |= {"padding": [0, 0, 1, 1, -1, 2], "bodySubgraphIndex": body(n, name, kind)}
    inputs = n.input((2, 5, 4), kind), n.input((), kind)
    return n.op("STABLEHLO_REDUCE_WINDOW", *inputs, table="StablehloReduceWindow", **options)


def plain_windows(n, kind, function):
    window = (n.constant(each, INT64) for each in ([2, 3], [2, 1], [1, 2]))
    inputs = n.input((5, 7), kind), n.input((), kind, 1), *window
    return n.op("REDUCE_WINDOW", *inputs, table="ReduceWindow", reduceFunction=function)


def starts(n, shape, kind=INT32):
    """Some lie outside."""
    return n.input(shape, kind, noise(shape, np.uint8).astype(int) % 7 - 1)


def gather(n, indexes, rank, **options):
    output = n.op(
        "STABLEHLO_GATHER", n.input((5, 4, 3)), indexes, table="StablehloGather", **options
    )
    n.writer.subgraph.tensors[output].shape = [1] * rank  # LiteRT goes by the stated rank.
    return output


def gather_rows(n, **changes):
    axes = {"offsetDims": [2, 3], "collapsedSliceDims": [0], "startIndexMap": [0]}
    options = axes | {"indexVectorDim": 2, "sliceSizes": [1, 4, 3]} | changes
    return gather(n, starts(n, (2, 3, 1)), 4, **options)


def gather_blocks(n):
    axes = {"offsetDims": [0, 2], "collapsedSliceDims": [1], "startIndexMap": [1, 0]}
    return gather(n, starts(n, (2, 6), INT64), 3, indexVectorDim=0, sliceSizes=[2, 1, 2], **axes)


def scatter(n, name, kind=FLOAT):
    options = {"updateWindowDims": [0, 2], "insertedWindowDims": [1], "indexVectorDim": 1}
    options |= {"scatterDimsToOperandDims": [0, 1]}
    inputs = n.input((5, 4, 3), kind), starts(n, (7, 2)), n.input((2, 7, 3), kind)
    if name == "STABLEHLO_MAXIMUM":
        n.arrays[0][:3] = n.arrays[2][0] = -np.inf
        n.arrays[2][1, :, 0] = np.finfo(np.float32).min
    computation = {"updateComputationSubgraphIndex": body(n, name, kind)}
    return n.op("STABLEHLO_SCATTER", *inputs, table="StablehloScatter", **options, **computation)


CASES = {
    "floats": lambda n: arithmetic(n, FLOAT, "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"),
    "integers": lambda n: arithmetic(n, INT32, "AND", "ADD"),
    "shift": shift,
    "pad": pad,
    "padded windows": lambda n: windows(n, FLOAT, "STABLEHLO_MAXIMUM"),
    "blocks": gather_blocks,
    "replace": lambda n: scatter(n, None, INT8),
}
DECOMPOSED_ALIKE = {
    "booleans": lambda n: arithmetic(n, BOOL, "AND", "ADD", "MINIMUM"),
    "dilate": lambda n: n.op("DILATE", n.input((3, 2, 2)), [2, 1, 3], n.input(())),
    "window sums": lambda n: windows(n, BYTES, "STABLEHLO_ADD"),
    "window products": lambda n: plain_windows(n, FLOAT, 2),
    "all in a window": lambda n: plain_windows(n, BOOL, 5),
    "rows": gather_rows,
    "add": lambda n: scatter(n, "STABLEHLO_ADD"),
    "multiply": lambda n: scatter(n, "STABLEHLO_MULTIPLY", INT32),
    "maximum": lambda n: scatter(n, "STABLEHLO_MAXIMUM"),
}


def check(device, build):
    content, inputs = built(build)
    model = nndriver.Model.from_tflite(content)
    assert not any(each.type.startswith("tflite:") for each in model.main.operations)
    expected = run_litert(content, inputs, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    assert_agree(device.prepare(model).execute(inputs), expected)


@pytest.mark.parametrize("name", CASES)
def test_every_backend(device, name):
    check(device, CASES[name])


@pytest.mark.parametrize("name", DECOMPOSED_ALIKE)
def test_other_forms(reference, litert, name):
    for device in (reference, litert):
        check(device, DECOMPOSED_ALIKE[name])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"startIndexMap": [3]}, "its axes do not fit"),
        ({"offsetDims": [3, 2]}, "its axes do not fit"),
        ({"indexVectorDim": 2**40}, "its axes do not fit"),
        ({"sliceSizes": [1, 5, 3]}, r"slices of \[1, 5, 3\] do not fit"),
    ],
)
def test_axes_that_do_not_fit_are_refused(reference, changes, message):
    with refused(message):
        reference.prepare(nndriver.Model.from_tflite(built(lambda n: gather_rows(n, **changes))[0]))


def test_a_whole_file_stays_in_a_sandbox(monkeypatch):
    """LiteRT's kernels trust what our rules do not look at, such as an output's stated rank."""
    loads, load = [], sandbox._Process.load
    monkeypatch.setattr(sandbox._Process, "load", lambda *given: loads.append(1) or load(*given))
    check(nndriver.open("litert"), gather_rows)
    assert loads
