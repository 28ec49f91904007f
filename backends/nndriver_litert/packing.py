"""Works out, from a .tflite file's structure, how much XNNPACK makes of its weights."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from nndriver.formats.tflite.dataflow import computed_from_inputs
from nndriver.formats.tflite.reader import integers, operator_name, type_name

LAYERS = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
    "custom:Convolution2DTransposeBias",
)
"""XNNPACK packs their second input: it copies it into the order in which its kernels read."""
_BITS = {"FLOAT32": 32, "FLOAT16": 16, "INT4": 4, "INT2": 2}


class Packing(NamedTuple):
    packed_bytes: int
    """Of the subgraphs that are to run."""
    cached_bytes: int
    """Of the whole file, where layers with the same weights share them."""
    largest_bytes: int
    """Of one layer."""
    expanded_bytes: int
    """Quantized or sparse weights that each session keeps as plain floats, cache or no cache."""
    is_cacheable: bool
    """Whether XNNPACK's weight cache is safe. It knows weights only by their buffer, so two layers
    that pack one buffer in different ways would both get the first one's."""


class FilePacking:
    """Looks at every subgraph of a file once, for all of its signatures."""

    def __init__(self, root: Any) -> None:
        """`root` is the schema's ModelT."""
        self._root, self._is_cacheable = root, True
        self._sizes: dict[int, int] = {}
        self._uses: defaultdict[int, set[Hashable]] = defaultdict(set)
        self._own = [*map(self._survey, root.subgraphs)]
        self._is_cacheable &= all(len(each) == 1 for each in self._uses.values())
        self._uses.clear()

    def of(self, running: Collection[int]) -> Packing:
        """`running` are the positions of the subgraphs that are to run."""
        packed, expanded = (sum(self._own[at][part] for at in running) for part in range(2))
        sizes = self._sizes.values()
        return Packing(packed, sum(sizes), max(sizes, default=0), expanded, self._is_cacheable)

    def _survey(self, subgraph: Any) -> tuple[int, int]:
        """The subgraph's packed bytes and its expanded bytes."""
        tensors, varying = subgraph.tensors or (), computed_from_inputs(subgraph)
        packed = expanded = 0
        # For each computed constant, the stored tensor that it is an expansion of, if any.
        origins: dict[int, int | None] = {}
        for operator in subgraph.operators or ():
            name, inputs = operator_name(self._root, operator), integers(operator.inputs)
            constants = [index for index in integers(operator.outputs) if index not in varying]
            if constants and inputs and name in ("DEQUANTIZE", "DENSIFY"):
                origins.update(dict.fromkeys(constants, origins.get(inputs[0], inputs[0])))
                source = tensors[inputs[0]]
                if name == "DENSIFY" or type_name(source) != "FLOAT16":
                    expanded += 4 * max(math.prod(integers(source.shape)), 0)
                self._is_cacheable &= name != "DENSIFY"
            elif constants:
                origins.update(dict.fromkeys(constants))
            if name not in LAYERS or len(inputs) < 2 or inputs[1] in varying:
                continue
            stored = [origins.get(index, index) for index in inputs if index >= 0]
            self._is_cacheable &= None not in stored
            origin = origins.get(inputs[1])
            weights = tensors[inputs[1] if origin is None else origin]
            involved = [i for i in (*stored, *integers(operator.outputs)) if i is not None]
            use = _use(name, operator, weights, [tensors[index] for index in involved])
            self._uses[weights.buffer].add((use, _blocks(weights, tensors)))
            bits = _BITS.get(type_name(tensors[inputs[1]]), 8)
            self._sizes[weights.buffer] = max(math.prod(integers(weights.shape)), 0) * bits // 8
            packed += self._sizes[weights.buffer]
        return packed, expanded


def _use(name: str, operator: Any, weights: Any, tensors: list[Any]) -> Hashable:
    """All that may decide how a layer's weights are packed."""
    options = repr(operator.builtinOptions and vars(operator.builtinOptions))
    parameters = [
        (each.type, q and (_bytes(q.scale), _bytes(q.zeroPoint), q.quantizedDimension))
        for each in tensors
        for q in [each.quantization]
    ]
    return name, options, integers(operator.customOptions), integers(weights.shape), *parameters


def _bytes(vector: Any) -> bytes:
    return b"" if vector is None else np.asarray(vector).tobytes()


def _blocks(weights: Any, tensors: Any) -> Hashable:
    """Blockwise scales and zero points are tensors, which each subgraph numbers in its own way."""
    details = weights.quantization and weights.quantization.details
    return details and tuple(
        tensors[value].buffer if name in ("scales", "zeroPoints") and value >= 0 else _bytes(value)
        for name, value in vars(details).items()
    )
