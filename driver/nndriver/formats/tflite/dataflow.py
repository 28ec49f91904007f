"""Which tensors of a .tflite subgraph depend on which, whatever its operators compute."""

from collections.abc import Callable
from typing import Any

from nndriver.errors import invalid
from nndriver.formats.tflite.reader import integers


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
            reached.update(index for index in integers(operator.outputs) if index >= 0)
    return reached


def has_folded_output(subgraph: Any, through: Callable[[Any], bool] = bool) -> bool:
    """Whether an operator computes one of the subgraph's outputs from constants alone.

    The results of the operators that `through` rejects count as constants.
    """
    written = {index for each in subgraph.operators or () for index in integers(each.outputs)}
    varying = computed_from_inputs(subgraph, through)
    return not written.intersection(integers(subgraph.outputs)) <= varying
