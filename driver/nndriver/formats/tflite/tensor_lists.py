"""Finds where a loop's body sets one item of a tensor list, as each Keras RNN does.

Converters write that as `concatenate(list[:i], [item], list[i + 1:])`. The shapes of those slices
change with `i`, so the body would be compiled again on every turn. SET_ROW takes `i` as data.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import NotModelled, integers
from nndriver.formats.tflite.scope import Scope, SourceOperator

_MAX_RANK = 8
_MAX_DEPTH = 4  # Converters need three operators to make a slice's bounds.


class RowUpdate(NamedTuple):
    """The tensors of one such concatenation."""

    operands: tuple[int, int, int]
    """The list, the item as one row, and the index."""
    slices: tuple[int, int]
    """Nothing else reads these."""
    corner: int
    """A vector of the index, and -1 for each other axis."""


class _Term(NamedTuple):
    """One element of a vector: the only element of a tensor, or nothing, plus a number."""

    tensor: int | None
    offset: int


def _numbers(*values: int) -> list[_Term]:
    return [_Term(None, value) for value in values]


def find_row_updates(scope: Scope) -> dict[int, RowUpdate]:
    """By the tensor that each one writes."""
    body = _Body(scope)
    found = {index: body.row_update(index) for index in body.producers}
    return {index: update for index, update in found.items() if update}


def emit_row_update(source: SourceOperator, update: RowUpdate | None) -> bool:
    """False if there is none, or SET_ROW does not take its types."""
    if update is None:
        return False
    try:
        with source.builder.attempt():
            source.emit("SET_ROW", [*map(source.scope.read, update.operands)])
    except NotModelled:
        return False
    return True


class _Body:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        operators = [SourceOperator(scope, table) for table in scope.source.operators or ()]
        writes = Counter(index for each in operators for index in each.output_tensors)
        writes.update(integers(scope.source.inputs))
        self._reads = Counter(index for each in operators for index in each.input_tensors)
        self._reads.update(integers(scope.source.outputs))
        # A tensor that is written twice has no one value to reason about.
        simple = operators if max(writes.values(), default=0) <= 1 else []
        self.producers = {x.output_tensors[0]: x for x in simple if len(x.output_tensors) == 1}

    def row_update(self, index: int) -> RowUpdate | None:
        parts = self._inputs(index, "CONCATENATION")
        if len(parts) != 3 or not self._joins_rows(index):
            return None
        head, item, tail = parts
        before, after = self._inputs(head, "SLICE"), self._inputs(tail, "SLICE")
        if not (len(before) == len(after) == 3 and before[0] == after[0]):
            return None
        if (self._reads[head], self._reads[tail]) != (1, 1) or not self._is_one_row(item):
            return None
        bounds = [self._terms(each) for each in (*before[1:], *after[1:])]
        if not bounds[1] or (position := bounds[1][0].tensor) is None:
            return None
        others = len(bounds[1]) - 1
        zeros, wholes = _numbers(0) * others, _numbers(-1) * others
        wanted = [
            [*_numbers(0), *zeros],
            [_Term(position, 0), *wholes],
            [_Term(position, 1), *zeros],
            [*_numbers(-1), *wholes],
        ]
        update = RowUpdate((before[0], item, position), (head, tail), before[2])
        return update if bounds == wanted else None

    def _inputs(self, index: int, *names: str) -> tuple[int, ...]:
        """Of the operator that writes the tensor, if it has one of these names."""
        producer = self.producers.get(index)
        return producer.input_tensors if producer and producer.name in names else ()

    def _joins_rows(self, index: int) -> bool:
        producer = self.producers[index]
        options = producer.options(producer.name.title())
        return options.axis == 0 and not getattr(options, "fusedActivationFunction", 0)

    def _is_one_row(self, index: int) -> bool:
        for name, first in (("EXPAND_DIMS", 0), ("RESHAPE", 1)):
            if len(inputs := self._inputs(index, name)) == 2:
                return self._terms(inputs[1])[:1] == _numbers(first)
        return False

    def _terms(self, index: int, depth: int = _MAX_DEPTH) -> list[_Term]:
        """The elements of a small int32 tensor. Empty for any other."""
        scope = self._scope
        if index < 0 or (tensor := scope.tensor(index)).type != schema.TensorType.INT32:
            return []
        if index not in self.producers and scope.is_stored(index):
            data = scope.file.stored_bytes(tensor)
            is_small = len(data) <= 4 * _MAX_RANK and not len(data) % 4 and not tensor.sparsity
            return _numbers(*np.frombuffer(data, np.int32).tolist()) if is_small else []
        if depth and (inputs := self._inputs(index, "RESHAPE", "EXPAND_DIMS")):
            return self._terms(inputs[0], depth - 1)
        if depth and (inputs := self._inputs(index, "PACK", "CONCATENATION")):
            if len(inputs) > _MAX_RANK or not self._joins_rows(index):
                return []
            parts = [self._terms(each, depth - 1) for each in inputs]
            return [term for part in parts for term in part] if all(parts) else []
        if depth and (sum_term := self._sum(index, depth)):
            return [sum_term]
        return [_Term(index, 0)]

    def _sum(self, index: int, depth: int) -> _Term | None:
        """The result of adding 1. Other sums stand for themselves."""
        inputs = self._inputs(index, "ADD")
        if len(inputs) != 2 or self.producers[index].options("Add").fusedActivationFunction:
            return None
        first, second = (self._terms(each, depth - 1) for each in inputs)
        for base, step in ((first, second), (second, first)):
            if len(base) == 1 and step == _numbers(1):
                return _Term(base[0].tensor, base[0].offset + 1)
        return None
