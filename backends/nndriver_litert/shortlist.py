"""Box selection among only the best-scoring boxes, where that decides the result.

Suppression goes from the best score down, and stops at the last detection that is wanted. LiteRT
still decodes and sorts every box first, which costs several times as much as finding the best.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nndriver.graph.ir import Graph
from nndriver.model.types import Array
from nndriver.operators.attributes import Detection
from nndriver.runtime.backend import Workload

_CANDIDATES_PER_DETECTION = 12
_LEAST_REDUCTION = 4

Compile = Callable[[Graph], Workload]


def shortlisted(graph: Graph, compile_graph: Compile) -> Workload:
    """Any graph other than a lone, large box selection is compiled as it is."""
    node, *others = graph.nodes
    if others or node.op != "TFLITE_DETECTION_POSTPROCESS":
        return compile_graph(graph)
    options = node.attributes_as(Detection)
    length = _CANDIDATES_PER_DETECTION * options.max_detections
    is_large = node.inputs[0].shape[1] >= _LEAST_REDUCTION * length
    if options.per_class or not is_large or not options.score_threshold > -np.inf:
        return compile_graph(graph)
    return _Shortlisted(graph, length, compile_graph)


class _Shortlisted(Workload):
    def __init__(self, graph: Graph, length: int, compile_graph: Compile) -> None:
        (self._node,), self._graph, self._length = graph.nodes, graph, length
        self._options = self._node.attributes_as(Detection)
        inputs = tuple(
            replace(each, shape=(*each.shape[:-2], length, each.shape[-1]), data=None)
            for each in self._node.inputs
        )
        few = Graph(inputs, (replace(self._node, inputs=inputs),), self._node.outputs)
        self._few = compile_graph(few)
        self._all = compile_graph(replace(graph, outputs=self._node.outputs))
        self._wanted = [*map(self._node.outputs.index, graph.outputs)]
        # The bounds of each box's scores without the background. The last needs no end.
        _, boxes, columns = self._node.inputs[1].shape
        starts = np.arange(boxes) * columns + columns - self._options.class_count
        self._bounds = np.stack([starts, starts + self._options.class_count], axis=1).ravel()[:-1]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        results = self._among_the_best(inputs) or self._all.run(inputs)
        used = int(results[3][0]) * self._options.classes_per_detection
        for result in results[:3]:  # LiteRT leaves stale memory there.
            result[0, used:] = 0
        return [results[position] for position in self._wanted]

    def _among_the_best(self, inputs: Sequence[Array]) -> list[Array] | None:
        """None where a box that was left out could have been selected."""
        given = dict(zip(self._graph.inputs, inputs, strict=True))
        arrays = [given[each] if each.data is None else each.data for each in self._node.inputs]
        best = np.maximum.reduceat(arrays[1].ravel(), self._bounds)[::2]
        if np.isnan(best).any():
            return None
        best_left_out = np.partition(best, -self._length - 1)[-self._length - 1]
        chosen = np.flatnonzero(best > best_left_out)  # In their order, which breaks ties.
        rows = np.zeros(self._length, np.intp)
        rows[: len(chosen)] = chosen
        few = [each.take(rows, axis=-2) for each in arrays]
        few[1][0, len(chosen) :] = -np.inf
        results = self._few.run(few)
        is_full = results[3][0] == self._options.max_detections
        return results if is_full or best_left_out < self._options.score_threshold else None
