"""Runs every kernel family with each tensor in a buffer of exactly its size.

In the arena, a stray access lands in a neighbour, where Oclgrind could not see it.
"""

import re
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pyopencl as cl

import nndriver
from nndriver.backend.contract import Workload
from nndriver.engine.device import LocalDevice
from nndriver.graph.builder import constant
from nndriver.model.narrow import Encoding
from nndriver_opencl import OpenCLBackend
from nndriver_opencl.kernels import packing
from nndriver_opencl.kernels.frames import lone_source
from nndriver_opencl.kernels.operators import depthwise
from nndriver_opencl.kernels.packing import stored_constants
from nndriver_opencl.kernels.tiling.cost import default_tiling
from nndriver_opencl.kernels.tiling.layouts import Tiling
from nndriver_opencl.planning.schedule import schedule
from nndriver_opencl.runtime.adapters import adapted
from tests.backends.opencl.kernels.test_detection import selection
from tests.backends.opencl.stateful_graphs import floats
from tests.backends.opencl.transformers import (
    Matrix,
    attention,
    check,
    graph_of,
    layer_norm,
    rms_norm,
    update,
)
from tests.formats.tflite.cases import CASES
from tests.formats.tflite.stateful import STATEFUL
from tests.support.models import noise_for
from tests.support.nets import FLOAT, INT8, INT32, built


class SeparateBuffers(Workload):
    def __init__(self, device, plan, short_by, stored):
        self.device, self.plan, self.short_by = device, plan, short_by
        self.packed = {
            tensor: b"".join(each.tobytes() for each in packing.pack(stored[number].data))
            for kernel in plan.kernels
            for tensor, (number, packing) in kernel.bindings.items()
        }

    def run(self, inputs):
        context, plan = self.device.context, self.plan
        queue, buffers = cl.CommandQueue(context), {}
        given = dict(zip(plan.inputs, inputs, strict=True))

        def buffer(tensor):
            tensor = plan.owners.get(tensor, tensor)
            if tensor not in buffers:
                value = given.get(tensor, 0 if tensor.data is None else tensor.data)
                content = (
                    self.packed.get(tensor) or np.full(tensor.shape, value, tensor.dtype).tobytes()
                )
                content = content[: len(content) - self.short_by * (tensor in given)]
                buffers[tensor] = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=content)
            return buffers[tensor]

        for kernel in plan.kernels:
            source = re.sub(
                r"\((?:arena|constants|bound\d+) \+ \(size_t\)(t\d+) \* \d+\)",
                r"\1",
                lone_source(kernel),
            )
            source = re.sub(r", uint (t\d+)\b", r", __global uchar* \1", source).replace(
                " restrict", ""
            )
            launch = cl.Kernel(self.device.compiler.programs([source])[source], kernel.name)
            launch.set_args(*[None] * (2 + len(kernel.bindings)), *map(buffer, kernel.arguments))
            sizes = (kernel.groups * kernel.group_size,), (kernel.group_size,)
            cl.enqueue_nd_range_kernel(queue, launch, *sizes)
        outputs = [np.empty(tensor.shape, tensor.dtype) for tensor in plan.outputs]
        for tensor, array in zip(plan.outputs, outputs, strict=True):
            cl.enqueue_copy(queue, array, buffer(tensor))
        return outputs[:-1] if any(kernel.faults for kernel in plan.kernels) else outputs


class Exposed(OpenCLBackend):
    short_by = 0
    tiling = None

    def compile(self, graph):
        hardware = replace(self.opencl.hardware, is_gpu=True, compute_units=132)
        graph, adapt = adapted(graph)
        plan = schedule(graph, hardware, lambda *product: self.tiling or default_tiling(*product))
        return adapt(SeparateBuffers(self.opencl, plan, self.short_by, stored_constants(graph)))


def separable_block(n, kind, depth):
    x = n.input((2, 7, 7, depth), kind)
    shortcut = n.op("PAD", n.pool("MAX_POOL_2D", x, (2, 2), 2), [[0, 0], [0, 0], [0, 0], [0, 4]])
    fused = n.binary(
        "ADD", n.conv(n.depthwise(x, (3, 3, depth), 2), (depth + 4, 1, 1, depth)), shortcut
    )
    return [fused, n.depthwise(x, (3, 3, depth)), n.conv(x, (7, 3, 3, depth))]


def transformer_layers(backend):
    int4, half = Matrix(Encoding.UINT4, 13, 20, 1, True), Matrix(Encoding.FLOAT16, 6, 12)

    def layers(n, few, many, queries, keys):
        return [
            int4.times(n, rms_norm(n, few)),
            half.times(n, layer_norm(n, many)),
            int4.rows_at(n, constant([12, 0], np.int32)),
            attention(n, n.take(queries, 1, range(1)), keys, keys),
            attention(n, queries, keys, keys),
            update(n, many, n.take(many, 0, range(3)), constant([99, 1], np.int32)),
        ]

    shapes = (5, 20), (19, 12), (1, 5, 1, 12), (1, 131, 1, 12)
    check(backend, graph_of(layers, *(floats(*shape) for shape in shapes)))


def main(mode):
    backend = Exposed()
    assert "Oclgrind" in backend.device
    device = LocalDevice({"opencl": backend})

    def run(build):
        content, inputs = built(build)
        device.prepare(nndriver.Model.from_tflite(content)).execute(inputs)

    if mode == "planted":
        backend.short_by = 1
        run(CASES["CONV_2D-int8"])
        return
    for build in (*CASES.values(), STATEFUL["sequence_lstm_with_everything"]):
        run(build)
    with suppress(nndriver.DriverError):
        run(lambda n: n.op("GATHER", n.input((3, 4)), n.input((2,), INT32, [3, -1])))
    for images in (1, 2):
        boxes = device.prepare(nndriver.with_batch(selection(3, 0.0, 1), images))
        boxes.execute(noise_for(boxes))
    transformer_layers(backend)
    depthwise.default_columns = lambda *_: 4
    for backend.tiling in (Tiling(4, 2, 2, 1, 2), Tiling(2, 4, 1, 2)):
        for kind, depth in product((FLOAT, INT8), (6, 20)):
            run(partial(separable_block, kind=kind, depth=depth))
    packing._ALWAYS_COMMON_FROM_BYTES = 0
    backend.tiling = Tiling(2, 2, 3, 4, 2)  # It reaches past the last panel and the last step.
    for kind in (FLOAT, INT8):
        run(lambda n, kind=kind: n.conv(n.input((1, 2, 2, 20), kind), (30, 1, 1, 20)))


if __name__ == "__main__":
    main(sys.argv[1])
