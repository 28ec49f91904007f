"""Rewrites a model so that outputs which feed inputs are variables, and unwanted outputs are gone.

Streams then carry those values as they carry any variable, and need to know nothing of feedback.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nndriver.errors import invalid, located, require
from nndriver.formats.model import Model
from nndriver.graph.pruning import pruned
from nndriver.graph.validation import validate
from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX, Operand, Operation, Subgraph
from nndriver.model.types import Lifetime, Shape, is_known, shape_text
from nndriver.model.wiring import Wiring
from nndriver.operators.binding import Binding

_MOST_NAMES_SHOWN = 8


def rewired(model: Model, wiring: Wiring | None) -> Model:
    if wiring is None:
        return model
    valid = validate(model)
    shapes = valid.likely()[0].shapes
    inputs = _Ports("input", model.main, model.inputs, model.input_names, shapes)
    outputs = _Ports("output", model.main, model.outputs, model.output_names, shapes)
    with located("feedback"):
        fed = _pairs(wiring, inputs, outputs)
    returned = [at for at in range(len(model.outputs)) if at not in fed.values()]
    if wiring.outputs is not None:
        with located("outputs"):
            returned = [*map(outputs.position, wiring.outputs)]
            require(len({*returned}) == len(returned), "one is listed twice")
            require(returned or fed or model.variables.written, "the model would compute nothing")

    boundary = _Boundary(
        [at for at in range(len(model.main.inputs)) if at not in fed] + [*fed],
        [*returned, *range(len(model.outputs), len(model.main.outputs)), *fed.values()],
        {at: inputs.shape(at) for at in fed},
    )
    names = tuple(f"{VARIABLE_TENSOR_PREFIX}{inputs.name(at)!r}" for at in fed)
    require(len({*names}) == len(names), "feedback: two of the inputs have the same name")
    held, whole = model.variables, model.whole_file
    copies = len({*boundary.outputs}) < len(boundary.outputs)
    return replace(
        model,
        main=boundary.applied_to(model.main, valid.bindings),
        extended=model.extended or copies,  # IDENTITY is an extension.
        variables=replace(held, read=held.read + names, written=held.written + names, zeroed=names),
        whole_file=boundary.applied_to(whole, [None]) if whole and not copies else None,
        input_names={},
        output_names={},
        wiring=wiring,
        unwired=model,
    )


class _Ports:
    """A model's inputs or its outputs, by their names in the signature and by their own."""

    def __init__(
        self,
        role: str,
        main: Subgraph,
        indexes: Sequence[int],
        in_signature: Mapping[str, int],
        shapes: Mapping[int, Shape | None],
    ) -> None:
        self._role, self.operands = role, [main.operands[index] for index in indexes]
        self._shapes = [shapes.get(index) for index in indexes]
        own = {each.name: at for at, each in enumerate(self.operands) if each.name}
        self.positions = own | dict(in_signature)
        self._names = {at: name for name, at in in_signature.items()}
        unaliased = [each.name for each in self.operands if each.name not in in_signature]
        self._ambiguous = {name for name in own if unaliased.count(name) > 1}

    def name(self, position: int) -> str:
        return self._names.get(position, self.operands[position].name)

    def shape(self, position: int) -> Shape | None:
        """Where the model leaves it open, the one that the file states."""
        shape, operand = self._shapes[position], self.operands[position]
        return shape if shape is not None else operand.default_shape or operand.shape

    def position(self, name: str) -> int:
        require(name not in self._ambiguous, f"several {self._role}s are named {name!r}")
        if name not in self.positions:
            raise invalid(f"there is no {self._role} {name!r}; there are {self.listed()}")
        return self.positions[name]

    def describe(self, position: int) -> str:
        operand = self.operands[position]
        text = f"{self._role} {self.name(position)!r} is {operand.type.name} "
        text += shape_text(self.shape(position))
        return text + f" with scale {operand.scale} and zero point {operand.zero_point}" * (
            operand.type.is_quantized
        )

    def listed(self) -> str:
        names = [repr(name) for at in range(len(self.operands)) if (name := self.name(at))]
        more = len(names) - _MOST_NAMES_SHOWN
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) or f"no named {self._role}s"
        return shown + f" and {more} more" * (more > 0)


def _pairs(wiring: Wiring, inputs: _Ports, outputs: _Ports) -> dict[int, int]:
    """The position of the output that feeds each input, by the input's position."""
    alike = [(name, name) for name in inputs.positions if name in outputs.positions]
    fed: dict[int, int] = {}
    for source, target in wiring.pairs:
        output, at = outputs.position(source), inputs.position(target)
        require(at not in fed, f"two outputs feed the input {target!r}")
        if mismatch := _mismatch(inputs, at, outputs, output):
            raise invalid(mismatch)
        fed[at] = output
    if wiring.by_name:
        reason = f"its inputs are {inputs.listed()}, and its outputs {outputs.listed()}"
        for source, target in alike:
            output, at = outputs.position(source), inputs.position(target)
            if mismatch := _mismatch(inputs, at, outputs, output):
                reason = mismatch
            else:
                fed.setdefault(at, output)
        require(fed, f"no output has the name, shape and type of an input: {reason}")
    return dict(sorted(fed.items()))


def _mismatch(inputs: _Ports, at: int, outputs: _Ports, output: int) -> str | None:
    def kind(operand: Operand) -> object:
        return operand.type, operand.scale, operand.zero_point, operand.channels

    operand, shape = inputs.operands[at], inputs.shape(at)
    if not is_known(shape) or operand.type.dtype.hasobject:
        return f"{inputs.describe(at)}, which cannot start as zeros"
    if (kind(operand), shape) != (kind(outputs.operands[output]), outputs.shape(output)):
        return f"{outputs.describe(output)}, but {inputs.describe(at)}"
    return None


@dataclass(frozen=True)
class _Boundary:
    """New lists of inputs and outputs, as positions in the old ones."""

    inputs: list[int]
    outputs: list[int]
    fixed_shapes: dict[int, Shape | None]
    """Of the inputs that are fed, since a variable keeps its shape."""

    def applied_to(self, old: Subgraph, bindings: Sequence[Binding | None]) -> Subgraph:
        operands, copies, outputs = list(old.operands), [], dict[int, None]()
        for at, shape in self.fixed_shapes.items():
            index = old.inputs[at]
            operands[index] = replace(operands[index], shape=shape, default_shape=shape)
        for index in (old.outputs[at] for at in self.outputs):
            if index in outputs:  # The HAL lists no operand twice.
                copies.append(Operation("IDENTITY", (index,), (len(operands),)))
                operands.append(operands[index])
            outputs[len(operands) - 1 if index in outputs else index] = None
        for index in {*old.outputs} - outputs.keys():
            operands[index] = replace(operands[index], lifetime=Lifetime.TEMPORARY_VARIABLE)
        inputs = tuple(old.inputs[at] for at in self.inputs)
        new = Subgraph(operands, (*old.operations, *copies), inputs, tuple(outputs))
        return pruned(new, dict(enumerate(bindings)))
