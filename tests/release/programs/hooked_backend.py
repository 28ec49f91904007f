"""The docs' example backend, with every optional hook. It uses only released public names."""

import numpy as np
from my_package import Negation, NegationBackend

from nndriver.graph.ir import Graph, Node
from nndriver.runtime.backend import DeviceTensor, DeviceType, KernelTime, TuningLevel

calls = set()
"""The hooks that the driver has called."""


class Tensor(DeviceTensor):
    def __init__(self, dtype, shape):
        self.dtype, self.shape, self.array = dtype, shape, np.full(shape, np.nan, dtype)

    def read(self):
        return self.array.copy()

    def write(self, array):
        self.array[...] = array


class HookedNegation(Negation):
    def run_on_device(self, inputs, targets):
        calls.add("run_on_device")
        results = self.run([x.read() if isinstance(x, DeviceTensor) else x for x in inputs])
        for target, result in zip(targets, results, strict=True):
            if target is not None:
                target.write(result)
        return [target or result for target, result in zip(targets, results, strict=True)]

    def profile(self, inputs):
        calls.add("profile")
        origins = tuple(node.origin for node in self.graph.nodes)
        return self.run(inputs), [KernelTime("negate", origins, 1234, 0, 32, 4)]


class HookedBackend(NegationBackend):
    device_type = DeviceType.ACCELERATOR
    automatic = False

    def refusal(self, node):
        assert isinstance(node, Node)
        return super().refusal(node)

    def compile(self, graph):
        assert isinstance(graph, Graph)
        return HookedNegation(graph)

    def tune(self, graph, level, progress):
        progress(1, 1)
        return f"{len(graph.nodes)} nodes at {TuningLevel(level).name}"

    def pinned_bytes(self, size):
        calls.add("pinned_bytes")
        return np.zeros(size, np.uint8)

    def device_tensor(self, dtype, shape):
        calls.add("device_tensor")
        return Tensor(dtype, shape)
