"""torchvision's classifiers with seeded weights, as a torch module and as an nndriver Model.

It needs torch and torchvision, which the project itself does not.
"""

import operator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torchvision
from torch import fx, nn
from torch.fx.experimental.optimization import fuse

import nndriver
from nndriver.model.types import OperandType
from nndriver.v1 import model_pb2

IMAGE_SHAPE = (224, 224, 3)

_ACTIVATIONS = {nn.ReLU: 1, nn.ReLU6: 3}
_CALIBRATION_IMAGES = 4
_RESIDUAL_GAIN = 0.3


@dataclass(frozen=True)
class Topology:
    module: fx.GraphModule
    """Batch norm is folded. It takes NCHW and is shared: copy it before moving or casting it."""
    model: nndriver.Model
    """The same weights. It takes NHWC."""


def build(name, batch=1):
    module = seeded_module(name)
    return Topology(module, _Converter(module, batch).model())


def images(batch, seed=0):
    """NHWC. Each has its own colour and contrast, so that the rows of a result differ."""
    random = np.random.default_rng(seed)
    contrast, colour = random.uniform(0.5, 1.5, (2, batch, 1, 1, 3))
    noise = random.standard_normal((batch, *IMAGE_SHAPE), np.float32)
    return (noise * contrast + colour - 1).astype(np.float32)


@cache
@torch.no_grad()
def seeded_module(name):
    """Batch norm gets the statistics of real activations, so that values stay near 1 throughout."""
    torch.manual_seed(0)
    network = torchvision.models.get_model(name, weights=None)
    # Left at full gain and no bias, a random network doubles an error every few layers.
    ends_branch = {
        node.args[side].target
        for node in fx.symbolic_trace(network).graph.nodes
        if node.target is operator.add
        for side in (0, 1)
        if len(node.args[side].users) == 1
    }
    for path, layer in network.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.8, 1.2).mul_(_RESIDUAL_GAIN if path in ends_branch else 1)
            layer.bias.uniform_(0.5, 1.5).mul_(0.1 if path in ends_branch else 1)
    network.train()(torch.from_numpy(images(_CALIBRATION_IMAGES, seed=1)).permute(0, 3, 1, 2))
    return fuse(network.eval()).requires_grad_(False)


class _Converter:
    """Writes an operation list, with each activation fused into its producer as converters do."""

    def __init__(self, module, batch):
        self._layers = dict(module.named_modules())
        self._list = model_pb2.OperationList()
        self._main = self._list.main
        self._operands = {}
        self._batch = batch
        for node in module.graph.nodes:
            self._operands[node] = self._convert(node)

    def model(self):
        return nndriver.Model.from_operation_list(self._list)

    def _convert(self, node):
        if node.op == "placeholder":
            shape = (self._batch, *IMAGE_SHAPE)
            self._main.inputs.append(self._operand("TENSOR_FLOAT32", "SUBGRAPH_INPUT", shape))
            return self._main.inputs[-1]
        data, layer = self._operands[node.args[0]], self._layer(node)
        if node.op == "output":
            self._main.operands[data].lifetime = "SUBGRAPH_OUTPUT"
            self._main.outputs.append(data)
            return data
        if type(layer) in _ACTIVATIONS:
            assert self._activation(node.args[0]), f"{node} has no producer to join"
            return data
        if isinstance(layer, nn.Dropout) or node.target is torch.flatten:
            return data
        activation = self._activation(node)
        if isinstance(layer, nn.Conv2d):
            return self._convolution(data, layer, activation)
        if isinstance(layer, nn.Linear):
            weights = map(self._tensor, (layer.weight, layer.bias))
            return self._operation("FULLY_CONNECTED", [data, *weights], [activation])
        if isinstance(layer, nn.MaxPool2d):
            window = [layer.padding] * 4 + [layer.stride] * 2 + [layer.kernel_size] * 2
            return self._operation("MAX_POOL_2D", [data], [*window, activation])
        if node.target is operator.add:
            return self._operation("ADD", [data, self._operands[node.args[1]]], [activation])
        if node.target is nn.functional.adaptive_avg_pool2d or isinstance(
            layer, nn.AdaptiveAvgPool2d
        ):
            return self._operation("MEAN", [data, self._constant([1, 2], "TENSOR_INT32")], [0])
        raise NotImplementedError(f"{node.format_node()} has no conversion")

    def _convolution(self, data, layer, activation):
        (top, left), (down, across) = layer.padding, layer.stride
        window = [left, left, top, top, across, down]
        if layer.groups == 1:
            name, weights = "CONV_2D", layer.weight.permute(0, 2, 3, 1)
        else:
            assert layer.groups == layer.in_channels == layer.out_channels
            name, weights = "DEPTHWISE_CONV_2D", layer.weight.permute(1, 2, 3, 0)
            window.append(1)
        inputs = [data, self._tensor(weights), self._tensor(layer.bias)]
        return self._operation(name, inputs, [*window, activation])

    def _layer(self, node):
        return self._layers[node.target] if node.op == "call_module" else None

    def _activation(self, node):
        user, *others = node.users
        return 0 if others else _ACTIVATIONS.get(type(self._layer(user)), 0)

    def _operation(self, name, inputs, integers):
        scalars = [self._constant(each, "INT32") for each in integers]
        output = self._operand("TENSOR_FLOAT32", "TEMPORARY_VARIABLE")
        self._main.operations.add(type=name, inputs=[*inputs, *scalars], outputs=[output])
        return output

    def _tensor(self, tensor):
        return self._constant(tensor.numpy(), "TENSOR_FLOAT32")

    def _constant(self, values, kind):
        array = np.asarray(values, OperandType[kind].dtype)
        return self._operand(kind, "CONSTANT_COPY", array.shape, array.tobytes())

    def _operand(self, kind, lifetime, dimensions=(), data=b""):
        self._main.operands.add(type=kind, lifetime=lifetime, dimensions=dimensions, data=data)
        return len(self._main.operands) - 1
