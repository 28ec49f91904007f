"""The backend contract, on OpenCL."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from nndriver.backend.contract import (
    Backend,
    DeviceTensor,
    DeviceType,
    Progress,
    TuningLevel,
    Workload,
)
from nndriver.errors import DriverError, require
from nndriver.graph.ir import Graph, Node
from nndriver.model.types import Array, Shape
from nndriver_opencl.building.cache import Cache
from nndriver_opencl.kernels.packing import stored_constants
from nndriver_opencl.kernels.registry import missing_kernel
from nndriver_opencl.kernels.tiling.layouts import Product
from nndriver_opencl.planning.plan import Plan, plan_of
from nndriver_opencl.planning.schedule import schedule
from nndriver_opencl.runtime.adapters import adapted
from nndriver_opencl.runtime.device import driver_errors
from nndriver_opencl.runtime.discovery import candidates, count_peers, find_device
from nndriver_opencl.runtime.memory import pinned_bytes
from nndriver_opencl.runtime.preloading import preload
from nndriver_opencl.runtime.tensors import OpenCLTensor
from nndriver_opencl.runtime.workload import GroupTooLarge, OpenCLWorkload
from nndriver_opencl.runtime.zero_copy import MOST_FETCHED_BYTES
from nndriver_opencl.targets.hardware import Hardware
from nndriver_opencl.tuning.file import TuningFile, Winner, tuned_tiling
from nndriver_opencl.tuning.plan_cache import PlanCache
from nndriver_opencl.tuning.tuner import tune

_MAX_ELEMENTS = 2**31 - 2**16  # Kernels index in 32 bits, and round sizes up to whole groups.
_SOURCE_PER_LAYER = 6000

_log = logging.getLogger(__name__)


def _level_from(environment: Mapping[str, str]) -> TuningLevel | None:
    name = environment.get("NNDRIVER_TUNE", "").upper()
    known = ("", *TuningLevel.__members__)
    require(name in known, f"NNDRIVER_TUNE must be rapid, normal or exhaustive, not {name!r}")
    return TuningLevel[name] if name else None


class OpenCLBackend(Backend):
    """Compiles graphs for the best OpenCL device that works."""

    preference = 10
    exact_integers = True
    uncharged_weight_copies = 0

    def __init__(
        self, environment: Mapping[str, str] = os.environ, preloaded: cl.Context | None = None
    ) -> None:
        cache = Cache.from_environment(environment)
        self.opencl = find_device(cache, environment, preloaded)
        self._plans = PlanCache(cache)
        self._tuning_file = TuningFile(self.opencl.name)
        self._tunes_at = _level_from(environment)
        self.device = self.opencl.name
        self.device_type = self.opencl.type
        self.automatic = self.device_type is not DeviceType.CPU
        self.peers = count_peers(self.opencl, environment)

    @classmethod
    def begin_opening(cls) -> Callable[[], Backend]:
        """Returns what gives the backend. The drivers load in the background until then."""
        if cls.__init__ is not OpenCLBackend.__init__:  # A subclass's may take no arguments.
            return cls
        environment = dict(os.environ)  # The program may change it, to open a second device.
        context = preload(partial(candidates, environment))
        return lambda: cls(environment, context.result())

    def refusal(self, node: Node) -> str | None:
        if reason := missing_kernel(node):
            return f"{reason}; add reference to compute to run it"
        for tensor in node.inputs + node.outputs:
            if (size := tensor.size) > _MAX_ELEMENTS:
                return f"a tensor has more than {_MAX_ELEMENTS} elements"
            if size * tensor.dtype.itemsize > (most := self.opencl.hardware.buffer_bytes):
                return f"a tensor is over {most} bytes, the largest buffer that the device allows"
        return None

    def compile(self, graph: Graph) -> Workload:
        graph, adapt = adapted(graph)
        with driver_errors():
            if self._tunes_at:
                try:
                    tune(self.opencl, self._tuning_file, graph, self._tunes_at, lambda *_: None)
                except DriverError as error:  # A damaged file or a full disk costs only speed.
                    _log.warning("not tuned: %s", error.message)
            return adapt(self._load(graph, self.opencl.hardware))

    def tune(self, graph: Graph, level: TuningLevel, progress: Progress) -> str:
        with driver_errors():
            tune(self.opencl, self._tuning_file, adapted(graph)[0], level, progress)
        self.compile(graph)  # So that the next start is a warm one.
        return str(self._tuning_file.path)

    def is_lost(self) -> bool:
        return self.opencl.is_lost()

    def pinned_bytes(self, size: int) -> Array:
        queue, zero_copy, subject = self.opencl.queue, self.opencl.zero_copy, "a host array"
        with driver_errors():
            host = (
                zero_copy
                and size <= MOST_FETCHED_BYTES
                and zero_copy.allocate(queue, size, subject)
            )
            return (host.memory if host else pinned_bytes(queue, size, subject))[:size]

    def device_tensor(self, dtype: np.dtype[Any], shape: Shape) -> DeviceTensor:
        self.opencl.check_buffer(math.prod(shape) * dtype.itemsize, "a tensor")
        return OpenCLTensor(self.opencl.queue, dtype, shape)

    def _load(self, graph: Graph, hardware: Hardware) -> Workload:
        """Only a built kernel tells how large its group may be, so a plan may be made again."""
        try:
            return OpenCLWorkload(self.opencl, self._plan(graph, hardware), stored_constants(graph))
        except GroupTooLarge as error:
            if not 0 < error.allowed < hardware.max_group_size:
                raise
            return self._load(graph, replace(hardware, max_group_size=error.allowed))

    def _plan(self, graph: Graph, hardware: Hardware) -> Plan:
        try:
            winners = self._tuning_file.read()
        except DriverError as error:
            _log.warning("running untuned: %s", error.message)
            winners = {}
        make = partial(self._new_plan, graph, hardware, winners)
        return self._plans.get(graph, hardware, winners, make)

    def _new_plan(
        self, graph: Graph, hardware: Hardware, winners: dict[Product, Winner]
    ) -> tuple[Plan, list[Product]]:
        # Build workers take longer to start than the plan takes to make.
        layers = sum(node.op == "CONV_2D" for node in graph.nodes)
        self.opencl.compiler.workers.expect(min(layers // 8, 3), layers * _SOURCE_PER_LAYER)
        ordered = schedule(graph, hardware, partial(tuned_tiling, winners))
        shapes = {kernel.layout.shape for kernel in ordered.kernels if kernel.layout}
        is_tuned = bool(shapes) and shapes <= winners.keys()
        return plan_of(ordered, fewest_launches=is_tuned), list(shapes)
