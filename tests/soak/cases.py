"""Models, and what they give by NumPy alone.

Weights and inputs are small whole numbers, so every sum is exact in any order and on any backend.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import nndriver
from tests.formats.tflite import stateful
from tests.support.models import I32, NONE, RELU, SAME, Builder
from tests.support.nets import Net, built

_WIDTHS = (64, 32, 16)
_IMAGE = (1, 32, 32, 8)  # Large enough to go by shared memory.
_MOST_ROWS = 10  # More shapes than a model keeps plans for.


@dataclass(frozen=True)
class Case:
    model: nndriver.Model
    draw: Callable
    """From a random generator to new inputs."""
    expect: Callable
    file: bytes = b""


def whole(random, shape, most=100):
    return random.integers(-most, most + 1, shape).astype(np.float32)


def dense(random, as_tflite):
    """Two layers, with new weights each time."""
    (w1, b1), (w2, b2) = (
        (whole(random, (_WIDTHS[n + 1], _WIDTHS[n]), 3), whole(random, _WIDTHS[n + 1]))
        for n in range(2)
    )
    shape, file = (1, _WIDTHS[0]), b""
    if as_tflite:
        n, table = Net(), "FullyConnected"
        n.inputs.append(x := n.tensor(shape, name="x"))
        hidden = n.op("FULLY_CONNECTED", x, w1, b1, table=table, fusedActivationFunction=RELU)
        file = n.to_bytes(n.op("FULLY_CONNECTED", hidden, w2, b2, table=table))
        model = nndriver.Model.from_tflite(file)
    else:
        b = Builder()
        hidden = b.op("FULLY_CONNECTED", b.input(shape), b.constant(w1), b.constant(b1), RELU)
        model = b.model(b.op("FULLY_CONNECTED", hidden, b.constant(w2), b.constant(b2), NONE))
    return Case(
        model,
        lambda random: [whole(random, shape)],
        lambda x: np.maximum(x @ w1.T + b1, 0) @ w2.T + b2,
        file,
    )


def image(random):
    b, depth = Builder(), _IMAGE[-1]
    weights, bias, x = whole(random, (depth, depth), 3), whole(random, depth), b.input(_IMAGE)
    mixed = b.op(
        "CONV_2D", x, b.constant(weights[:, None, None]), b.constant(bias), SAME, 1, 1, RELU
    )
    return Case(
        b.model(b.op("ADD", mixed, x, NONE)),
        lambda random: [whole(random, _IMAGE)],
        lambda x: np.maximum(x @ weights.T + bias, 0) + x,
    )


def any_rows():
    b = Builder()
    return Case(
        b.model(b.op("NEG", b.input([0, 8]))),
        lambda random: [whole(random, (random.integers(1, _MOST_ROWS + 1), 8))],
        np.negative,
    )


def pick():
    b = Builder()
    return Case(
        b.model(b.op("GATHER", b.input([32]), 0, b.input([8], I32))),
        lambda random: [whole(random, 32), random.integers(0, 32, 8, np.int32)],
        np.take,
    )


def running_total():
    """It expects a stream's inputs so far."""
    return Case(
        nndriver.Model.from_tflite(built(stateful.accumulator)[0]),
        lambda random: [whole(random, 2)],
        lambda *inputs: sum(inputs, np.float32([-1, -2])),
    )


def named():
    """The one that the service is started with."""
    return dense(np.random.default_rng(0), as_tflite=True)


def common():
    """The same for every client, so that their runs meet in batches."""
    random = np.random.default_rng(1)
    return [dense(random, as_tflite=False), image(random), any_rows(), pick(), named()]
