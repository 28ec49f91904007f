"""Drops the operations of a subgraph that none of its outputs needs."""

from collections.abc import Mapping
from dataclasses import replace

from nndriver.formats.tflite.builder import ImportedSubgraph
from nndriver.model.subgraph import Subgraph
from nndriver.model.types import Lifetime
from nndriver.operators.binding import Binding


def pruned(subgraph: Subgraph, bindings: Mapping[int, Binding | None]) -> Subgraph:
    """`bindings`, by position, are those that still hold. They spare validation some work."""
    operands, needed, kept = list(subgraph.operands), {*subgraph.outputs}, []
    for position, operation in reversed([*enumerate(subgraph.operations)]):
        if needed.intersection(operation.outputs):
            needed.update(operation.inputs)
            kept.append(position)
        else:  # Its results become placeholders, so that no operand changes its number.
            for index in operation.outputs:
                operands[index] = replace(operands[index], lifetime=Lifetime.NO_VALUE)
    kept.reverse()
    operations = tuple(subgraph.operations[position] for position in kept)
    result = ImportedSubgraph(tuple(operands), operations, subgraph.inputs, subgraph.outputs)
    result.bindings.update((n, each) for n, at in enumerate(kept) if (each := bindings.get(at)))
    return result
