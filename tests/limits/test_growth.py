"""Work grows in step with a model. benchmarks/scaling.py measures the time and the memory."""

import cProfile
import pstats
from itertools import combinations
from random import Random

import numpy as np
import pytest

import nndriver
from benchmarks.graph_shapes import SHAPES, as_operation_list
from nndriver.engine.device import LocalDevice
from nndriver.server.calls.hal_execution import _Argument, _check_overlaps
from nndriver_opencl.planning.arena import Block, aligned, plan_arena
from nndriver_opencl.planning.plan import plan_of
from nndriver_opencl.planning.schedule import schedule
from nndriver_opencl.targets.hardware import Hardware
from nndriver_reference import ReferenceBackend


class Planning(ReferenceBackend):
    """It also makes OpenCL's plan, which needs no device."""

    def compile(self, graph):
        plan_of(schedule(graph, Hardware(True, 64, 1024, 2**15)))
        return super().compile(graph)


def calls_of(work, *arguments):
    with cProfile.Profile() as profile:
        work(*arguments)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("shape", ["chain", "fan", "layers", "subgraphs"])
def test_ten_times_the_operations_make_ten_times_the_calls(shape):
    def work(content):
        model = nndriver.Model.from_tflite(content)
        listed = nndriver.Model.from_operation_list(as_operation_list(model))
        device.get_supported_operations(listed)
        prepared = device.prepare(model)
        prepared.execute([np.ones(each.shape, each.dtype) for each in prepared.inputs])

    device = LocalDevice({"planning": Planning()})
    _, small, large = (calls_of(work, SHAPES[shape](size)) for size in (8, 40, 400))
    assert large < 10.5 * small


def test_the_arena_has_each_block_in_the_lowest_gap():
    for random in map(Random, range(200)):
        lives = (sorted(random.choices(range(17), k=2)) for _ in range(random.randrange(30)))
        blocks = [Block(random.choice((1, 128, 129, 700)), *life) for life in lives]
        placed = []
        for block, offset in sorted(
            zip(blocks, plan_arena(blocks), strict=True), key=lambda pair: -pair[0].size
        ):
            taken = [
                (start, start + aligned(other.size))
                for other, start in placed
                if other.first_step <= block.last_step and block.first_step <= other.last_step
            ]
            gaps = (
                at
                for at in (0, *(end for _, end in taken))
                if all(at + block.size <= start or end <= at for start, end in taken)
            )
            assert offset == min(gaps)
            placed.append((block, offset))


def argument(pool, offset, length):
    return _Argument(np.dtype(np.uint8), None, pool, offset, length)


def test_overlaps_are_those_that_every_pair_shows():
    verdicts = set()
    for random in map(Random, range(2000)):
        spans = [[random.randrange(most) for most in (2, 20, 7)] for _ in range(6)]
        expected = any(
            one < 2 and a[0] == b[0] and max(a[1], b[1]) < min(a[1] + a[2], b[1] + b[2])
            for (one, a), (_, b) in combinations(enumerate(spans), 2)
        )
        arguments, found = [argument(*each) for each in spans], False
        try:
            _check_overlaps(arguments[:2], arguments[2:])
        except nndriver.DriverError:
            found = True
        assert found == expected
        verdicts.add(found)
    assert verdicts == {False, True}
