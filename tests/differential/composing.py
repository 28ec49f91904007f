"""Draws whole graphs. LiteRT runs each step as it is drawn, which gives the next its operands."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from nndriver.tools.verify.litert_process import NoAnswer
from tests.differential import operators  # noqa: F401 (it fills DRAWERS)
from tests.differential.agreement import magnitude
from tests.differential.drawing import DRAWERS, ONLY_STORED, Draw
from tests.differential.files import to_bytes
from tests.differential.graphs import BOOL, INT32, Graph, Kind, Step, Tensor

LITERT_BYTES = 2**26
"""Its memory, which a kernel that misreads a shape would otherwise fill."""
_MOST_ELEMENTS = 20_000


class Composer:
    def __init__(self, litert, only=""):
        """`only` keeps the operators whose names have that in them."""
        self._litert, self._names = litert, [name for name in DRAWERS if only in name]
        self._weights = [*accumulate(DRAWERS[name][1] for name in self._names)]

    def draw(self, seed):
        """The steps, which hold LiteRT's results, and the graph and the file made of them."""
        d, steps = Draw(seed), []
        for _ in range(d.choice((1, 1, 1, 1, 1, 2, 2, 2, 3, 5))):
            step, content = self._draw_step(d)
            steps.append(step)
            first = [each for each in step.given[:1] if each.role == "input"]
            d.earlier += filter(_is_usable, first + step.outputs)
        graph = Graph.of(steps)
        if len(steps) == 1 and d.chance(0.7):
            return steps, graph, content
        graph = replace(graph, states_shapes=d.chance(0.8))
        if d.chance(0.1) and all(x.role != "variable" for step in steps for x in step.given):
            graph = d.choice(_ENCLOSURES)(d, graph)
        elif d.chance(0.2):
            graph = replace(graph, free_axis=d.randint(0, 2))
        return steps, graph, to_bytes(graph)

    def _draw_step(self, d):
        while True:
            (d.name,) = d.choices(self._names, cum_weights=self._weights)
            if drawn := self.attempt(d):
                return drawn

    def attempt(self, d):
        """A step of the operator `d.name` and its file, or None unless LiteRT runs it."""
        try:
            with np.errstate(all="ignore"):
                step = DRAWERS[d.name][0](d)
            content = to_bytes(graph := Graph.of([step]))
            results = self._litert.run(content, graph.arrays, "reference")
        except (OverflowError, NoAnswer):  # The first is a number that does not fit its type.
            return None
        for tensor, result in zip(step.outputs, results, strict=True):
            is_misread = tensor.kind.dtype != result.dtype or tensor.kind.type in ONLY_STORED
            if is_misread or result.size > _MOST_ELEMENTS:
                return None
            tensor.value = result
        return (step, content) if results else None


def _is_usable(tensor):
    """Activations have one scale, and are far from overflowing in a sum."""
    return len(tensor.kind.scales) < 2 and magnitude([tensor]) < 1e15


def _copies(tensors, role):
    return [replace(each, role=role) for each in tensors]


def _constant(kind, value):
    return Tensor(kind, "constant", np.array(value, kind.dtype))


def _calling(name, table, inputs, outputs, graph, /, **options):
    step = Step(name, inputs, _copies(outputs, "computed"), table, options)
    return Graph.of([step], states_shapes=graph.states_shapes)


def in_composite(d, graph):
    options = {"name": "drawn", "decompositionSubgraphIndex": graph, "compositeAttributes": [0]}
    name, inputs = "STABLEHLO_COMPOSITE", _copies(graph.inputs, "input")
    return _calling(name, "StableHLOComposite", inputs, graph.outputs, graph, **options)


def in_branch(d, graph):
    condition = d.tensor(BOOL, (1,))
    other = Graph([], graph.inputs, _copies(graph.outputs, "constant"))
    branches = (graph, other) if condition.value else (other, graph)
    options = dict(zip(("thenSubgraphIndex", "elseSubgraphIndex"), branches, strict=True))
    inputs = [condition, *_copies(graph.inputs, "input")]
    return _calling("IF", "If", inputs, graph.outputs, graph, **options)


def in_case(d, graph):
    """LiteRT runs the last branch for an index out of range."""
    count = d.randint(1, 5)
    index = Tensor(INT32, "input", np.array(d.randint(-1, count), np.int32))
    branches = [
        Graph([], graph.inputs, [d.tensor(x.kind, x.shape, constant=1) for x in graph.outputs])
        for _ in range(count)
    ]
    branches[index.value if index.value < count else -1] = graph
    inputs, options = [index, *_copies(graph.inputs, "input")], {"branchSubgraphIndices": branches}
    return _calling("STABLEHLO_CASE", "StablehloCase", inputs, graph.outputs, graph, **options)


def in_loop(d, graph):
    """Each of two turns computes the outputs anew."""
    counter = Tensor(INT32, "input", np.zeros((), np.int32))
    blanks = [d.tensor(each.kind, each.shape, constant=0) for each in graph.outputs]
    carried, following = [counter, *graph.inputs, *blanks], replace(counter, role="computed")
    goes_on = Tensor(BOOL, value=np.array(True))
    condition = Graph([Step("LESS", [counter, _constant(INT32, 2)], [goes_on])], carried, [goes_on])
    count = Step("ADD", [counter, _constant(INT32, 1)], [following], "Add")
    results = [following, *graph.inputs, *graph.outputs]
    body = Graph([count, *graph.steps], carried, results, graph.states_shapes)
    options = {"condSubgraphIndex": condition, "bodySubgraphIndex": body}
    loop = _calling("WHILE", "While", _copies(carried, "input"), results, graph, **options)
    return replace(loop, outputs=loop.outputs[-len(blanks) :])


def through_variable(d, graph):
    *others, last = graph.outputs
    handle, read = Tensor(Kind("RESOURCE")), replace(last)
    steps = [
        Step("VAR_HANDLE", [], [handle], "VarHandle", {"container": "", "sharedName": "last"}),
        Step("ASSIGN_VARIABLE", [handle, last], []),
        Step("READ_VARIABLE", [handle], [read]),
    ]
    return replace(graph, steps=graph.steps + steps, outputs=[*others, read])


_ENCLOSURES = (in_composite, in_branch, in_case, in_loop, through_variable)
