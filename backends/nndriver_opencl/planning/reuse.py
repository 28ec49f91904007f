"""Writes one kernel for each kind of layer, and points copies of it at the others' tensors."""

from collections.abc import Hashable
from dataclasses import replace

from nndriver.backend.weights import content_digest
from nndriver.graph.ir import OMITTED, Tensor
from nndriver_opencl.kernels.registry import write_kernel
from nndriver_opencl.kernels.writer import Binding, Group, Kernel, Target, operations_of


class KernelLibrary:
    """For one graph, whose targets differ only in their hardware and siblings."""

    def __init__(self) -> None:
        self._written: dict[Hashable, tuple[Kernel, list[Tensor]]] = {}

    def kernel_for(self, group: Group, target: Target) -> Kernel:
        tensors = [*dict.fromkeys(t for node in group.nodes for t in (*node.inputs, *node.outputs))]
        if any(each.quantization for each in tensors):  # Tables and biases follow from their data.
            return write_kernel(group, target)
        kind = _kind(group, tensors, target)
        if kind in self._written:
            kernel, its_tensors = self._written[kind]
            return _pointed_at(kernel, dict(zip(its_tensors, tensors, strict=True)), group, target)
        kernel = write_kernel(group, target)
        if not kernel.faults:  # Its source would name the operation that failed.
            self._written[kind] = kernel, tensors
        return kernel


def _kind(group: Group, tensors: list[Tensor], target: Target) -> Hashable:
    """All that the source depends on. Of constants' values, only those of indexes matter."""
    numbers = {tensor: number for number, tensor in enumerate(tensors)}
    nodes = tuple(
        (
            node.op,
            repr(node.attributes),  # Which tells -0.0 from 0.0.
            node is group.anchor,
            *(numbers[each] for each in (*node.inputs, *node.outputs)),
        )
        for node in group.nodes
    )
    places = (
        target.weights,
        target.variables,
        target.halves,
        target.patched,
        group.epilogue,
        [OMITTED],
    )
    kinds = ((t.dtype, t.shape, t.data is None, *(t in each for each in places)) for t in tensors)
    gathers = any("GATHER" in node.op for node in group.nodes)
    indexes = (t.data for t in tensors if gathers and t.data is not None and not t.is_float)
    return (
        target.hardware,
        target.siblings,
        numbers[group.output],
        nodes,
        tuple(map(content_digest, indexes)),
        *kinds,
    )


def _pointed_at(
    kernel: Kernel, others: dict[Tensor, Tensor], group: Group, target: Target
) -> Kernel:
    stored = {target.as_stored(own): target.as_stored(other) for own, other in others.items()}
    arguments: list[Tensor] = []
    bindings: dict[Tensor, Binding] = {}
    for own in kernel.arguments:
        if own in kernel.packed:
            source, packing = kernel.packed[own]
            argument, binding = target.packed(others[source], packing)
        else:
            argument = stored.get(own, own)
            binding = target.binding_of(argument)
        arguments.append(argument)
        if binding is not None:
            bindings[argument] = binding
    return replace(
        kernel,
        arguments=tuple(arguments),
        bindings=bindings,
        packed={},
        group=group,
        operations=operations_of(group),
    )
