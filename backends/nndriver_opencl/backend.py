"""The backend contract, on OpenCL."""

import logging
import pickle
from functools import cache, partial
from pathlib import Path

import pyopencl as cl

from nndriver.errors import DriverError
from nndriver.graph import ir
from nndriver.graph.ir import Graph, Node
from nndriver.model.types import Array
from nndriver.runtime.backend import Backend, DeviceType, Progress, TuningLevel, Workload
from nndriver_opencl.cache import Cache, digest
from nndriver_opencl.codegen.registry import has_kernel
from nndriver_opencl.device import as_driver_error, find_device
from nndriver_opencl.plan import Plan, plan_of
from nndriver_opencl.schedule import schedule
from nndriver_opencl.transfers import pinned_bytes
from nndriver_opencl.tuner import tune
from nndriver_opencl.tunings import TuningFile, tuned_tiling
from nndriver_opencl.workload import OpenCLWorkload

_MAX_ELEMENTS = 2**31 - 2**16  # Kernels index in 32 bits, and round sizes up to whole groups.

_log = logging.getLogger(__name__)


@cache
def _code_digest() -> bytes:
    """Of all that turns a graph into a plan: a version number would miss an edit in place."""
    folders = (Path(__file__).parent, Path(ir.__file__).parent)
    files = (path for each in folders for kind in ("py", "cl") for path in each.rglob(f"*.{kind}"))
    return digest(*(path.read_bytes() for path in sorted(files)))


class OpenCLBackend(Backend):
    preference = 10
    exact_integers = True

    def __init__(self) -> None:
        self._cache = Cache.from_environment()
        self.opencl = find_device(self._cache)
        self._tuning_file = TuningFile(self.opencl.name)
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
            return OpenCLWorkload(self.opencl, self._plan(graph))
        except cl.Error as error:
            raise as_driver_error(error) from error

    def tune(self, graph: Graph, level: TuningLevel, progress: Progress) -> str:
        try:
            tune(self.opencl, self._tuning_file, graph, level, progress)
            self.compile(graph)  # So that the next start is a warm one.
        except cl.Error as error:
            raise as_driver_error(error) from error
        return str(self._tuning_file.path)

    def allocate(self, size: int) -> Array:
        try:
            return pinned_bytes(cl.CommandQueue(self.opencl.context), size)[:size]
        except cl.Error as error:
            raise as_driver_error(error) from error

    def _plan(self, graph: Graph) -> Plan:
        try:
            winners = self._tuning_file.read()
        except DriverError as error:
            _log.warning("running untuned: %s", error.message)
            winners = {}
        hardware, choose = self.opencl.hardware, partial(tuned_tiling, winners)
        if self._cache.folder is None:
            return plan_of(schedule(graph, hardware, choose))
        # Pickled only to be hashed. Nothing is ever loaded that way.
        key = digest(_code_digest(), pickle.dumps((graph, hardware, winners)))
        if content := self._cache.get(key):
            return Plan.from_bytes(content)
        plan = plan_of(schedule(graph, hardware, choose))
        self._cache.put(key, plan.to_bytes())
        return plan
