"""Works out, as a formula, what a small float subgraph computes from its inputs.

Each axis of an input is given names, as in an einsum. They follow the elements through reshapes
and transposes, so bodies that only arrange their data differently come to the same formula.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nndriver.formats.tflite.converters.registry import without_activation
from nndriver.formats.tflite.reader import NotModelled, integers, type_name
from nndriver.formats.tflite.scope import Scope, SourceOperator
from nndriver.model.types import Shape

_MAX_OPERATORS = 40
_MAX_CONSTANT_BYTES = 128
_MAX_TERM_SIZE = 64
# LiteRT may run the body in this process, and above these ranks some of its kernels abort.
_MAX_RANK, _MAX_MOVED_RANK = 4, 5
_MOVEMENTS = ("RESHAPE", "TRANSPOSE", "BROADCAST_TO")


class UnknownFormula(NotModelled):
    """The subgraph does something that a formula cannot express."""


def _need(condition: object) -> None:
    if not condition:
        raise UnknownFormula


@dataclass(frozen=True)
class Term:
    """A number times a product of factors, each an input's name or a function and its arguments."""

    factors: tuple[Any, ...] = ()
    coefficient: float = 1.0
    size: int = 1
    """How many symbols it has, since a term that is squared again and again doubles each time."""

    @classmethod
    def of(cls, name: str) -> "Term":
        return cls((name,))

    def __mul__(self, other: "Term | float") -> "Term":
        if not isinstance(other, Term):
            return replace(self, coefficient=self.coefficient * other)
        _need(self.size + other.size <= _MAX_TERM_SIZE)
        factors = tuple(sorted(self.factors + other.factors, key=repr))
        return Term(factors, self.coefficient * other.coefficient, self.size + other.size)

    def __add__(self, other: "Term") -> "Term":
        _need(self.size + other.size <= _MAX_TERM_SIZE)
        parts = sorted((self._plain(), other._plain()), key=repr)
        return Term((("add", *parts),), size=self.size + other.size)

    def summed(self, names: str) -> "Term":
        return replace(self, factors=(("sum", names, self.factors),))

    def through(self, function: str, names: str = "") -> "Term":
        return Term(((function, names, self._plain()),), size=self.size + 1)

    def equals(self, other: "Term") -> bool:
        """To within the rounding of float32 constants."""
        return _alike(self._plain(), other._plain())

    def _plain(self) -> tuple[Any, ...]:
        return self.factors, self.coefficient


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_alike, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=5e-7)
    return bool(first == second)


@dataclass(frozen=True)
class Value:
    """A tensor whose every element is the term, at the indexes that its place stands for."""

    term: Term
    shape: Shape
    names: str
    """One letter for each index of more than one value, in row-major order."""


def fingerprint(scope: Scope) -> Hashable:
    """All that an `Evaluator` reads of a subgraph, which leaves out its tensors' names."""
    subgraph = scope.source
    tensors, operators = subgraph.tensors or (), subgraph.operators or ()
    _need(len(operators) <= _MAX_OPERATORS and len(tensors) <= 3 * _MAX_OPERATORS)
    parts: list[Hashable] = [integers(subgraph.inputs), integers(subgraph.outputs)]
    for each in tensors:
        data = scope.file.stored_bytes(each)
        _need(len(data) <= _MAX_CONSTANT_BYTES and not (each.sparsity or each.isVariable))
        parts.append((each.type, integers(each.shape), bytes(data)))
    for each in operators:
        options = vars(each.builtinOptions).values() if each.builtinOptions else ()
        parts.append((each.opcodeIndex, integers(each.inputs), integers(each.outputs)))
        parts.append((each.builtinOptionsType, *(x for x in options if isinstance(x, int | float))))
    return tuple(parts)


class Evaluator:
    """Follows the operators of one subgraph, which is small enough to have a `fingerprint`."""

    def __init__(self, scope: Scope, extents: Mapping[str, int], repeats: str = "") -> None:
        """`extents` has each name's. `repeats` names the index that BROADCAST_TO may add."""
        self._scope, self._extents, self._repeats = scope, extents, repeats
        self._values: dict[int, Value] = {}

    def value(self, term: Term, axes: Sequence[str]) -> Value:
        """Given the names of each axis."""
        shape = tuple(math.prod(self._extents[name] for name in axis) for axis in axes)
        names = "".join(name for name in "".join(axes) if self._extents[name] > 1)
        _need(len(set(names)) == len(names))
        return Value(term, shape, names)

    def result(self, inputs: Sequence[Value]) -> Value:
        subgraph = self._scope.source
        self._values = dict(zip(integers(subgraph.inputs), inputs, strict=True))
        _need(all(type_name(self._scope.tensor(index)) == "FLOAT32" for index in self._values))
        for table in subgraph.operators or ():
            source = SourceOperator(self._scope, table)
            rule, count = _RULES.get(source.name, (None, 0))
            if rule is None or (len(source.input_tensors), len(source.output_tensors)) != (
                count,
                1,
            ):
                raise UnknownFormula
            (output,) = source.output_tensors
            _need(type_name(self._scope.tensor(output)) == "FLOAT32" and output not in self._values)
            value = self._values[output] = rule(self, source)
            most = _MAX_MOVED_RANK if source.name in _MOVEMENTS else _MAX_RANK
            given = (self._values.get(index, value) for index in source.input_tensors)
            _need(all(len(each.shape) <= most for each in (value, *given)))
        _need(len(outputs := integers(subgraph.outputs)) == 1)
        return self._read(outputs[0])

    def _constant(self, index: int, kinds: str) -> Any:
        _need(index >= 0 and index not in self._values and self._scope.is_stored(index))
        array = self._scope.file.constant(self._scope.tensor(index)).value()
        _need(array.dtype.kind in kinds)
        return array

    def _read(self, index: int) -> Value:
        if index in self._values:
            return self._values[index]
        number = self._constant(index, "f")
        _need(number.size == 1 and number.dtype == np.float32)
        return Value(Term(coefficient=number.item()), number.shape, "")

    def _with_list(self, source: SourceOperator) -> tuple[Value, list[int]]:
        data, numbers = source.input_tensors
        return self._read(data), self._constant(numbers, "i").reshape(-1).tolist()

    def _axes(self, value: Value) -> list[str]:
        """The names of each axis."""
        axes, rest = [], value.names
        for extent in value.shape:
            count, size = 0, 1
            while size < extent:
                count, size = count + 1, size * self._extents[rest[count]]
            _need(size == extent)
            axes.append(rest[:count])
            rest = rest[count:]
        return axes

    def _reshape(self, source: SourceOperator) -> Value:
        data, shape = self._with_list(source)
        _need(min(shape, default=0) > 0 and math.prod(shape) == math.prod(data.shape))
        return replace(data, shape=tuple(shape))

    def _transpose(self, source: SourceOperator) -> Value:
        data, order = self._with_list(source)
        axes = self._axes(data)
        _need(sorted(order) == list(range(len(axes))))
        return self.value(data.term, [axes[axis] for axis in order])

    def _broadcast(self, source: SourceOperator) -> Value:
        data, shape = self._with_list(source)
        _need(len(shape) == len(data.shape))
        pairs = zip(self._axes(data), shape, strict=True)
        result = self.value(data.term, [x or (self._repeats if n > 1 else "") for x, n in pairs])
        _need(result.shape == tuple(shape))
        return result

    def _arithmetic(self, source: SourceOperator) -> Value:
        without_activation(source.options(source.name.title()))
        first, second = map(self._read, source.input_tensors)
        axes = _broadcast_axes(self._axes(first), self._axes(second))
        if source.name == "DIV":
            _need(not second.term.factors and second.term.coefficient)
            return self.value(first.term * (1 / second.term.coefficient), axes)
        term = first.term + second.term if source.name == "ADD" else first.term * second.term
        return self.value(term, axes)

    def _function(self, source: SourceOperator) -> Value:
        data = self._read(source.input_tensors[0])
        return replace(data, term=data.term.through(source.name))

    def _softmax(self, source: SourceOperator) -> Value:
        data = self._read(source.input_tensors[0])
        _need(data.shape)
        scaled = data.term * source.options("Softmax").beta
        return replace(data, term=scaled.through("SOFTMAX", self._axes(data)[-1]))

    def _reduce(self, source: SourceOperator) -> Value:
        data, listed = self._with_list(source)
        axes, keeps = self._axes(data), source.options("Reducer").keepDims
        _need(all(-len(axes) <= axis < len(axes) for axis in listed))
        reduced = sorted({axis % len(axes) for axis in listed})
        term = data.term.summed("".join(axes[axis] for axis in reduced))
        if source.name == "MEAN":
            term *= 1 / math.prod(data.shape[axis] for axis in reduced)
        kept = [(axis, names) for axis, names in enumerate(axes) if keeps or axis not in reduced]
        return self.value(term, ["" if axis in reduced else names for axis, names in kept])

    def _product(self, source: SourceOperator) -> Value:
        options, (first, second) = (
            source.options("BatchMatMul"),
            map(self._read, source.input_tensors),
        )
        left, right = self._axes(first), self._axes(second)
        _need(min(len(left), len(right)) >= 2)
        rows, depth = left[:-3:-1] if options.adjX else left[-2:]
        other_depth, columns = right[:-3:-1] if options.adjY else right[-2:]
        axes = [*_broadcast_axes(left[:-2], right[:-2]), rows, columns]
        _need(depth == other_depth and not set(depth).intersection("".join(axes)))
        return self.value((first.term * second.term).summed(depth), axes)


def _broadcast_axes(first: list[str], second: list[str]) -> list[str]:
    rank = max(len(first), len(second))
    padded = ([""] * (rank - len(each)) + each for each in (first, second))
    pairs = list(zip(*padded, strict=True))
    _need(all(a == b or not (a and b) for a, b in pairs))
    return [a or b for a, b in pairs]


_RULES: dict[str, tuple[Callable[[Evaluator, SourceOperator], Value], int]] = {
    "RESHAPE": (Evaluator._reshape, 2),
    "TRANSPOSE": (Evaluator._transpose, 2),
    "BROADCAST_TO": (Evaluator._broadcast, 2),
    "SOFTMAX": (Evaluator._softmax, 1),
    "BATCH_MATMUL": (Evaluator._product, 2),
    **dict.fromkeys(("ADD", "MUL", "DIV"), (Evaluator._arithmetic, 2)),
    **dict.fromkeys(("RSQRT", "TANH"), (Evaluator._function, 1)),
    **dict.fromkeys(("MEAN", "SUM"), (Evaluator._reduce, 2)),
}
"""Each operator's rule, and how many inputs it has."""
