"""Which tensors of a .tflite subgraph depend on which, whatever its operators compute."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from nndriver.errors import invalid
from nndriver.formats.tflite.reader import integers

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BITCAST")
_IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE")


def check_order(subgraph: Any) -> None:
    """Refuses a tensor that is read before it is written. LiteRT would read stale memory."""
    tensors, given = subgraph.tensors or (), set(integers(subgraph.inputs))
    given.update(index for index, tensor in enumerate(tensors) if tensor.isVariable)
    operators = subgraph.operators or ()
    unwritten = {index for each in operators for index in integers(each.outputs)} - given - {-1}
    for position, operator in enumerate(operators):
        for index in unwritten.intersection(integers(operator.inputs)):
            raise invalid(f"operator {position} reads tensor {index} before it is written")
        unwritten.difference_update(integers(operator.outputs))


def computed_from_inputs(subgraph: Any, through: Callable[[Any], bool] = bool) -> set[int]:
    """The inputs and the tensors computed from them, by the operators that `through` accepts."""
    reached = set(integers(subgraph.inputs))
    for operator in subgraph.operators or ():
        if not reached.isdisjoint(integers(operator.inputs)) and through(operator):
            reached.update(integers(operator.outputs))
            reached.discard(-1)
    return reached


def has_folded_output(subgraph: Any, through: Callable[[Any], bool] = bool) -> bool:
    """Whether an operator computes one of the subgraph's outputs from constants alone.

    The results of the operators that `through` rejects count as constants.
    """
    written = {index for each in subgraph.operators or () for index in integers(each.outputs)}
    varying = computed_from_inputs(subgraph, through)
    return not written.intersection(integers(subgraph.outputs)) <= varying


def wrongly_overwritten(subgraph: Any, name_of: Callable[[Any], str]) -> list[set[int]]:
    """For each operator, the inputs that LiteRT may overwrite while another has yet to read them.

    Its reshapes share their input's memory, and some operators compute in place if their input
    has one reader. It counts the readers of only the last and the first tensor in such a chain,
    and so misses those of any in between.
    """
    operators = subgraph.operators or ()
    readers = Counter(index for each in operators for index in integers(each.inputs))
    readers.update(integers(subgraph.outputs))
    sharing, at_risk, found = set[int](), set[int](), []
    for operator in operators:
        name, inputs, outputs = (
            name_of(operator),
            *map(integers, (operator.inputs, operator.outputs)),
        )
        found.append(at_risk.intersection(inputs) if name in _IN_PLACE else set())
        if name in _RESHAPES and inputs:
            source = inputs[0]
            if source in at_risk or (source in sharing and readers[source] > 1):
                at_risk.update(outputs)
        if name in _RESHAPES or name in _IN_PLACE:
            sharing.update(outputs)
    return found


def overwrites_carried_value(body: Any) -> bool:
    """Whether a loop's body passes an input on to a later place, as when it keeps the last state.

    LiteRT copies the outputs over the inputs one by one, so that place would get the new value.
    """
    inputs, outputs = integers(body.inputs), integers(body.outputs)
    replaced = set[int]()
    for given, result in zip(inputs, outputs, strict=False):
        if result in replaced:
            return True
        if result != given:
            replaced.add(given)
    return False
