"""Transposes that undo each other, as converters put around a 1-D convolution's activation."""

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.patterns.matching import Dataflow
from nndriver.graph.patterns.views import View
from nndriver.operators import elementwise

_ELEMENTWISE = {each.node_name for each in elementwise.OPERATORS}
_MOVES = ("RESHAPE", "TRANSPOSE")
_MAX_STEPS = 8


def undone(build: NodeBuilder, node: Node, flow: Dataflow) -> Tensor | None:
    """Only reshapes, and functions of single elements, may lie between the two."""
    steps = [node]
    while len(steps) < _MAX_STEPS and flow.is_private(tensor := steps[0].inputs[0]):
        earlier = flow.producers.get(tensor)
        if earlier is None or not (earlier.op in _MOVES or _is_function(earlier)):
            return None
        steps.insert(0, earlier)
        if earlier.op == "TRANSPOSE" and _keeps_order(steps):
            data = earlier.inputs[0]
            for step in (each for each in steps if each.op not in _MOVES):
                numbers = (build.reshape(each, ()) for each in step.inputs[1:])
                data = build.add(step.op, [data, *numbers], data, data.shape, step.attributes)
            return build.reshape(data, node.output.shape)
    return None


def _is_function(node: Node) -> bool:
    are_numbers = all(each.data is not None and each.size == 1 for each in node.inputs[1:])
    return node.op in _ELEMENTWISE and node.inputs[0].dtype == node.output.dtype and are_numbers


def _keeps_order(steps: list[Node]) -> bool:
    view: View | None = View.of(steps[0].inputs[0])
    for step in (each for each in steps if each.op == "TRANSPOSE"):
        view = view and view.after(step)
    return view is not None and len(view.loops) <= 1
