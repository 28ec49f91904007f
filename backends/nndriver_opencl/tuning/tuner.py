"""Times tilings where they will run: a round is the whole graph, with a new one in each layer."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from nndriver.backend.contract import KernelTime, Progress, TuningLevel
from nndriver.graph.ir import Graph, Tensor
from nndriver.model.types import Array
from nndriver_opencl.kernels.packing import stored_constants
from nndriver_opencl.kernels.registry import write_kernel
from nndriver_opencl.kernels.syntax import ceil_div
from nndriver_opencl.kernels.tiling.cost import (
    coefficients,
    default_tiling,
    estimated_time,
    workload_terms,
)
from nndriver_opencl.kernels.tiling.layouts import Product, Tiling, legal_layouts
from nndriver_opencl.kernels.writer import Kernel
from nndriver_opencl.planning.plan import Plan, plan_of
from nndriver_opencl.planning.schedule import lay_out, schedule
from nndriver_opencl.planning.work import outside_tensors
from nndriver_opencl.runtime.device import OpenCLDevice
from nndriver_opencl.runtime.workload import GroupTooLarge, OpenCLWorkload
from nndriver_opencl.targets.hardware import Hardware
from nndriver_opencl.tuning.file import TuningFile, Winner

_ROUNDS = {TuningLevel.RAPID: 8, TuningLevel.NORMAL: 32, TuningLevel.EXHAUSTIVE: 256}
_REPEATS = 9
_FLOAT32_ERROR, _FLOAT16_ERROR = 1e-4, 5e-3

Timings = dict[Product, dict[Tiling, float]]
"""Nanoseconds."""

_log = logging.getLogger(__name__)


def tune(
    device: OpenCLDevice, file: TuningFile, graph: Graph, level: TuningLevel, progress: Progress
) -> None:
    known = file.read()
    layers = {
        kernel.layout.shape: kernel
        for kernel in schedule(graph, device.hardware).kernels
        if kernel.layout
    }
    candidates = {
        shape: [*islice(candidate_tilings(shape, kernel.target.hardware), _ROUNDS[level])]
        for shape, kernel in layers.items()
        if shape not in known or known[shape].level < level
    }
    if not candidates:
        return
    timings = time_tilings(device, graph, candidates, progress)
    fastest = {shape: min(times, key=times.__getitem__) for shape, times in timings.items()}
    pairs = {shape: _check_plans(layers[shape], tiling) for shape, tiling in fastest.items()}
    _build(device, [plan for _, *plans in pairs.values() for plan in plans])
    winners, constants = {}, stored_constants(graph)
    for shape, (inputs, *plans) in pairs.items():
        arrays = [_noise(tensor) for tensor in inputs]
        ours, plain = (
            OpenCLWorkload(device, plan, constants).attempt(arrays)[0][0] for plan in plans
        )
        if _agree(ours, plain, graph.allows_half):
            winners[shape] = Winner(fastest[shape], level)
        else:
            _log.warning("%s gives a wrong result for %s, and is not kept", fastest[shape], shape)
    file.add(winners)


def candidate_tilings(shape: Product, hardware: Hardware, seed: int = 0) -> Iterator[Tiling]:
    """The default first. Each later one is the best that is left by a randomly perturbed estimate,
    so that the estimate's own errors do not decide what is tried.
    """
    layouts, random = legal_layouts(shape, hardware), np.random.default_rng(seed)
    terms = np.array([workload_terms(each, hardware) for each in layouts])
    estimates = np.array([estimated_time(each, hardware) for each in layouts])
    tried = np.zeros(len(layouts))
    for _ in layouts:
        best = np.argmin(estimates + tried)
        tried[best] = np.inf
        yield layouts[best].tiling
        if hardware.is_gpu:
            perturbed = np.add(coefficients(shape), 0.1) * random.lognormal(0, 0.8, terms.shape[1])
            estimates = terms @ perturbed * random.lognormal(0, 0.1, len(layouts))


def time_tilings(
    device: OpenCLDevice,
    graph: Graph,
    candidates: Mapping[Product, Sequence[Tiling]],
    progress: Progress,
) -> Timings:
    def choose(number: int, shape: Product, hardware: Hardware) -> Tiling:
        own = candidates.get(shape, ())
        return own[number] if number < len(own) else default_tiling(shape, hardware)

    inputs = [_noise(tensor) for tensor in graph.inputs]
    rounds = max(map(len, candidates.values()), default=0)
    timings: Timings = defaultdict(dict)
    together = min(device.compiler.workers.most + 1, 8)  # Enough to keep the builders busy.
    for first in range(0, rounds, together):
        progress(first, rounds)
        numbers = range(first, min(first + together, rounds))
        schedules = [schedule(graph, device.hardware, partial(choose, n)) for n in numbers]
        plans = [plan_of(each) for each in schedules]
        _build(device, plans)
        for tried, plan in zip(schedules, plans, strict=True):
            totals: dict[tuple[Product, Tiling], list[float]] = defaultdict(list)
            try:
                workload = OpenCLWorkload(device, plan, stored_constants(graph))
            except GroupTooLarge:
                continue
            times = _median_times(workload, inputs)
            for kernel, time in zip(tried.kernels, times, strict=True):
                if kernel.layout and kernel.layout.shape in candidates:
                    totals[kernel.layout.shape, kernel.layout.tiling].append(time)
            for (shape, tiling), each in totals.items():
                timings[shape].setdefault(tiling, statistics.mean(each))
    progress(rounds, rounds)
    return timings


def _build(device: OpenCLDevice, plans: list[Plan]) -> None:
    device.compiler.programs(launch.source for plan in plans for launch in plan.launches)


def _median_times(workload: OpenCLWorkload, inputs: list[Array]) -> list[float]:
    runs: list[list[KernelTime]] = [[] for _ in range(_REPEATS)]
    for times in runs:
        workload.attempt(inputs, times)
    return [statistics.median(k.duration_ns for k in same) for same in zip(*runs, strict=True)]


def _noise(tensor: Tensor) -> Array:
    random = np.random.default_rng(tensor.size)
    if tensor.is_float:
        return random.standard_normal(tensor.shape, np.float32).astype(tensor.dtype)
    if tensor.quantization is None:  # Perhaps an index, and then surely a legal one.
        return np.zeros(tensor.shape, tensor.dtype)
    limits = np.iinfo(tensor.dtype)
    return np.asarray(random.integers(limits.min, limits.max, tensor.shape, tensor.dtype, True))


def _plainest_tiling(shape: Product, hardware: Hardware) -> Tiling:
    return Tiling(1, min(ceil_div(shape.pixels, 2), 32, hardware.max_group_size), 1, 1)


def _check_plans(kernel: Kernel, tiling: Tiling) -> tuple[tuple[Tensor, ...], Plan, Plan]:
    """The layer's inputs, the layer alone with the tiling, and the layer in its plainest form."""
    target = replace(kernel.target, variables={})
    portable = target.hardware.portable()
    inputs = tuple(target.as_stored(t) for t in outside_tensors(kernel.group) if t.data is None)
    ours, plain = (
        plan_of(lay_out([write_kernel(kernel.group, each)], {}, inputs, (kernel.output,)))
        for each in (
            replace(target, choose_tiling=lambda *_: tiling),
            replace(target, choose_tiling=_plainest_tiling, hardware=portable),
        )
    )
    return inputs, ours, plain


def _agree(ours: Array, plain: Array, half: bool) -> bool:
    if plain.dtype.kind != "f":
        return np.array_equal(ours, plain)
    bound = _FLOAT16_ERROR if half or plain.dtype == np.float16 else _FLOAT32_ERROR
    largest = float(np.abs(plain[np.isfinite(plain)]).max(initial=0))
    return np.allclose(ours.astype(np.float32), plain, 0, bound * largest, equal_nan=True)
