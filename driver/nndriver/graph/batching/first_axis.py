"""Gives back to a batch-1 model the first axis that its converter optimized away.

An axis of 1 costs nothing to reduce, to index with 0 or to leave to broadcasting, so converters do
all three. This happens at batch 1, and `with_batch` then proves the result as it does any model's.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from nndriver.formats.model import Model
from nndriver.formats.tflite.reader import NotModelled
from nndriver.graph.batching.editing import INT32, Editor
from nndriver.graph.batching.rules import REDUCTIONS
from nndriver.model.subgraph import Operation
from nndriver.model.types import Shape, is_known
from nndriver.operators import elementwise
from nndriver.operators.binding import Binding

_BROADCASTING = {each.name for each in elementwise.OPERATORS} - {"SELECT_ROWS"}
_Edit = Callable[[], None]


def with_first_axis(model: Model) -> tuple[Model, list[int]]:
    """An equal model, and for each of its operations the position of the one that it comes from."""
    # Where the file leaves the first axis free, what it does along that axis is meant.
    is_fixed = all(is_known(model.main.operands[index].shape) for index in model.inputs)
    if model.extended and (is_fixed or model.variables.read):
        with suppress(NotModelled):
            return _Rewriter(model).model()
    return model, [*range(len(model.main.operations))]


class _Rewriter(Editor):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._varying = set(model.main.inputs)
        """The operands that may differ from row to row."""
        for operation in model.main.operations:
            if operation.type not in ("SHAPE", "RANK") and self._varying & {*operation.inputs}:
                self._varying.update(operation.outputs)

    def model(self) -> tuple[Model, list[int]]:
        main, build, origins = self._source.main, self._build, list[int]()
        edits = [*map(self._edit_for, main.operations, self._valid.bindings)]
        if not any(edits):
            return self._source, [*range(len(edits))]
        for position, (operation, edit) in enumerate(zip(main.operations, edits, strict=True)):
            (edit or partial(build.emit, operation.type, operation.inputs, operation.outputs))()
            origins += [position] * (len(build.operations) - len(origins))
        built = build.finish(main.inputs, main.outputs)
        return replace(self._source, main=built, whole_file=None), origins

    def _edit_for(self, operation: Operation, binding: Binding | None) -> _Edit | None:
        if binding is None:
            raise NotModelled(f"nndriver does not implement {operation.type}")
        tensors = (*(index for _, index in binding.data), *operation.outputs)
        if operation.outputs[0] not in self._varying or not self._facts.shapes.keys() >= {*tensors}:
            return None
        if operation.type in _BROADCASTING:
            return self._broadcast(operation, binding)
        if operation.type in REDUCTIONS:
            return self._reduction(operation)
        if operation.type == "BATCH_MATMUL":
            return self._product(operation)
        return self._lookup(operation) if operation.type == "GATHER_ND" else None

    def _shape(self, index: int) -> Shape:
        return self._facts.shapes[index] or ()

    def _broadcast(self, operation: Operation, binding: Binding) -> _Edit | None:
        """Broadcasting aligns the last axes, and a batch needs the first ones aligned too."""
        result, data = self._shape(operation.outputs[0]), [index for _, index in binding.data]
        rank, varying = len(result), [i for i in data if i in self._varying and self._shape(i)]
        spanning = [i for i in data if len(self._shape(i)) == rank and self._shape(i)[:1] > (1,)]
        if spanning and spanning != varying:  # The first axis has another job.
            rank += 1
        if not (lower := [index for index in varying if len(self._shape(index)) < rank]):
            return None

        def edit() -> None:
            shapes = {i: (1,) * (rank - len(self._shape(i))) + self._shape(i) for i in lower}
            inputs = [self._reshaped(i, shapes[i]) if i in lower else i for i in operation.inputs]
            self._replace(operation, operation.type, *inputs)

        return edit

    def _reduction(self, operation: Operation) -> _Edit | None:
        """PyTorch's layer norm takes its means over every axis but that of the positions."""
        data, axes, *others = operation.inputs
        shape, given = self._shape(data), self._facts.values.get(axes)
        if given is None or shape[:1] != (1,):
            return None
        reduced = sorted({axis % len(shape) for axis in given.ravel().tolist()})
        if len(reduced) < 2 or reduced[0] != 0:
            return None

        def edit() -> None:
            rest = self._build.constant(INT32, reduced[1:])
            self._replace(operation, operation.type, data, rest, *others)

        return edit

    def _product(self, operation: Operation) -> _Edit | None:
        """A stack of matrices times one matrix, as where all heads have the same values."""
        first, second, *flags = operation.inputs
        rows, matrix = self._shape(first), self._shape(second)
        is_transposed = any(np.any(self._facts.values.get(each, 1)) for each in flags[:1])
        if is_transposed or not self._varying >= {first, second} or math.prod(matrix[:-2]) != 1:
            return None

        def edit() -> None:
            joined = self._reshaped(first, (1, math.prod(rows[:-1]), rows[-1]))
            single = self._reshaped(second, (1, *matrix[-2:]))
            self._replace(operation, operation.type, joined, single, *flags)

        return edit

    def _lookup(self, operation: Operation) -> _Edit | None:
        """`x[0, indexes]`, as a GATHER along the second axis."""
        (data, pairs), build = operation.inputs, self._build
        if data not in self._varying or (self._shape(data)[0], self._shape(pairs)[-1]) != (1, 2):
            return None
        stored, joined = self._facts.values.get(pairs), self._writers.get(pairs)
        if stored is not None and not stored[..., 0].any():

            def fixed() -> None:
                indexes = build.constant(build.operands[pairs].type, stored[..., 1].ravel())
                self._replace(operation, "GATHER", data, *build.ints(1), indexes)

            return fixed
        if not joined or joined.operator.name != "CONCATENATION" or len(joined.data) != 2:
            return None
        (_, first), (_, second) = joined.data
        if self._shape(first)[-1] != 1 or np.any(self._facts.values.get(first, 1)):
            return None

        def computed() -> None:
            indexes = self._reshaped(second, (1, self._facts.values[first].size))
            self._replace(operation, "GATHER", data, *build.ints(1), indexes, *build.ints(1))

        return computed

    def _replace(self, operation: Operation, kind: str, *inputs: int) -> None:
        """Emits another operation for it, whose result has the same elements in any shape."""
        (output,), build = operation.outputs, self._build
        result = build.like(replace(build.operands[output], default_shape=None))
        build.emit(kind, inputs, [result])
        build.emit("RESHAPE", [result, build.constant(INT32, self._shape(output))], [output])
