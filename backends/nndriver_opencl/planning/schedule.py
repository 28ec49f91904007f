"""From a graph to kernels and the place of every tensor. This needs no device."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from nndriver.graph.ir import Graph, Tensor, Variable
from nndriver_opencl.kernels.operators import attention
from nndriver_opencl.kernels.operators.convolution import PRODUCTS
from nndriver_opencl.kernels.operators.matrix_vector import is_matrix_vector
from nndriver_opencl.kernels.packing import stored_constants
from nndriver_opencl.kernels.registry import write_kernel
from nndriver_opencl.kernels.tiling.cost import default_tiling
from nndriver_opencl.kernels.writer import (
    FAULT,
    Group,
    Kernel,
    Target,
    TilingChooser,
    VariableBuffer,
)
from nndriver_opencl.planning.arena import Block, aligned, plan_arena
from nndriver_opencl.planning.fusion import fuse
from nndriver_opencl.planning.reuse import KernelLibrary
from nndriver_opencl.planning.steps import with_targets
from nndriver_opencl.planning.variables import patches_in_place, updates_in_place
from nndriver_opencl.planning.work import outside_tensors
from nndriver_opencl.targets.hardware import Hardware

_WEIGHTED = (*PRODUCTS, "DEPTHWISE_CONV_2D")


@dataclass(frozen=True)
class Schedule:
    """A graph's kernels in execution order, and where their tensors lie."""

    kernels: tuple[Kernel, ...]
    offsets: dict[Tensor, int]
    """A small constant's is in the plan's buffer of constants, and a computed tensor's in the
    arena. Weights and variables, which have their own buffers, have none.
    """
    owners: dict[Tensor, Tensor]
    """For each tensor that is only a view, the one whose bytes it shows."""
    constants_size: int
    arena_size: int
    inputs: tuple[Tensor, ...]
    """All but the variables lie side by side in the arena, so that one transfer moves them."""
    outputs: tuple[Tensor, ...]
    """So do these."""
    variables: tuple[Variable, ...]
    patched: frozenset[Variable] = frozenset()
    """Kernels write only a slice of these, into a buffer that must hold the old value."""


def schedule(
    graph: Graph, hardware: Hardware, choose_tiling: TilingChooser = default_tiling
) -> Schedule:
    storage: dict[Tensor, Tensor] = {}
    groups, inputs, outputs = [], set(graph.inputs), set(graph.outputs)
    for group in fuse(graph, hardware):
        source = _reshaped_tensor(group)
        owner = storage.get(source, source) if source else None
        leaves_as_it_came = owner in inputs and group.output in outputs
        if owner is not None and owner.data is None and not leaves_as_it_came:
            storage[group.output] = owner
        else:
            groups.append(group)
    halves = _halves(graph, groups, storage) if graph.allows_half else {}
    storage = {halves.get(view, view): halves.get(owner, owner) for view, owner in storage.items()}

    weights = {tensor: number for number, tensor in enumerate(stored_constants(graph))}
    patches = patches_in_place(graph, groups, storage)
    while True:
        buffers = _variable_buffers(graph, storage, set(patches.values()))
        launched = Target(
            hardware, choose_tiling, graph.allows_half, halves, weights, buffers, frozenset(patches)
        )
        kernels = _write_all(groups, launched)
        # A slice cannot be taken back, so it is written in place only once nothing can fault.
        last_fault = max((n for n, kernel in enumerate(kernels) if kernel.faults), default=-1)
        too_early = {kernel.output for kernel in kernels[: last_fault + 1]} & patches.keys()
        if not too_early:
            break
        patches = {new: variable for new, variable in patches.items() if new not in too_early}
    if graph.variables:
        kernels = _writing_in_place(graph, kernels, storage, launched)
    laid_out = lay_out(kernels, storage, graph.inputs, graph.outputs, graph.variables)
    return replace(laid_out, patched=frozenset(patches.values()))


def _write_all(groups: list[Group], launched: Target) -> list[Kernel]:
    library = KernelLibrary()
    return [library.kernel_for(group, target) for group, target in with_targets(groups, launched)]


def _variable_buffers(
    graph: Graph,
    storage: dict[Tensor, Tensor],
    patched: Collection[Variable],
    written: Collection[Variable] = (),
) -> dict[Tensor, VariableBuffer]:
    """For every old value and the new values of those two kinds, and for their views."""
    buffers = {}
    for number, each in enumerate(graph.variables):
        if each.old is not None:  # The buffer of a patched one starts as its old value.
            buffers[each.old] = VariableBuffer(number, is_new=each in patched)
        if each.new is not None and (each in written or each in patched):
            buffers[storage.get(each.new, each.new)] = VariableBuffer(number, is_new=True)
    return buffers | {view: buffers[owner] for view, owner in storage.items() if owner in buffers}


def _writing_in_place(
    graph: Graph, kernels: list[Kernel], storage: dict[Tensor, Tensor], launched: Target
) -> list[Kernel]:
    """Writes again, as lone kernels, all that touch a new value which is written in place."""
    order, in_place = updates_in_place(graph, kernels, storage)
    buffers = _variable_buffers(graph, storage, (), set(in_place.values())) | {**launched.variables}
    target, moved = replace(launched, variables=buffers), buffers.keys() - launched.variables.keys()
    return [k if moved.isdisjoint(k.arguments) else write_kernel(k.group, target) for k in order]


def _halves(
    graph: Graph, groups: list[Group], storage: dict[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """A float16 twin for each float32 tensor that the caller never sees, and that a layer with
    weights and many rows writes or reads. Others, such as a variance's squares or attention's
    partial sums, may need their range.
    """
    owners = {
        storage.get(tensor, tensor)
        for group in groups
        if any(node.op in _WEIGHTED and not is_matrix_vector(node) for node in group.nodes)
        for tensor in (*outside_tensors(group), group.output)
    } - {storage.get(tensor, tensor) for tensor in (*graph.inputs, *graph.outputs)}
    owners -= {n.inputs[0] for group in groups for n in group.nodes if n.op == attention.MERGE}
    return {
        tensor: replace(tensor, dtype=np.dtype(np.float16))
        for tensor in (*(group.output for group in groups), *storage)
        if tensor.dtype == np.float32 and storage.get(tensor, tensor) in owners
    }


def _reshaped_tensor(group: Group) -> Tensor | None:
    """The tensor whose bytes the group would only copy."""
    only_reshapes = all(node.op == "RESHAPE" for node in group.nodes)
    return group.nodes[-1].inputs[0] if only_reshapes else None


def lay_out(
    kernels: list[Kernel],
    storage: dict[Tensor, Tensor],
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
    variables: tuple[Variable, ...] = (),
) -> Schedule:
    """`storage` maps each tensor that is only a view to the tensor that owns its bytes."""
    first_step: dict[Tensor, int] = {}
    last_step: dict[Tensor, int] = {}
    for step, kernel in enumerate(kernels):
        for tensor in (each for each in kernel.arguments if each not in kernel.bindings):
            first_step.setdefault(storage.get(tensor, tensor), step)
            last_step[storage.get(tensor, tensor)] = step

    if FAULT in first_step or any(kernel.target.hardware.persistent for kernel in kernels):
        # It comes back with the outputs, and nothing else may touch it.
        outputs, first_step[FAULT] = (*outputs, FAULT), 0

    constants, constants_size = _side_by_side(t for t in first_step if t.data is not None)
    kept = {tensor for each in variables for tensor in (each.old, each.new) if tensor is not None}
    last_step |= {storage.get(tensor, tensor): len(kernels) for tensor in kept}
    in_offsets, in_size = _side_by_side(t for t in inputs if t not in kept)
    out_offsets, out_size = _side_by_side(storage.get(t, t) for t in outputs if t not in kept)
    inner = [t for t in first_step if not any(t in m for m in (constants, in_offsets, out_offsets))]
    blocks = [
        Block(in_size, 0, max((last_step.get(tensor, 0) for tensor in in_offsets), default=0)),
        Block(out_size, min((first_step[t] for t in out_offsets), default=0), len(kernels)),
        *(Block(tensor.nbytes, first_step[tensor], last_step[tensor]) for tensor in inner),
    ]
    starts = plan_arena(blocks)
    offsets = {
        **constants,
        **{tensor: starts[0] + offset for tensor, offset in in_offsets.items()},
        **{tensor: starts[1] + offset for tensor, offset in out_offsets.items()},
        **dict(zip(inner, starts[2:], strict=True)),
    }
    offsets.update((view, offsets[owner]) for view, owner in storage.items() if owner in offsets)
    return Schedule(
        tuple(kernels),
        offsets,
        storage,
        constants_size,
        max(start + block.size for start, block in zip(starts, blocks, strict=True)),
        inputs,
        outputs,
        variables,
    )


def _side_by_side(tensors: Iterable[Tensor]) -> tuple[dict[Tensor, int], int]:
    offsets, size = {}, 0
    for tensor in dict.fromkeys(tensors):
        offsets[tensor] = size
        size += aligned(tensor.nbytes)
    return offsets, size
