"""Cuts a model into parts that each compile as one graph on one backend."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nndriver.graph.validation import ValidSubgraph


@dataclass(frozen=True)
class Part:
    backend: str
    operations: tuple[int, ...]
    """Positions, in execution order."""
    data: tuple[int, ...]
    """Operands from outside that backends compute on. Plans depend on their shapes."""
    parameters: tuple[int, ...]
    """Operands from outside that decide shapes or attributes. Plans depend on their values."""
    outputs: tuple[int, ...]


def partition(
    valid: ValidSubgraph,
    placement: Sequence[str],
    positions: Collection[int],
    known: Collection[int],
) -> list[Part]:
    """The operations at `positions` as parts, in execution order. `known` operands are constant."""
    groups = _group(valid, placement, positions)
    subgraph = valid.subgraph
    readers: defaultdict[int, set[int]] = defaultdict(set)
    for position, operation in enumerate(subgraph.operations):
        for index in operation.inputs:
            readers[index].add(position)

    parts = []
    for group in groups:
        members = set(group)
        bindings = [binding for position in group if (binding := valid.bindings[position])]
        written = [index for position in group for index in subgraph.operations[position].outputs]
        inside = {*written, *known}
        data = (index for each in bindings for _, index in each.data if index not in inside)
        parameters = (i for each in bindings for _, i in each.parameters if i not in inside)
        outputs = (i for i in written if i in subgraph.outputs or not readers[i] <= members)
        parts.append(
            Part(
                placement[group[0]],
                tuple(group),
                tuple(dict.fromkeys(data)),
                tuple(dict.fromkeys(parameters)),
                tuple(outputs),
            )
        )
    return parts


def _group(
    valid: ValidSubgraph, placement: Sequence[str], positions: Collection[int]
) -> list[list[int]]:
    """Stays on one backend for as long as it has a ready operation, so that crossings are few."""
    operations = valid.subgraph.operations
    writer = {index: position for position in positions for index in operations[position].outputs}
    waiting = {p: {writer[i] for i in operations[p].inputs if i in writer} for p in positions}
    followers: defaultdict[int, list[int]] = defaultdict(list)
    for position, sources in waiting.items():
        for source in sources:
            followers[source].append(position)

    def joins(position: int, backend: str, members: set[int]) -> bool:
        binding = valid.bindings[position]
        parameters = binding.parameters if binding else ()
        # A computed parameter must reach the host before the shapes after it can be known.
        return placement[position] == backend and not any(
            writer.get(index) in members for _, index in parameters
        )

    def runs_alone(position: int) -> bool:
        binding = valid.bindings[position]
        return binding is not None and binding.operator.runs_alone

    ready = sorted(position for position, sources in waiting.items() if not sources)
    groups = []
    while ready:
        backend = placement[ready[0]]
        members: set[int] = set()
        postponed, closed = [], False
        while ready:
            position = heapq.heappop(ready)
            if (
                closed
                or not joins(position, backend, members)
                or (members and runs_alone(position))
            ):
                postponed.append(position)
                continue
            members.add(position)
            closed = runs_alone(position)
            for follower in followers[position]:
                waiting[follower].remove(position)
                if not waiting[follower]:
                    heapq.heappush(ready, follower)
        groups.append(sorted(members))
        ready = sorted(postponed)
    return groups
