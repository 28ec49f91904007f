"""Validates a model, and works out what can be known of it before it runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from nndriver.errors import located, require
from nndriver.model.model import Model
from nndriver.model.operation_types import FOREIGN_PREFIX, HAL_OPERATION_CODES
from nndriver.model.structure import check_structure
from nndriver.model.subgraph import Subgraph
from nndriver.model.types import Array, Lifetime, Shape, is_known
from nndriver.operators import OPERATORS
from nndriver.operators.binding import Binding, Resolved, bind


@dataclass(frozen=True)
class Facts:
    """What is known of operands, by index. An omitted one has the shape None and no value."""

    shapes: dict[int, Shape | None]
    values: dict[int, Array]

    def copy(self) -> "Facts":
        return Facts(dict(self.shapes), dict(self.values))

    def learn(self, values: Mapping[int, Array | None]) -> None:
        for index, value in values.items():
            self.shapes[index] = None if value is None else value.shape
            if value is not None:
                self.values[index] = value


@dataclass(frozen=True)
class ValidSubgraph:
    subgraph: Subgraph
    bindings: tuple[Binding | None, ...]
    """For each operation. None where the driver has no declaration for it."""

    def constants(self) -> Facts:
        facts = Facts({}, {})
        for index, operand in enumerate(self.subgraph.operands):
            if operand.lifetime.is_constant:
                facts.learn({index: operand.value()})
            elif operand.lifetime is Lifetime.NO_VALUE:
                facts.learn({index: None})
        return facts

    def resolve(self, position: int, facts: Facts) -> Resolved | None:
        """Adds the operation's output shapes to `facts`, or gives None if too little is known."""
        binding = self.bindings[position]
        if binding is None or not _is_decided(binding, facts):
            return None
        with located(self.subgraph.describe_operation(position)):
            resolved = binding.resolve(facts.shapes, facts.values)
        facts.shapes.update(zip(binding.outputs, resolved.shapes, strict=True))
        return resolved

    def propagate(self, facts: Facts) -> list[Resolved | None]:
        """Resolves every operation that `facts` and the declared shapes decide."""
        for index, operand in enumerate(self.subgraph.operands):
            if is_known(operand.shape):
                facts.shapes.setdefault(index, operand.shape)
        return [self.resolve(position, facts) for position in range(len(self.bindings))]


def _is_decided(binding: Binding, facts: Facts) -> bool:
    return all(index in facts.shapes for _, index in binding.data) and all(
        index in facts.values or facts.shapes.get(index, ()) is None
        for _, index in binding.parameters
    )


def validate(model: Model) -> ValidSubgraph:
    """The main subgraph, or INVALID_ARGUMENT with the first fault found."""
    require(isinstance(model, Model), f"expected a nndriver.Model, not {type(model).__name__}")
    check_structure(model)
    for index, subgraph in enumerate(model.referenced):
        with located(f"referenced subgraph {index}"):
            _validate_operations(subgraph, model.extended)
    return _validate_operations(model.main, model.extended)


def _validate_operations(subgraph: Subgraph, extended: bool) -> ValidSubgraph:
    bindings: list[Binding | None] = []
    for position, operation in enumerate(subgraph.operations):
        with located(subgraph.describe_operation(position)):
            if operation.type in OPERATORS:
                bindings.append(bind(OPERATORS[operation.type], operation, subgraph, extended))
                continue
            foreign = extended and operation.type.startswith(FOREIGN_PREFIX)
            require(foreign or operation.type in HAL_OPERATION_CODES, "unknown operation type")
            bindings.append(None)
    valid = ValidSubgraph(subgraph, tuple(bindings))
    valid.propagate(valid.constants())
    return valid
