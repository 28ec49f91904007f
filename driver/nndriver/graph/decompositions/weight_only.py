"""Layers with narrow weights, as float layers, for backends that do not take them whole."""

from functools import partial

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.decompositions.registry import falls_back
from nndriver.graph.ir import Node, Tensor
from nndriver.model.narrow import widen
from nndriver.operators.attributes import Dense, NarrowWeights


def _widened(build: NodeBuilder, node: Node) -> Tensor:
    options = node.attributes_as(NarrowWeights)
    weights, scales, zero_points = (each.data for each in node.inputs[1:4])
    assert weights is not None and scales is not None and zero_points is not None
    make = partial(widen, options.encoding, options.depth, weights, scales, zero_points)
    return build.float_weights((len(weights), options.depth), make)


@falls_back("WEIGHT_ONLY_FULLY_CONNECTED", into=["FULLY_CONNECTED"])
def _fully_connected(build: NodeBuilder, node: Node) -> Tensor:
    inputs = [node.inputs[0], _widened(build, node), node.inputs[4]]
    return build.add("FULLY_CONNECTED", inputs, node.output, node.output.shape, Dense())


@falls_back("WEIGHT_ONLY_GATHER", into=["GATHER"])
def _gather(build: NodeBuilder, node: Node) -> Tensor:
    return build.gather(_widened(build, node), node.inputs[0], 0)
