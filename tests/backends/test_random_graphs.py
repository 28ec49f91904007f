"""Random valid graphs: `opencl` and `reference` against each other and against LiteRT.

NNDRIVER_GRAPHS sets how many each test tries, and NNDRIVER_SEEDS how many seeds there are.
"""

import math
import os

import numpy as np
import pytest
from hypothesis import given, note, seed, settings
from hypothesis import strategies as st

import nndriver
from tests.support.litert import run_litert
from tests.support.models import noise
from tests.support.nets import FLOAT, INT8, INT32, SAME, UINT8, VALID, Net

GRAPHS = int(os.environ.get("NNDRIVER_GRAPHS", "10"))
SEEDS = range(int(os.environ.get("NNDRIVER_SEEDS", "1")))
EXTENTS = (3, 1, 2, 4, 5, 7, 8, 12)
LARGEST = 40_000


class Grower:
    """Each method adds an operation that suits `x`, and gives (tensor, shape), or None."""

    def __init__(self, random, kind):
        self.random, self.kind, self.net = random, kind, Net()
        self.shapes = {}
        self.rounded = set()
        """Results that may be a step from LiteRT's, which later operations could amplify."""

    def pick(self, options):
        options = list(options)
        return options[self.random.integers(len(options))]

    def new_input(self, shape):
        tensor = self.net.input(shape, self.kind)
        self.shapes[tensor] = shape
        return tensor

    def grow(self):
        steps = [
            self.binary,
            self.binary,
            self.unary,
            self.reshape,
            self.transpose,
            self.slice,
            self.pad,
        ]
        steps += [self.concatenate, self.reduce, self.gather, self.tile]
        if self.kind is not INT32:
            steps += [
                self.conv,
                self.conv,
                self.depthwise,
                self.depthwise,
                self.pool,
                self.dense,
                self.resize,
            ]
        usable = [each for each in self.shapes if each not in self.rounded]
        x = self.pick(usable[-1:] * len(usable) + usable)
        made = math.prod(self.shapes[x]) <= LARGEST and self.pick(steps)(x, self.shapes[x])
        if made:
            self.shapes[made[0]] = tuple(made[1])

    def inexact(self, tensor):
        if self.kind[1]:
            self.rounded.add(tensor)
        return tensor

    def partner(self, shape):
        """Something that broadcasts with the shape: an earlier tensor, an input or a constant."""
        earlier = [
            t
            for t, s in self.shapes.items()
            if t not in self.rounded
            and all(a == b or 1 in (a, b) for a, b in zip(s[::-1], shape[::-1], strict=False))
        ]
        other = tuple(self.pick([n, n, 1]) for n in shape[self.pick(range(len(shape) + 1)) :])
        source = self.pick(["earlier", "earlier", "input", "constant"])
        if source == "constant":
            return self.net.constant(noise(other, self.kind[0], 99), self.kind), other
        tensor = self.pick(earlier) if source == "earlier" else self.new_input(other)
        return tensor, self.shapes[tensor]

    def binary(self, x, shape):
        other, other_shape = self.partner(shape)
        name = self.pick(
            ["MAXIMUM", "MINIMUM", *(["ADD", "SUB", "MUL"] * (self.kind is not INT32))]
        )
        options = (
            {}
            if name.startswith("MAX") or name == "MINIMUM"
            else {"fusedActivationFunction": self.pick([0, 0, 1, 3])}
        )
        result = np.broadcast_shapes(shape, other_shape)
        if math.prod(result) <= LARGEST:
            return self.net.binary(name, *self.pick([(x, other), (other, x)]), **options), result

    def unary(self, x, shape):
        names = {FLOAT: ["NEG", "ABS", "RELU", "TANH", "LOGISTIC", "HARD_SWISH"], INT32: ["NEG"]}
        return self.net.op(self.pick(names.get(self.kind, ["RELU", "RELU6"])), x), shape

    def reshape(self, x, shape):
        rest, extents = math.prod(shape), []
        for _ in range(self.pick([0, 1, 2, 3, 3, 3, 4])):
            extents.append(self.pick(n for n in range(1, 17) if rest % n == 0))
            rest //= extents[-1]
        return self.net.op("RESHAPE", x, [*extents, -1]), (*extents, rest)

    def transpose(self, x, shape):
        order = self.random.permutation(len(shape))
        return shape and (self.net.op("TRANSPOSE", x, order), [shape[axis] for axis in order])

    def slice(self, x, shape):
        if shape:
            steps = [self.pick([1, 1, 1, 2, -1, -3]) for _ in shape]
            starts = [self.pick([0, self.pick(range(n))]) for n in shape]
            result = [
                len(range(n)[a::step]) for n, a, step in zip(shape, starts, steps, strict=True)
            ]
            return self.net.op(
                "STRIDED_SLICE", x, starts, starts, steps, table="StridedSlice", endMask=31
            ), result

    def pad(self, x, shape):
        if 0 < len(shape) <= 4:
            pairs = [self.pick([(0, 0), (0, 0), (1, 1), (0, 4), (2, 1)]) for _ in shape]
            return self.net.op("PAD", x, pairs), [
                n + sum(pair) for n, pair in zip(shape, pairs, strict=True)
            ]

    def concatenate(self, x, shape):
        if shape:
            axis = self.pick(range(len(shape)))
            other = (*shape[:axis], self.pick(EXTENTS), *shape[axis + 1 :])
            parts = self.pick([[x, self.new_input(other)], [x, x, x]])
            result = (
                *shape[:axis],
                sum(self.shapes[each][axis] for each in parts),
                *shape[axis + 1 :],
            )
            return self.net.op("CONCATENATION", *parts, table="Concatenation", axis=axis), result

    def reduce(self, x, shape):
        if shape:
            axes, keeps = {self.pick(range(len(shape))) for _ in range(2)}, self.pick([False, True])
            name = self.pick(
                ["REDUCE_MAX", "REDUCE_MIN", *(["MEAN", "SUM"] * (self.kind in (FLOAT, INT8)))]
            )
            tensor = self.net.op(name, x, sorted(axes), table="Reducer", keepDims=keeps)
            result = [1 if a in axes else n for a, n in enumerate(shape) if keeps or a not in axes]
            return tensor if name.startswith("REDUCE") else self.inexact(tensor), result

    def gather(self, x, shape):
        if shape:
            axis = self.pick(range(len(shape)))
            indexes = self.random.integers(0, shape[axis], self.pick([(), (3,), (4,)]))
            given = self.pick([indexes, self.net.input(indexes.shape, INT32, indexes)])
            return self.net.op("GATHER", x, given, table="Gather", axis=axis), (
                *shape[:axis],
                *indexes.shape,
                *shape[axis + 1 :],
            )

    def tile(self, x, shape):
        times = [self.pick([1, 1, 2]) for _ in shape]
        return shape and (
            self.net.op("TILE", x, times),
            [n * t for n, t in zip(shape, times, strict=True)],
        )

    def window(self, shape, dilates=True):
        size = self.pick([(1, 1), (1, 1), (3, 3), (3, 3), (2, 5), (5, 1)])
        stride, dilation = self.pick([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2 if dilates else 1)])
        room = [n - (k - 1) * dilation for n, k in zip(shape[1:3], size, strict=True)]
        padding = self.pick([SAME, VALID]) if min(room) > 0 else SAME
        image = [-(-n // stride) for n in (shape[1:3] if padding == SAME else room)]
        return size, (stride, dilation, padding, self.pick([0, 1, 3])), (shape[0], *image)

    def conv(self, x, shape):
        if len(shape) == 4:
            (size, options, result), channels = self.window(shape), self.pick([*EXTENTS, 33, 64])
            return self.net.conv(x, (channels, *size, shape[3]), *options), (*result, channels)

    def depthwise(self, x, shape):
        if len(shape) == 4:
            (size, options, result), channels = (
                self.window(shape),
                shape[3] * self.pick([1, 1, 1, 3]),
            )
            return self.net.depthwise(x, (*size, channels), *options), (*result, channels)

    def pool(self, x, shape):
        if len(shape) == 4:
            size, (stride, _, padding, _), result = self.window(shape, dilates=False)
            name = self.pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"])
            return self.net.pool(name, x, size, stride, padding), (*result, shape[3])

    def dense(self, x, shape):
        if shape:
            units = self.pick(EXTENTS)
            weights = self.net.weights(x, (units, shape[-1]), per_channel=False)
            tensor = self.net.op(
                "FULLY_CONNECTED", x, *weights, table="FullyConnected", keepNumDims=True
            )
            return self.inexact(tensor), (*shape[:-1], units)

    def resize(self, x, shape):
        if len(shape) == 4:
            size, mode = (
                [self.pick(EXTENTS), self.pick(EXTENTS)],
                self.pick(["alignCorners", "halfPixelCenters"]),
            )
            tensor = self.net.op(
                "RESIZE_BILINEAR",
                x,
                size,
                table="ResizeBilinear",
                **{mode: self.pick([False, True])},
            )
            return self.inexact(tensor), (shape[0], *size, shape[3])


def graph(kind, choices, rank, steps, extra_outputs):
    grower = Grower(np.random.default_rng(choices), kind)
    grower.new_input(tuple(grower.pick(EXTENTS) for _ in range(rank)))
    for _ in range(steps):
        grower.grow()
    tensors = list(grower.shapes)
    outputs = [tensors[-1], *(grower.pick(tensors) for _ in range(extra_outputs))]
    return (
        grower.net.to_bytes(outputs),
        grower.net.arrays,
        [each in grower.rounded for each in outputs],
    )


def assert_close(outputs, expected, rounded):
    for output, wanted, slack in zip(outputs, expected, rounded, strict=True):
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(output, wanted, 0, 1e-4 * max(np.abs(wanted).max(), 1))
        else:
            assert np.abs(output.astype(np.int64) - wanted).max() <= slack


@pytest.mark.parametrize("number", SEEDS)
@pytest.mark.parametrize("kind", [FLOAT, INT8, UINT8, INT32], ids=lambda kind: kind[0].__name__)
def test_random_graphs(opencl, reference, kind, number):
    @seed(number * 1000 + np.dtype(kind[0]).num)
    @settings(max_examples=GRAPHS, deadline=None, database=None)
    @given(
        choices=st.integers(0, 2**32),
        rank=st.sampled_from([4, 4, 4, 4, 0, 1, 2, 3, 5]),
        steps=st.integers(2, 14),
        extra_outputs=st.integers(0, 3),
    )
    def check(**recipe):
        content, inputs, rounded = graph(kind, **recipe)
        model = nndriver.Model.from_tflite(content)
        note(" ".join(operation.type for operation in model.main.operations))
        judged = reference.prepare(model).execute(inputs)
        assert_close(judged, run_litert(content, inputs), rounded)
        assert_close(opencl.prepare(model).execute(inputs), judged, [False] * len(judged))

    check()
