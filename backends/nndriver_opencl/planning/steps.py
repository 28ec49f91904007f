"""Which kernels become steps of a persistent one, and how those divide the device."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from nndriver.graph.ir import Node
from nndriver_opencl.kernels.operators import attention, narrow
from nndriver_opencl.kernels.operators.convolution import PRODUCTS
from nndriver_opencl.kernels.operators.matrix_vector import is_matrix_vector
from nndriver_opencl.kernels.writer import Group, Target
from nndriver_opencl.planning.work import is_short, outside_tensors

_SMALL_GROUP_SIZE = 256
"""Only tiled products of narrow types gain more from threads than from registers for each."""


def with_targets(groups: Sequence[Group], launched: Target) -> Iterator[tuple[Group, Target]]:
    """Each group, with what its kernel is to be written for."""
    for short, run in groupby(groups, lambda group: is_short(group, launched)):
        steps = list(run)
        if not (short and len(steps) > 1 and launched.hardware.resident_groups):
            yield from ((group, launched) for group in steps)
            continue
        hardware = launched.hardware.within_persistent_kernel()
        if not any(_is_narrow_tile(node, launched) for group in steps for node in group.nodes):
            hardware = replace(hardware, persistent_group_size=_SMALL_GROUP_SIZE)
        for siblings in _siblings(steps):
            target = replace(launched, hardware=hardware, siblings=len(siblings))
            yield from ((group, target) for group in siblings)


def _is_narrow_tile(node: Node, target: Target) -> bool:
    if node.op == attention.OPERATOR:
        return target.half and not attention.shape_of(node).has_few_queries
    if node.op not in PRODUCTS or is_matrix_vector(node):
        return False
    return target.half or node.op == narrow.PRODUCT or node.output.dtype != np.float32


def _siblings(steps: Sequence[Group]) -> Iterator[list[Group]]:
    """Runs of like products that need nothing of each other, as queries, keys and values are."""
    run: list[Group] = []
    for group in steps:
        is_alike = bool(run) and _shapes(group) == _shapes(run[0])
        if run and not (is_alike and {x.output for x in run}.isdisjoint(outside_tensors(group))):
            yield run
            run = []
        run.append(group)
    yield run


def _shapes(group: Group) -> Hashable:
    """Products of one input, with outputs of one shape, have the same."""
    anchor = group.anchor
    if anchor is None or anchor.op not in PRODUCTS:
        return group
    norm = next((node for node in group.nodes if node.op == "RMS_NORM"), anchor)  # Each has a copy.
    return norm.inputs[0], anchor.output.shape
