"""Validates a model, and works out what can be known of it before it runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from operator import is_
from weakref import WeakKeyDictionary, ref

import numpy as np

from nndriver.errors import DriverError, located, require
from nndriver.formats.model import Model
from nndriver.formats.tflite.builder import ImportedSubgraph
from nndriver.garbage import rare_collections
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.model.structure import check_structure
from nndriver.model.subgraph import Operand, Operation, Subgraph
from nndriver.model.types import (
    UNKNOWN,
    Array,
    Lifetime,
    OperandType,
    Shape,
    fits,
    is_known,
    shape_text,
)
from nndriver.operators import find_operator
from nndriver.operators.binding import Binder, Binding, Resolved

VariableOperands = tuple[tuple[int | None, int | None], ...]
"""For each variable, the input that is its old value and the output that is its new one."""


@dataclass(frozen=True)
class Facts:
    """What is known of operands, by index. An omitted one has the shape None and no value."""

    shapes: dict[int, Shape | None]
    values: dict[int, Array]

    def copy(self) -> "Facts":
        return Facts(dict(self.shapes), dict(self.values))

    def about(self, indexes: Collection[int]) -> "Facts":
        shapes = {index: self.shapes[index] for index in indexes if index in self.shapes}
        return Facts(shapes, {i: self.values[i] for i in indexes if i in self.values})

    def learn(self, values: Mapping[int, Array | None]) -> None:
        for index, value in values.items():
            self.shapes[index] = None if value is None else value.shape
            if value is not None:
                self.values[index] = value


@dataclass(frozen=True)
class ValidSubgraph:
    """A subgraph that has passed validation, and can work out shapes from known facts."""

    subgraph: Subgraph
    bindings: tuple[Binding | None, ...]
    """Each operation, matched to its operator's declaration. None where there is no declaration."""
    extended: bool
    callees: Mapping[int, tuple["ValidSubgraph", ...]]
    """The subgraphs of each IF and WHILE, by its position."""
    vouch: Callable[[tuple[Shape, ...]], int | None] | None = None
    """For a whole file as one operation: maps its inputs' shapes to `Opaque.working_bytes`."""
    variables: VariableOperands = ()
    _latest: dict[int, tuple[list[Shape | None], list[Array | None], Resolved]] = field(
        default_factory=dict, init=False, compare=False
    )
    """By position: the shapes and parameters that it was last resolved for, and the result."""
    _accepted: dict[int, tuple[ref[object], set[int]]] = field(
        default_factory=dict, init=False, compare=False
    )

    def accepted_by(self, backend: object) -> set[int]:
        """The operations that it is known to take at the likely shapes. Whoever asks adds to it."""
        known = self._accepted.get(id(backend))
        if known is None or known[0]() is not backend:
            known = self._accepted[id(backend)] = ref(backend), set()
        return known[1]

    def reordered(self, subgraph: Subgraph, variables: VariableOperands) -> "ValidSubgraph":
        """For a subgraph that differs only in the order of its inputs and outputs."""
        valid = replace(self, subgraph=subgraph, variables=variables)
        for name in ("_constants", "_declared_shapes", "certain"):
            vars(valid)[name] = getattr(self, name)
        valid._latest.update(self._latest)
        return valid

    def constants(self) -> Facts:
        return self._constants.copy()

    @cached_property
    def _constants(self) -> Facts:
        facts = Facts({}, {})
        facts.learn(
            {
                index: operand.value() if operand.lifetime.has_data else None
                for index, operand in enumerate(self.subgraph.operands)
                if operand.lifetime.has_data or operand.lifetime is Lifetime.NO_VALUE
            }
        )
        return facts

    def resolve(self, position: int, facts: Facts) -> Resolved | None:
        """Adds the operation's output shapes to `facts`, or gives None if too little is known."""
        binding = self.bindings[position]
        if binding is None:
            return None
        try:
            shapes = [facts.shapes[index] for _, index in binding.data]
            values = [
                None if facts.shapes.get(index, ()) is None else facts.values[index]
                for _, index in binding.parameters
            ]
        except KeyError:
            return None
        latest = self._latest.get(position)
        if latest and latest[0] == shapes and all(map(is_, latest[1], values)):
            resolved = latest[2]
        else:
            with located(self.subgraph.describe_operation(position)):
                resolved = binding.resolve(facts.shapes, facts.values)
            self._latest[position] = shapes, values, resolved
        if resolved.shapes is not None:
            facts.shapes.update(zip(binding.outputs, resolved.shapes, strict=True))
        return resolved

    @cached_property
    def certain(self) -> tuple[Facts, Sequence[Resolved | None]]:
        """What `propagate` makes of the constants alone. Nobody may change it."""
        return (facts := self.constants()), self.propagate(facts)

    def propagate(self, facts: Facts) -> list[Resolved | None]:
        """Resolves every operation that `facts` and the declared shapes decide."""
        facts.shapes.update(self._declared_shapes | facts.shapes)
        return [self.resolve(position, facts) for position in range(len(self.bindings))]

    @cached_property
    def _declared_shapes(self) -> dict[int, Shape | None]:
        operands = enumerate(self.subgraph.operands)
        return {index: operand.shape for index, operand in operands if is_known(operand.shape)}

    def shape_value(self, position: int, facts: Facts) -> Array:
        """The output of SHAPE or RANK."""
        operation = self.subgraph.operations[position]
        shape, dtype = (
            facts.shapes[operation.inputs[0]] or (),
            self.subgraph.operands[operation.outputs[0]].type.dtype,
        )
        return np.array(shape if operation.type == "SHAPE" else len(shape), dtype)

    def likely(self, certain: Facts | None = None) -> tuple[Facts, list[Resolved | None]]:
        """Like `propagate`, with default shapes where nothing else decides, if those fit."""
        if certain is None and self._has_fixed_shapes:
            return self.certain[0].copy(), [*self.certain[1]]
        certain = certain or self.constants()
        # A file with free image sizes may state a 1x1 placeholder that its filters don't fit.
        with suppress(DriverError):
            facts = self._with_default_shapes(certain)
            return facts, self.propagate(facts)
        facts = certain.copy()
        return facts, self.propagate(facts)

    @property
    def _has_fixed_shapes(self) -> bool:
        return all(index in self.certain[0].shapes for index in self._guessed)

    def likely_shapes_fit(self) -> bool:
        return self.likely()[0].shapes.keys() >= {*self.subgraph.inputs}

    @cached_property
    def _guessed(self) -> tuple[int, ...]:
        """The operands whose shapes no rule gives."""
        unruled = (each.outputs for each in self.bindings if each and each.operator.runs_alone)
        return *self.subgraph.inputs, *(index for outputs in unruled for index in outputs)

    def _with_default_shapes(self, certain: Facts) -> Facts:
        facts = certain.copy()
        for index in self._guessed:
            if is_known(shape := self.subgraph.operands[index].default_shape):
                facts.shapes.setdefault(index, shape)
        return facts


_validated: WeakKeyDictionary[Model, ValidSubgraph] = WeakKeyDictionary()


def validate(model: Model) -> ValidSubgraph:
    """The main subgraph, or INVALID_ARGUMENT with the first fault found."""
    require(isinstance(model, Model), f"expected a nndriver.Model, not {type(model).__name__}")
    if model not in _validated:
        main, variables = model.main, _variable_operands(model)
        if model.unwired and _unordered(model.unwired) == _unordered(model):
            _validated[model] = validate(model.unwired).reordered(main, variables)
        else:
            _validated[model] = validate_subgraphs(
                main, model.referenced, model.extended, variables
            )
    return _validated[model]


def _unordered(model: Model) -> object:
    """All that validation looks at, but for the order of the inputs and of the outputs."""
    main = model.main
    boundary = sorted(main.inputs), sorted(main.outputs)
    return boundary, main.operations, main.operands, model.referenced, model.extended


def _variable_operands(model: Model) -> VariableOperands:
    names, main = model.variables, model.main
    old = dict(zip(names.read, main.inputs[len(model.inputs) :], strict=True))
    new = dict(zip(names.written, main.outputs[len(model.outputs) :], strict=True))
    return tuple((old.get(name), new.get(name)) for name in old | new)


@rare_collections()
def validate_subgraphs(
    main: Subgraph, referenced: Sequence[Subgraph], extended: bool, variables: VariableOperands = ()
) -> ValidSubgraph:
    check_structure(main, referenced, extended)

    @cache
    def callee(index: int) -> ValidSubgraph:
        with located(f"referenced subgraph {index}"):
            return _validate_operations(referenced[index], extended, callee)

    return _validate_operations(main, extended, callee, variables)


def _validate_operations(
    subgraph: Subgraph,
    extended: bool,
    callee: Callable[[int], ValidSubgraph],
    variables: VariableOperands = (),
) -> ValidSubgraph:
    bindings: list[Binding | None] = []
    callees, binder = {}, Binder(subgraph, extended)
    imported = subgraph.bindings if extended and isinstance(subgraph, ImportedSubgraph) else {}
    for position, operation in enumerate(subgraph.operations):
        with located(subgraph.describe_operation(position)):
            operator = find_operator(operation.type)
            require(operator or operation.type in HAL_OPERATION_CODES, "unknown operation type")
            binding = imported.get(position)
            if operator and not binding:
                binding = binder.bind(operator, operation)
            bindings.append(binding)
            if operation.type in ("IF", "WHILE"):
                callees[position] = tuple(map(callee, subgraph.callees(position)))
                check_call(
                    subgraph, operation, [each.subgraph for each in callees[position]], extended
                )
    valid = ValidSubgraph(subgraph, tuple(bindings), extended, callees, variables=variables)
    _ = valid.certain  # It runs every shape rule that it can.
    return valid


def check_call(
    caller: Subgraph, operation: Operation, callees: list[Subgraph], extended: bool
) -> None:
    match = partial(_check_match, exactly=not extended)
    require(len(callees) == 2, "it must name two subgraphs, and pass none as an argument")
    is_loop = operation.type == "WHILE"
    arguments = [caller.operands[index] for index in operation.inputs[2 if is_loop else 3 :]]
    results = [caller.operands[index] for index in operation.outputs]
    outputs = [[each.operands[index] for index in each.outputs] for each in callees]
    for each in callees:
        match(arguments, [each.operands[index] for index in each.inputs], "inputs")
    if is_loop:
        condition, carried = outputs
        require(len(condition) == 1, "its condition must have one output")
        match(arguments[: len(carried)], carried, "outputs")
        match(results, carried[: len(results)], "outputs")
    else:
        condition = [caller.operands[operation.inputs[0]]]
        for made in outputs:
            match(results, made, "outputs")
    require(
        condition[0].type is OperandType.TENSOR_BOOL8
        and set(condition[0].shape or ()) <= {1, UNKNOWN},
        "its condition must be one TENSOR_BOOL8 element",
    )


def _check_match(outer: list[Operand], inner: list[Operand], role: str, exactly: bool) -> None:
    """Checks operands against a callee's. For a .tflite only element types count, as in LiteRT."""
    require(len(outer) == len(inner), f"a subgraph has {len(inner)} {role}, not {len(outer)}")
    for position, (a, b) in enumerate(zip(outer, inner, strict=True)):
        require(
            a.type.dtype == b.type.dtype
            and (not exactly or (a.type, a.scale, a.zero_point) == (b.type, b.scale, b.zero_point))
            and (not is_known(a.shape) or fits(a.shape, b.shape)),
            f"number {position} of a subgraph's {role} is {b.type.name} {shape_text(b.shape)}, "
            f"which does not match {a.type.name} {shape_text(a.shape)}",
        )
