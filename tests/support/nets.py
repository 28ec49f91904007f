"""Builds small .tflite files, and holds a device against LiteRT on them."""

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

import nndriver
from nndriver.formats.tflite.reader import TfliteFile
from nndriver.formats.tflite.writer import TfliteWriter
from tests.support.litert import run_litert
from tests.support.models import assert_agree, noise
from tests.support.widening import with_float_weights

SAME, VALID = 0, 1

FLOAT = (np.float32, 0, 0)
INT32, INT64, BOOL = (np.int32, 0, 0), (np.int64, 0, 0), (np.bool_, 0, 0)
UINT8, INT8, INT16 = (np.uint8, 0.03, 120), (np.int8, 0.03, -5), (np.int16, 0.0002, 0)


class Handle(int):
    """A tensor, where a list or an array is the value of a constant."""


class Net:
    """A kind is (dtype, scale, zero point). Computed tensors get no shape: runtimes infer it."""

    def __init__(self):
        self.writer = TfliteWriter()
        self.inputs, self.arrays, self.kinds = [], [], {}

    def tensor(self, shape, kind=FLOAT, **details):
        dtype, scale, zero_point = kind
        scales = np.atleast_1d(scale).tolist() if np.any(scale) else ()
        handle = Handle(
            self.writer.tensor(shape, dtype, scales=scales, zero_point=zero_point, **details)
        )
        self.kinds[handle] = kind
        return handle

    def input(self, shape, kind=FLOAT, values=None):
        """It is fed noise, unless it is given values."""
        real = tuple(map(abs, shape))
        seed = len(self.inputs)
        self.arrays.append(
            noise(real, kind[0], seed)
            if values is None
            else np.asarray(values, kind[0]).reshape(real)
        )
        self.inputs.append(self.tensor(shape, kind))
        return self.inputs[-1]

    def constant(self, values, kind=None, **details):
        array = np.asarray(values)
        kind = kind or {"f": FLOAT, "b": BOOL}.get(array.dtype.kind, INT32)
        return self.tensor(array.shape, kind, data=array, **details)

    def op(self, name, *inputs, table=None, to=None, count=None, **options):
        """`to` is the output's kind, by default the first input's. `count` asks for a list."""
        handles = [
            -1 if each is None else each if isinstance(each, Handle) else self.constant(each)
            for each in inputs
        ]
        kinds = (
            to
            if isinstance(to, list)
            else [to or self.kinds[handles[0]]] * (1 if count is None else count)
        )
        outputs = [self.tensor((), kind) for kind in kinds]
        version = 2 if name == "BROADCAST_TO" else 1  # LiteRT has dropped its first.
        self.last = self.writer.operator(name, handles, outputs, table, version, **options)
        return outputs if count is not None or isinstance(to, list) else outputs[0]

    def weights(self, data, shape, axis=0, per_channel=True, hybrid=False):
        """Weights and a bias to go with `data`, scaled to keep the result in range."""
        dtype, scale, _ = self.kinds[data]
        channels, step = shape[axis], 0.6 / 64 / np.sqrt(np.prod(shape) / shape[axis])
        if dtype is np.float32 and not hybrid:
            return self.constant(noise(shape) * np.float32(step * 64)), self.constant(
                noise((channels,))
            )
        stored = np.maximum(noise(shape, np.int8), -127)
        if dtype is np.uint8:
            weights = self.constant(noise(shape, np.uint8), (np.uint8, step, 133))
        else:
            step = step * np.linspace(0.5, 1.5, channels) if per_channel else step
            weights = self.constant(stored, (np.int8, step, 0), axis=axis)
        if hybrid:
            return weights, self.constant(noise((channels,)))
        bias_type = np.int64 if dtype is np.int16 else np.int32
        return weights, self.constant(
            noise((channels,), np.int8).astype(bias_type) * 7, (bias_type, step * scale, 0)
        )

    def conv(self, data, shape, stride=1, dilation=1, padding=SAME, activation=0, **weights):
        return self._windowed(
            "CONV_2D",
            "Conv2D",
            data,
            self.weights(data, shape, **weights),
            stride,
            dilation,
            padding,
            activation,
        )

    def depthwise(self, data, shape, stride=1, dilation=1, padding=SAME, activation=0, **weights):
        tensors = self.weights(data, (1, *shape), 3, **weights)
        return self._windowed(
            "DEPTHWISE_CONV_2D",
            "DepthwiseConv2D",
            data,
            tensors,
            stride,
            dilation,
            padding,
            activation,
        )

    def _windowed(self, name, table, data, tensors, stride, dilation, padding, activation):
        return self.op(
            name,
            data,
            *tensors,
            table=table,
            padding=padding,
            strideW=stride,
            strideH=stride,
            dilationWFactor=dilation,
            dilationHFactor=dilation,
            fusedActivationFunction=activation,
        )

    def pool(self, name, data, size, stride=1, padding=SAME):
        window = {
            "filterHeight": size[0],
            "filterWidth": size[1],
            "strideW": stride,
            "strideH": stride,
        }
        return self.op(name, data, table="Pool2D", padding=padding, **window)

    def binary(self, name, first, second, **options):
        table = name.title() if name in ("ADD", "SUB", "MUL", "DIV") else None
        return self.op(name, first, second, table=table, **options)

    def opaque_round(self, data):
        """Rounds to an integer, with an operator that the driver does not model."""
        return self.op("FAKE_QUANT", data, table="FakeQuant", min=-32768, max=32767, numBits=16)

    def end_subgraph(self, outputs):
        self.writer.set_boundary(self.inputs, outputs if isinstance(outputs, list) else [outputs])

    def subgraph(self, build):
        """Writes the subgraph that `build(net)` makes, and gives its index."""
        inner, outer = Net(), self.writer.subgraph
        inner.writer = self.writer
        self.writer.begin_subgraph()
        index = len(self.writer.root.subgraphs) - 1
        inner.end_subgraph(build(inner))
        self.writer.subgraph = outer
        return index

    def to_bytes(self, outputs):
        self.end_subgraph(outputs)
        return self.writer.to_bytes()


def built(build):
    """The bytes and inputs of the net that `build(net)` makes."""
    net = Net()
    return net.to_bytes(build(net)), net.arrays


def assert_within_a_step(outputs, expected, prepared, steps=1):
    for output, wanted, info in zip(outputs, expected, prepared.outputs, strict=True):
        if info.scale:
            assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
            assert np.abs(output.astype(np.int64) - wanted).max(initial=0) <= steps
        else:
            assert_agree([output], [wanted])


def check_against_litert(device, build, steps=1):
    """Gives the prepared model and its outputs."""
    content, inputs = built(build)
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    outputs = prepared.execute(inputs)
    # LiteRT's reference kernel for this one leaves out a neighbour, unlike its usual kernel.
    faulty = "LOCAL_RESPONSE_NORMALIZATION" in TfliteFile(content).operator_names()
    kernels = OpResolverType.BUILTIN if faulty else OpResolverType.BUILTIN_REF
    judged = with_float_weights(content)  # LiteRT would round the data of a hybrid layer.
    assert_within_a_step(outputs, run_litert(judged, inputs, kernels), prepared, steps)
    return prepared, outputs
