"""The backend contract, on OpenCL."""

import pyopencl as cl

from nndriver.graph.ir import Graph, Node
from nndriver.runtime.backend import Backend, DeviceType, Workload
from nndriver_opencl.codegen.registry import has_kernel
from nndriver_opencl.device import as_driver_error, find_device
from nndriver_opencl.schedule import schedule
from nndriver_opencl.workload import OpenCLWorkload

_MAX_ELEMENTS = 2**31 - 2**16  # Kernels index in 32 bits, and round sizes up to whole groups.


class OpenCLBackend(Backend):
    preference = 10
    exact_integers = True

    def __init__(self) -> None:
        self.opencl = find_device()
        self.device = self.opencl.name
        self.device_type = self.opencl.type
        self.automatic = self.device_type is not DeviceType.CPU

    def refusal(self, node: Node) -> str | None:
        if not has_kernel(node):
            return f"there is no OpenCL kernel for {node.op}"
        if any(tensor.size > _MAX_ELEMENTS for tensor in node.inputs + node.outputs):
            return f"a tensor has more than {_MAX_ELEMENTS} elements"
        return None

    def compile(self, graph: Graph) -> Workload:
        try:
            return OpenCLWorkload(self.opencl, schedule(graph, self.opencl.hardware))
        except cl.Error as error:
            raise as_driver_error(error) from error
