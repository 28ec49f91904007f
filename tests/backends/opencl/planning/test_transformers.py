"""The plans that a large NVIDIA GPU gets for a decoder. These need no device."""

from dataclasses import replace

import numpy as np
import pytest

from nndriver.model.narrow import Encoding
from nndriver_opencl.kernels.registry import write_kernel
from nndriver_opencl.planning import launches, reuse
from nndriver_opencl.planning.plan import plan_of
from nndriver_opencl.planning.schedule import schedule
from nndriver_opencl.targets.hardware import Hardware
from tests.backends.opencl.stateful_graphs import floats
from tests.backends.opencl.transformers import Matrix, attention, decoder, graph_of

GPU = Hardware(True, 132, 1024, 48 * 1024, True, True, 132, parameter_bytes=4352)


def ancestors(launch):
    """For each step, all that are over before it starts."""
    found = []
    for awaited in launch.awaited:
        found.append({each for step in awaited for each in (step, *found[step])})
    return found


def longest_chain(launch):
    lengths = []
    for awaited in launch.awaited:
        lengths.append(1 + max((lengths[step] for step in awaited), default=0))
    return max(lengths)


def test_a_layer_is_five_dependent_steps_of_one_launch_and_adds_no_code(monkeypatch):
    written = []
    monkeypatch.setattr(reuse, "write_kernel", lambda *a: written.append(a) or write_kernel(*a))
    (short,) = plan_of(schedule(decoder(10), GPU)).launches
    count = len(written)
    (long,) = plan_of(schedule(decoder(20), GPU)).launches
    assert longest_chain(long) - longest_chain(short) == 5 * 10
    assert len(written) == 2 * count
    assert long.source.count("void OWN(stage)") == short.source.count("void OWN(stage)")


@pytest.mark.parametrize(("heads", "depth", "width"), [(9, 64, 576), (16, 128, 1024)])
def test_the_output_product_merges_the_parts_of_a_long_cache(heads, depth, width):
    def build(n, q, k, v):
        attended = n.reshape(attention(n, q, k, v), (1, heads * depth))
        return [Matrix(Encoding.INT8, width, heads * depth).times(n, attended)]

    caches = (floats(1, 1280, 1, depth) for _ in range(2))
    attending, _ = schedule(graph_of(build, floats(1, 1, heads, depth), *caches), GPU).kernels
    assert attending.groups == 8 * heads


@pytest.mark.parametrize("length", [1, 18])
def test_a_patch_awaits_every_fault_and_is_ordered_with_its_readers(length):
    scheduled = schedule(decoder(10, length), GPU)
    (launch,), kernels = plan_of(scheduled).launches, scheduled.kernels
    before, faults = ancestors(launch), {n for n, kernel in enumerate(kernels) if kernel.faults}
    patches = [n for n, kernel in enumerate(kernels) if kernel.output in kernel.bindings]
    assert (len(patches), len(faults)) == (20, 2)
    for patch in patches:
        assert faults <= before[patch]
        variable = kernels[patch].bindings[kernels[patch].output]
        users = {n for n, kernel in enumerate(kernels) if variable in kernel.bindings.values()}
        first, second = sorted(users)
        assert first in before[second]


@pytest.mark.parametrize(("length", "half"), [(1, False), (18, True)])
def test_reused_kernels_give_the_plan_that_new_ones_would(monkeypatch, length, half):
    graph = replace(decoder(3, length), allows_half=half)
    reused = schedule(graph, GPU)
    monkeypatch.setattr(reuse.KernelLibrary, "kernel_for", lambda _, *given: write_kernel(*given))
    for ours, new in zip(reused.kernels, schedule(graph, GPU).kernels, strict=True):
        assert (ours.stage, ours.operations) == (new.stage, new.operations)
        assert [*ours.bindings.values()] == [*new.bindings.values()]
        for own, other in zip(ours.arguments, new.arguments, strict=True):
            assert (own.dtype, own.shape) == (other.dtype, other.shape)
            np.testing.assert_array_equal(own.data, other.data)


def test_long_runs_are_split_to_fit_the_table_and_the_arguments(monkeypatch):
    few_arguments = plan_of(schedule(decoder(20), replace(GPU, parameter_bytes=256))).launches
    assert max(len(each.bindings) for each in few_arguments) == 16
    monkeypatch.setattr(launches, "_MOST_TABLE_WORDS", 1500)
    for launch in plan_of(schedule(decoder(20), GPU)).launches:
        table = launch.source.split("STEPS[] = {")[1].split("}")[0]
        assert table.count(",") <= 1500
