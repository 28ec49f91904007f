"""Readies a model with variables for batches in which each row is a stream of its own.

Not every stream has a step in every batch. So the model gets one more input, after its own, and
where that is 0 the variables stay as they were. All of this happens at batch 1, and `with_batch`
then proves the result as it does any model's.
"""

import math
from dataclasses import replace

import numpy as np

from nndriver.errors import invalid, require
from nndriver.formats.model import Model
from nndriver.formats.tflite.reader import NotModelled
from nndriver.graph.batching.editing import INT32, Editor
from nndriver.graph.batching.variables import variable_shapes
from nndriver.graph.pruning import pruned
from nndriver.model.subgraph import Operand, Operation
from nndriver.model.types import Lifetime, OperandType, Shape
from nndriver.operators.binding import Binding

_BOOL = OperandType.TENSOR_BOOL8
_MOVING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "IDENTITY", "SLICE", "STRIDED_SLICE", "UNPACK")


def with_idle_steps(model: Model) -> Model:
    """Its last input is an int32 [1]. A run in which that is 0 changes no variable."""
    try:
        return _Rewriter(model).model()
    except NotModelled as reason:
        raise invalid(f"its steps cannot be batched: {reason}") from None


class _Rewriter(Editor):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        build = self._build
        self._flag = build.add(Operand(INT32, (1,), Lifetime.SUBGRAPH_INPUT, default_shape=(1,)))
        self._is_active = self._apply("NOT_EQUAL", self._flag, build.constant(INT32, [0]), to=_BOOL)
        self._casts: dict[tuple[int, OperandType], int] = {}
        self._masks: dict[tuple[Shape, tuple[tuple[int, int], ...]], int] = {}
        self._when_idle: dict[int, int] = {}
        """For some operands, the earlier one that they equal in an idle step."""

    def model(self) -> Model:
        source, main = self._source, self._source.main
        for operation, binding in zip(main.operations, self._valid.bindings, strict=True):
            if binding is None:
                raise NotModelled(f"nndriver does not implement {operation.type}")
            if operation.type != "DYNAMIC_UPDATE_SLICE" or not self._select_update(binding):
                self._copy(operation)

        count, names, shapes = len(source.inputs), source.variables, variable_shapes(source)
        old = dict(zip(names.read, main.inputs[count:], strict=True))
        require(old.keys() >= {*names.written}, "it writes a variable that it does not read")
        results = [*source.outputs]
        for name, new in zip(names.written, main.outputs[len(source.outputs) :], strict=True):
            results.append(self._kept_when_idle(new, old[name], shapes[name]))
        built = self._build.finish([*source.inputs, self._flag, *main.inputs[count:]], results)
        return replace(source, main=pruned(built, {}), extended=True, whole_file=None)

    def _copy(self, operation: Operation) -> None:
        if operation.type == "IDENTITY":
            (index,) = operation.inputs
            self._when_idle[operation.outputs[0]] = self._when_idle.get(index, index)
        self._build.emit(operation.type, operation.inputs, operation.outputs)

    def _select_update(self, binding: Binding) -> bool:
        """Writes an update of one position as a SELECT, in which each row can have its own."""
        (operand, update, starts), (result,) = (i for _, i in binding.data), binding.outputs
        shape, part = self._facts.shapes.get(operand), self._facts.shapes.get(update)
        if not (shape and part) or shape == part:
            return False
        axes = [axis for axis, extent in enumerate(shape) if part[axis] != extent]
        if any(part[axis] != 1 for axis in axes):
            return False
        key = shape, tuple((axis, self._start(starts, axis, len(shape))) for axis in axes)
        if key not in self._masks:
            self._masks[key] = self._mask(*key)
        self._build.emit("SELECT", [self._masks[key], update, operand], [result])
        self._when_idle[result] = self._when_idle.get(operand, operand)
        return True

    def _start(self, starts: int, axis: int, rank: int) -> int:
        """One of the starts, from before they were joined, where a batch still has an axis."""
        if starts in self._facts.values:
            kind = self._build.operands[starts].type
            return self._build.constant(kind, self._facts.values[starts][axis : axis + 1])
        joined = self._writers.get(starts)
        if joined and joined.operator.name == "CAST":  # Some converters join them as floats.
            start = self._start(joined.data[0][1], axis, rank)
            kind = self._build.operands[starts].type
            if (start, kind) not in self._casts:
                self._casts[start, kind] = self._apply("CAST", start, to=kind)
            return self._casts[start, kind]
        if not joined or joined.operator.name not in ("PACK", "CONCATENATION"):
            raise NotModelled("the starts of an update are not joined from single numbers")
        require(len(joined.data) == rank, "the starts of an update are not single numbers")
        start = joined.data[axis][1]
        while (writer := self._writers.get(start)) and writer.operator.name in _MOVING:
            shape = self._facts.shapes.get(source := writer.data[0][1])
            if shape is None or math.prod(shape) != 1:
                break
            start = source
        return start

    def _mask(self, shape: Shape, starts: tuple[tuple[int, int], ...]) -> int:
        constant, ones = self._build.constant, (1,) * len(shape)
        mask = self._reshaped(self._is_active, ones)
        for axis, start in starts:
            clamped = self._apply("MAXIMUM", self._reshaped(start, ones), constant(INT32, [0]))
            clamped = self._apply("MINIMUM", clamped, constant(INT32, [shape[axis] - 1]))
            positions = np.arange(shape[axis]).reshape(*ones[:axis], -1, *ones[axis + 1 :])
            hits = self._apply("EQUAL", clamped, constant(INT32, positions), to=_BOOL)
            mask = self._apply("LOGICAL_AND", mask, hits)
        return mask

    def _kept_when_idle(self, new: int, old: int, shape: Shape) -> int:
        if self._when_idle.get(new) == old:
            return new
        stated = self._facts.shapes.get(new, shape)
        require(stated == shape, "a variable changes shape")
        row = shape if shape[0] == 1 else (1, math.prod(shape))
        sides = (new, old) if row == shape else (self._reshaped(new, row), self._reshaped(old, row))
        result = self._build.like(self._build.operands[new])
        active = self._reshaped(self._is_active, (1,) * len(row))
        self._build.emit("SELECT", [active, *sides], [result])
        return result if row == shape else self._reshaped(result, shape)
