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
    results = subgraph.output_positions
    parts = []
    for group in groups:
        members, is_all = set(group), len(group) == len(subgraph.operations)
        bindings = [binding for position in group if (binding := valid.bindings[position])]
        written = [index for position in group for index in subgraph.operations[position].outputs]
        read = (index for position in group for index in subgraph.operations[position].inputs)
        inside = {*written, *(index for index in read if index in known)}
        data = (index for each in bindings for _, index in each.data if index not in inside)
        parameters = (i for each in bindings for _, i in each.parameters if i not in inside)
        readers = {} if is_all else subgraph.readers
        outputs = (i for i in written if i in results or not members.issuperset(readers.get(i, ())))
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
    bindings = [binding for position in positions if (binding := valid.bindings[position])]
    if len({placement[position] for position in positions}) == 1 and not any(
        each.operator.runs_alone or any(index in writer for _, index in each.parameters)
        for each in bindings
    ):
        return [sorted(positions)]
    waiting = {p: {writer[i] for i in operations[p].inputs if i in writer} for p in positions}
    followers: defaultdict[int, list[int]] = defaultdict(list)
    for position, sources in waiting.items():
        for source in sources:
            followers[source].append(position)

    def queue_of(position: int) -> str | None:
        binding = valid.bindings[position]
        return None if binding and binding.operator.runs_alone else placement[position]

    def must_wait(position: int, members: set[int]) -> bool:
        """A computed parameter must reach the host before the shapes after it can be known."""
        binding = valid.bindings[position]
        return any(writer.get(i) in members for _, i in (binding.parameters if binding else ()))

    ready: defaultdict[str | None, list[int]] = defaultdict(list)
    for position in sorted(position for position, sources in waiting.items() if not sources):
        ready[queue_of(position)].append(position)
    groups = []
    while any(ready.values()):
        backend = min((name for name in ready if ready[name]), key=lambda name: ready[name][0])
        queue, postponed = ready[backend], []
        members: set[int] = set()
        while queue and not (backend is None and members):
            position = heapq.heappop(queue)
            if must_wait(position, members):
                postponed.append(position)
                continue
            members.add(position)
            for follower in followers[position]:
                waiting[follower].remove(position)
                if not waiting[follower]:
                    heapq.heappush(ready[queue_of(follower)], follower)
        groups.append(sorted(members))
        for position in postponed:
            heapq.heappush(queue, position)
    return groups
