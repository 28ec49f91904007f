"""Trains the demo's digit classifier in NumPy, on digits that it draws, and writes the .tflite."""

from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.lib.stride_tricks import sliding_window_view
from rich.progress import track

from nndriver.demo.digits import SIDE, draw_digit
from nndriver.formats.tflite.writer import TfliteWriter

TARGET = Path(__file__).parents[1] / "driver/nndriver/demo/digits.tflite"
WEIGHT_SHAPES = [(16, 3, 3, 1), (32, 3, 3, 16), (10, 3 * 3 * 32)]
STEPS, BATCH = 3000, 64


def draw_many(count, random):
    labels = random.integers(0, 10, count)
    return np.stack([draw_digit(label, random) for label in labels]), labels


def patches(images):
    """The 3x3 windows at stride 2, as [image, row, column, window row, window column, channel]."""
    return np.moveaxis(sliding_window_view(images, (3, 3), (1, 2))[:, ::2, ::2], 3, 5)


def forward(parameters, images):
    w1, b1, w2, b2, w3, b3 = parameters
    first = np.maximum(np.tensordot(patches(images), np.moveaxis(w1, 0, 3), 3) + b1, 0)
    second = np.maximum(np.tensordot(patches(first), np.moveaxis(w2, 0, 3), 3) + b2, 0)
    return first, second, second.reshape(len(images), -1) @ w3.T + b3


def gradients(parameters, images, labels):
    first, second, logits = forward(parameters, images)
    powers = np.exp(logits - logits.max(1, keepdims=True))
    d_logits = (powers / powers.sum(1, keepdims=True) - np.eye(10)[labels]) / len(labels)
    d_second = (d_logits @ parameters[4]).reshape(second.shape) * (second > 0)
    d_first = np.zeros(first.shape)
    for row, column in np.ndindex(3, 3):
        taps = parameters[2][:, row, column]
        d_first[:, row : row + 5 : 2, column : column + 5 : 2] += d_second @ taps
    d_first *= first > 0
    pixels = (0, 1, 2)
    return [
        np.tensordot(d_first, patches(images), (pixels, pixels)),
        d_first.sum(pixels),
        np.tensordot(d_second, patches(first), (pixels, pixels)),
        d_second.sum(pixels),
        d_logits.T @ second.reshape(len(labels), -1),
        d_logits.sum(0),
    ]


def train(random):
    images, labels = draw_many(30_000, random)
    parameters = []
    for shape in WEIGHT_SHAPES:
        parameters += [random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape), np.zeros(shape[0])]
    velocities = [np.zeros_like(each) for each in parameters]
    for step in track(range(STEPS), "Training"):
        chosen = random.integers(0, len(labels), BATCH)
        slopes = gradients(parameters, images[chosen], labels[chosen])
        for parameter, velocity, slope in zip(parameters, velocities, slopes, strict=True):
            velocity *= 0.9
            velocity -= 0.05 * (1 - step / STEPS) * slope
            parameter += velocity
    return parameters


def to_tflite(parameters):
    writer = TfliteWriter()
    w1, b1, w2, b2, w3, b3 = (writer.constant(each.astype(np.float32)) for each in parameters)
    image = writer.tensor((-1, SIDE, SIDE, 1), name="image")
    first, second = writer.tensor((-1, 7, 7, 16)), writer.tensor((-1, 3, 3, 32))
    logits, probabilities = writer.tensor((-1, 10)), writer.tensor((-1, 10), name="probabilities")
    options = {
        "padding": schema.Padding.VALID,
        "strideW": 2,
        "strideH": 2,
        "fusedActivationFunction": schema.ActivationFunctionType.RELU,
    }
    writer.operator("CONV_2D", [image, w1, b1], [first], "Conv2D", **options)
    writer.operator("CONV_2D", [first, w2, b2], [second], "Conv2D", **options)
    writer.operator("FULLY_CONNECTED", [second, w3, b3], [logits], "FullyConnected")
    writer.operator("SOFTMAX", [logits], [probabilities], "Softmax", beta=1.0)
    writer.set_boundary([image], [probabilities])
    return writer.to_bytes()


if __name__ == "__main__":
    random = np.random.default_rng(0)
    parameters = train(random)
    images, labels = draw_many(5000, random)
    accuracy = np.mean(forward(parameters, images)[2].argmax(1) == labels)
    TARGET.write_bytes(to_tflite(parameters))
    print(f"wrote {TARGET.name}: {accuracy:.1%} right on digits that it was not trained on")
