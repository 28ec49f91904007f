"""Holds one operation against its operator's declaration."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nndriver.errors import invalid, located, require
from nndriver.model.content import content_behind
from nndriver.model.structure import check_size
from nndriver.model.subgraph import SMALL_CONSTANT_BYTES, Operand, Operation, Subgraph
from nndriver.model.types import Array, Lifetime, OperandType, Shape, fits, shape_text
from nndriver.operators.declaration import (
    Call,
    Data,
    Operator,
    Parameter,
    Signature,
    Slot,
)

TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)
_REMEMBERED_SHAPES = 16

_Places = tuple[list[tuple[int, Data]], list[tuple[int, Parameter]]]
"""The slots of a signature by kind, with their positions among an operation's inputs."""


def permuted(shape: Shape, order: tuple[int, ...]) -> Shape:
    return tuple(shape[axis] for axis in order)


@dataclass(frozen=True)
class Resolved:
    """An operation once its shapes and parameters are known."""

    shapes: tuple[Shape, ...] | None
    """Of the outputs, in the model's layout. None where they depend on the data."""
    attributes: object
    nchw: bool
    activation: int


@dataclass(frozen=True)
class Binding:
    """An operation whose operands are matched to the slots of one signature."""

    operator: Operator
    subgraph: Subgraph
    data: tuple[tuple[Data, int], ...]
    parameters: tuple[tuple[Parameter, int], ...]
    outputs: tuple[int, ...]
    extended: bool
    known: dict[tuple[Shape | None, ...], Resolved] | None = field(default=None, compare=False)
    """Results by the data's shapes, where the parameters are fixed. Equal operations share it."""

    def resolve(self, shapes: Mapping[int, Shape | None], values: Mapping[int, Array]) -> Resolved:
        """Runs the shape rule. An omitted operand has the shape None and no value."""
        if self.known is None:
            return self._resolve(shapes, values)
        key = tuple([shapes[index] for _, index in self.data])
        if (resolved := self.known.get(key)) is None:
            if len(self.known) >= _REMEMBERED_SHAPES:
                self.known.clear()
            resolved = self.known[key] = self._resolve(shapes, values)
        return resolved

    def _resolve(self, shapes: Mapping[int, Shape | None], values: Mapping[int, Array]) -> Resolved:
        parameters = self._defaults()
        for parameter, index in self.parameters:
            parameters[parameter.name] = self._read(parameter, index, values.get(index))
        for slot, index in self.data:
            require(slot.optional or shapes[index] is not None, f"its {slot.name} is omitted")
            self._check_rank(slot, index, shapes[index])

        operands = self.subgraph.operands
        inputs = [replace(operands[index], shape=shapes[index]) for _, index in self.data]
        nchw = bool(parameters.get("nchw"))
        if nchw:
            require(len(inputs[0].shape or ()) == 4, "the NCHW layout needs a rank of 4")
            inputs[0] = replace(inputs[0], shape=permuted(inputs[0].shape or (), TO_NHWC))
        outputs = tuple(operands[index] for index in self.outputs)
        inferred = self.operator.infer(Call(tuple(inputs), outputs, parameters, self.extended))
        results = inferred.shapes
        if results is not None:
            results = (permuted(results[0], TO_NCHW),) if nchw else results
            self._check_outputs(results)
        return Resolved(results, inferred.attributes, nchw, parameters.get("activation", 0))

    def check_declared(self) -> None:
        """Every check that needs no more than the model itself."""
        operands = self.subgraph.operands
        counts = self.operator.output_counts
        require(
            len(self.outputs) in counts if counts else self.outputs,
            f"it has {len(self.outputs)} outputs, but needs {' or '.join(map(str, counts or [1]))}",
        )
        inputs = tuple(operands[index] for _, index in self.data)
        outputs = tuple(operands[index] for index in self.outputs)
        call = Call(inputs, outputs, {}, self.extended)
        self._check_types(call)
        for slot, index in self.data:
            omitted = operands[index].lifetime is Lifetime.NO_VALUE
            require(slot.optional or not omitted, f"its {slot.name} is omitted")
            if not omitted:
                self._check_rank(slot, index, operands[index].shape)
        for parameter, index in self.parameters:
            if operands[index].lifetime.has_data:
                self._read(parameter, index, operands[index].value())
            elif operands[index].lifetime is Lifetime.NO_VALUE:
                self._read(parameter, index, None)
        self.operator.check_quantization(call)

    def _defaults(self) -> dict[str, Any]:
        return {
            slot.name: slot.default
            for signature in self.operator.signatures + self.operator.extended_signatures
            for slot in signature
            if isinstance(slot, Parameter) and slot.default is not None
        }

    def _place(self, slot: Slot, index: int) -> str:
        return f"{slot.name}, {self.subgraph.describe_operand(index)}"

    def _read(self, parameter: Parameter, index: int, array: Array | None) -> Any:
        with located(self._place(parameter, index)):
            if array is None:
                require(parameter.default is not None, "it cannot be omitted")
                return parameter.default
            require(
                parameter.rank in (None, array.ndim),
                f"it needs rank {parameter.rank}, but has shape {shape_text(array.shape)}",
            )
            if array.dtype == np.uint8:  # A file, not a list of numbers.
                return content_behind(array)
            require(parameter.rank is not None or array.ndim <= 1, "it needs a rank of 0 or 1")
            value = array.tolist()
            if parameter.minimum is not None and value < parameter.minimum:
                raise invalid(f"it must be at least {parameter.minimum}, not {value}")
            if parameter.choices is not None and value not in parameter.choices:
                raise invalid(f"it must be one of {list(parameter.choices)}, not {value}")
            return value

    def _check_rank(self, slot: Data, index: int, shape: Shape | None) -> None:
        if shape is None:
            return
        with located(self._place(slot, index)):
            require(
                slot.rank in (None, len(shape)),
                f"it needs rank {slot.rank}, but has shape {shape_text(shape)}",
            )
            if not self.extended and self.subgraph.operands[index].type.is_tensor:
                limit = self.operator.max_rank or len(shape)
                require(shape, "the HAL has no tensors of rank 0")
                require(len(shape) <= limit, f"rank {len(shape)} is above the HAL's {limit}")

    def _check_outputs(self, shapes: tuple[Shape, ...]) -> None:
        require(
            len(shapes) == len(self.outputs),
            f"it has {len(self.outputs)} outputs, but computes {len(shapes)}",
        )
        for index, shape in zip(self.outputs, shapes, strict=True):
            operand = self.subgraph.operands[index]
            with located(f"output {self.subgraph.describe_operand(index)}"):
                check_size(shape, operand.type.dtype.itemsize)
                require(
                    fits(shape, operand.shape),
                    f"it is declared as {shape_text(operand.shape)}, "
                    f"but comes out as {shape_text(shape)}",
                )

    def _check_types(self, call: Call) -> None:
        slots = list(dict.fromkeys(slot for slot, _ in self.data))
        present = [
            (slots.index(slot), operand.type)
            for (slot, _), operand in zip(self.data, call.inputs, strict=True)
            if operand.lifetime is not Lifetime.NO_VALUE
        ]
        results = [(len(slots) + i, operand.type) for i, operand in enumerate(call.outputs)]
        types = self.operator.types
        if callable(types):
            taken = types(call)
        else:
            taken = any(
                all(row[min(column, len(row) - 1)] is kind for column, kind in present + results)
                for row in types + (self.operator.extended_types if self.extended else ())
            )
        if not taken:
            given, made = (", ".join(kind.name for _, kind in part) for part in (present, results))
            raise invalid(f"it does not take ({given}) -> {made}")


class Binder:
    """Binds the operations of one subgraph. Those of one form share their checks and results."""

    def __init__(self, subgraph: Subgraph, extended: bool) -> None:
        self._subgraph, self._extended = subgraph, extended
        self._forms: dict[Hashable, tuple[_Places, dict[Any, Resolved]]] = {}

    def bind(self, operator: Operator, operation: Operation) -> Binding:
        subgraph, extended, operands = self._subgraph, self._extended, self._subgraph.operands
        forms = [operands[index].form for index in operation.inputs + operation.outputs]
        key = operator.name, len(operation.inputs), *forms
        if seen := self._forms.get(key):
            return _binding(operator, operation, subgraph, extended, *seen)
        slots = [*enumerate(_signature(operator, operation, subgraph, extended))]
        places = (
            [(at, slot) for at, slot in slots if isinstance(slot, Data)],
            [(at, slot) for at, slot in slots if isinstance(slot, Parameter)],
        )
        binding = _binding(operator, operation, subgraph, extended, places)
        binding.check_declared()
        if not all(_is_in_its_form(operands[index]) for _, index in binding.parameters):
            return binding
        known: dict[Any, Resolved] = {}
        self._forms[key] = places, known
        return replace(binding, known=known)


def _is_in_its_form(parameter: Operand) -> bool:
    is_small = parameter.lifetime.has_data and len(parameter.data) <= SMALL_CONSTANT_BYTES
    return is_small or parameter.lifetime is Lifetime.NO_VALUE


def bind(operator: Operator, operation: Operation, subgraph: Subgraph, extended: bool) -> Binding:
    return Binder(subgraph, extended).bind(operator, operation)


def _signature(
    operator: Operator, operation: Operation, subgraph: Subgraph, extended: bool
) -> Signature:
    """A slot for each of the operation's inputs."""
    require(operator.types or extended, 'this operator needs "extended": true')
    signatures = operator.signatures + (operator.extended_signatures if extended else ())
    operands = [subgraph.operands[index] for index in operation.inputs]
    candidates = [
        slots for each in signatures if len(slots := _expand(each, len(operands))) == len(operands)
    ]
    counts = " or ".join(map(str, sorted({len(signature) for signature in signatures})))
    require(candidates, f"it has {len(operands)} inputs, but takes {counts}")

    def misfits(slots: Signature) -> list[int]:
        return [i for i, slot in enumerate(slots) if not _takes(slot, operands[i], operands[0])]

    def guesses(slots: Signature) -> int:
        """How many parameters need a rank that their operands are not yet known to have."""
        pairs = zip(slots, operands, strict=True)
        return sum(isinstance(s, Parameter) and bool(s.rank) and x.shape is None for s, x in pairs)

    slots = min(candidates, key=lambda slots: (len(misfits(slots)), guesses(slots)))
    for position in misfits(slots):
        operand = operands[position]
        raise invalid(
            f"input {position} ({slots[position].name}) cannot be "
            f"{subgraph.describe_operand(operation.inputs[position])}, "
            f"a {operand.type.name} {shape_text(operand.shape)}"
        )
    return slots


def _binding(
    operator: Operator,
    operation: Operation,
    subgraph: Subgraph,
    extended: bool,
    places: _Places,
    known: dict[Any, Resolved] | None = None,
) -> Binding:
    (data, parameters), inputs = places, operation.inputs
    return Binding(
        operator,
        subgraph,
        tuple([(slot, inputs[at]) for at, slot in data]),
        tuple([(slot, inputs[at]) for at, slot in parameters]),
        operation.outputs,
        extended,
        known,
    )


def _expand(signature: Signature, count: int) -> Signature:
    def copies(slot: Slot) -> int:
        if isinstance(slot, Data) and slot.repeated:
            return max(count - len(signature) + 1, 0 if slot.optional else 1)
        return 1

    return tuple(each for slot in signature for each in [slot] * copies(slot))


def _takes(slot: Slot, operand: Operand, first: Operand) -> bool:
    if isinstance(slot, Data):
        return True  # The operator's type rows judge these.
    if OperandType.FLOAT16 in slot.types:  # Such a scalar follows the data beside it.
        wanted = OperandType.FLOAT32
        if first.type is OperandType.TENSOR_FLOAT16:
            wanted = OperandType.FLOAT16
        elif first.type.dtype.kind != "f" and OperandType.INT32 in slot.types:
            wanted = OperandType.INT32
        return operand.type is wanted
    unranked = operand.shape is None or operand.lifetime is Lifetime.NO_VALUE
    return operand.type in slot.types and (
        unranked or slot.rank in (None, len(operand.shape or ()))
    )
