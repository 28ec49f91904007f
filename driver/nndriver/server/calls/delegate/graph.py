"""A subgraph that a delegate has described, and the .tflite file of any part of it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nndriver.budget import Charge, check_room
from nndriver.errors import invalid, require
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import NotModelled, builtin_name
from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.model.content import Content
from nndriver.model.extent import Extent
from nndriver.server.calls.delegate.builtin_data import TYPE_NAMES, read_options
from nndriver.v1 import delegate_pb2 as pb

_OMITTED = -1
_NO_QUANTIZATION, _AFFINE, _BLOCKWISE = range(3)


@dataclass(frozen=True)
class Part:
    """Some of a graph's nodes, by their positions, and the tensors that cross its boundary."""

    nodes: list[int]
    inputs: list[int]
    outputs: list[int]


class Graph:
    """LiteRT owns the variable tensors, so a part takes each as an input and gives it back."""

    def __init__(self, request: pb.OpenGraphRequest, constants: Content) -> None:
        self.tensors, self.nodes = [*request.tensors], [*request.nodes]
        self.outputs = frozenset(request.outputs)
        (extent := Extent(len(self.nodes), len(self.tensors))).check()
        self._charge = Charge(extent.nbytes + request.ByteSize() + len(constants), "the graph")
        self._constants = _split_constants(self.tensors, memoryview(constants))
        self._positions = {node.index: position for position, node in enumerate(self.nodes)}
        require(len(self._positions) == len(self.nodes), "two nodes have the same index")

        self.readers: dict[int, set[int]] = {}
        self._writers: dict[int, int] = {}
        for position, node in enumerate(self.nodes):
            for index in _tensors_of(node):
                require(0 <= index < len(self.tensors), f"tensor {index} does not exist")
            for index in _given(node.inputs):
                self.readers.setdefault(index, set()).add(position)
            self._writers.update(dict.fromkeys(node.outputs, position))

    def positions(self, indexes: Iterable[int]) -> set[int]:
        for index in set(indexes).difference(self._positions):
            raise invalid(f"node {index} does not exist")
        return {self._positions[index] for index in indexes}

    @cached_property
    def convertible(self) -> frozenset[int]:
        """The nodes that a file can hold, and that the importer has a converter for."""
        # Not at the top, since importing it loads the schema.
        from nndriver.formats.tflite.converters import CONVERTERS

        found, writes = set(), Counter(index for node in self.nodes for index in node.outputs)
        for position, node in enumerate(self.nodes):
            with suppress(NotModelled):
                _options_of(node)
                if (
                    _name_of(node) in CONVERTERS
                    and all(map(self._can_carry, _tensors_of(node)))
                    and all(writes[x] == 1 and self._is_computed(x) for x in node.outputs)
                ):
                    found.add(position)
        return frozenset(found)

    def constant_nodes(self, claimed: Collection[int]) -> set[int]:
        """Those of `claimed` that depend on constants alone, such as the widening of weights."""
        found: set[int] = set()
        for position in sorted(claimed):
            inputs = _given(self.nodes[position].inputs)
            if all(x in self._constants or self._writers.get(x) in found for x in inputs):
                found.add(position)
        return found

    def is_needed_outside(self, index: int, nodes: set[int]) -> bool:
        return index in self.outputs or not self.readers.get(index, set()) <= nodes

    def whole_part(self, nodes: set[int]) -> Part:
        """All of the nodes, even those whose results nothing reads."""
        results = [index for each in sorted(nodes) for index in self.nodes[each].outputs]
        outputs = [x for x in results if self.is_needed_outside(x, nodes) or x not in self.readers]
        return self._part(nodes, outputs)

    def partition(self, nodes: set[int], outputs: Iterable[int], claimed: set[int]) -> Part:
        """What one of LiteRT's partitions must compute.

        LiteRT puts all constant nodes in the first partition, whose outputs would then be the
        weights of the others. Instead, each gets a copy of the constant nodes that it needs.
        """
        constant, wanted = self.constant_nodes(claimed), []
        for index in dict.fromkeys(outputs):
            require(self._writers.get(index) in nodes, f"no node of it writes tensor {index}")
            if self._writers[index] not in constant or self.is_needed_outside(index, claimed):
                wanted.append(index)
        needed, read = set(), set(wanted)
        for position in sorted(nodes | constant, reverse=True):
            node = self.nodes[position]
            if not read.isdisjoint(node.outputs) or self._variables(_given(node.inputs)):
                needed.add(position)
                read.update(node.inputs)
        return self._part(needed, wanted)

    def file(self, part: Part) -> Content:
        """Each tensor is named by `tensor_name`."""
        nodes, writer = [self.nodes[each] for each in part.nodes], TfliteWriter()
        used = dict.fromkeys(index for node in nodes for index in _tensors_of(node))
        used |= dict.fromkeys(x for index in used for x in _block_tensors(self.tensors[index]))
        copies = {index: position for position, index in enumerate(used)}
        check_room(sum(len(self._constants.get(index, b"")) for index in used), "its weights")
        for index in used:
            table = _tensor_table(self.tensors[index], tensor_name(index), copies)
            writer.adopt_tensor(table, self._constants.get(index, b""))

        def copied(indexes: Iterable[int]) -> list[int]:
            return [copies.get(index, _OMITTED) for index in indexes]

        for node in nodes:
            name, (kind, options) = _name_of(node), _options_of(node)
            inputs, outputs = copied(node.inputs), copied(node.outputs)
            operator = writer.operator(name, inputs, outputs, kind, node.version, **options)
            operator.intermediates = copied(node.intermediates)
            if node.HasField("custom_name") and node.options:
                operator.customOptions = np.frombuffer(node.options, np.uint8)
        writer.set_boundary(copied(part.inputs), copied(part.outputs))
        return writer.to_content()

    def _part(self, nodes: set[int], outputs: list[int]) -> Part:
        ordered = sorted(nodes)
        read = dict.fromkeys(x for each in ordered for x in _given(self.nodes[each].inputs))
        inputs = [x for x in read if x not in self._constants and self._writers.get(x) not in nodes]
        return Part(ordered, inputs, outputs + self._variables(inputs))

    def _variables(self, indexes: Iterable[int]) -> list[int]:
        return [index for index in indexes if self.tensors[index].is_variable]

    def _is_computed(self, index: int) -> bool:
        return index >= 0 and index not in self._constants and not self.tensors[index].is_variable

    def _can_carry(self, index: int) -> bool:
        tensor = self.tensors[index]
        if tensor.is_variable and (len(self.readers.get(index, ())) > 1 or index in self._writers):
            return False  # LiteRT might reorder the nodes that share it, since it sees no edge.
        if index in self._constants and not (tensor.constant_size or 0 in tensor.shape):
            return False  # LiteRT has not loaded its bytes yet.
        if tensor.quantization == _BLOCKWISE:
            return tensor.type in TYPE_NAMES and self._has_blocks_along_rows(tensor)
        return tensor.type in TYPE_NAMES and tensor.quantization in (_NO_QUANTIZATION, _AFFINE)

    def _has_blocks_along_rows(self, tensor: pb.GraphTensor) -> bool:
        """Newer files may give a block any shape, and only that of its scales shows it here."""
        if not tensor.shape or tensor.blocks.size < 1 or tensor.blocks.scales == _OMITTED:
            return False
        grid = [*tensor.shape[:-1], tensor.shape[-1] / tensor.blocks.size]
        return all(
            index in self._constants
            and self.tensors[index].quantization == _NO_QUANTIZATION
            and self._can_carry(index)
            and [*self.tensors[index].shape] == grid
            for index in _block_tensors(tensor)
        )


def tensor_name(index: int) -> str:
    return f"LiteRT's tensor {index}"


def _given(indexes: Iterable[int]) -> list[int]:
    return [index for index in indexes if index != _OMITTED]


def _tensors_of(node: pb.GraphNode) -> list[int]:
    return _given([*node.inputs, *node.outputs, *node.intermediates])


def _block_tensors(tensor: pb.GraphTensor) -> list[int]:
    blocks = tensor.blocks
    return _given([blocks.scales, blocks.zero_points]) if tensor.quantization == _BLOCKWISE else []


def _split_constants(tensors: Sequence[pb.GraphTensor], data: memoryview) -> dict[int, memoryview]:
    constants, offset = {}, 0
    for index, tensor in enumerate(tensors):
        if tensor.HasField("constant_size"):
            constants[index] = data[offset : (offset := offset + tensor.constant_size)]
    require(offset == len(data), f"the constants have {offset} bytes, but {len(data)} are attached")
    return constants


def _name_of(node: pb.GraphNode) -> str:
    if node.HasField("custom_name"):
        return f"custom:{node.custom_name.decode(errors='replace')}"
    return builtin_name(node.builtin_code)


def _options_of(node: pb.GraphNode) -> tuple[str | None, dict[str, Any]]:
    if node.HasField("custom_name"):
        return None, {}
    data = node.options if node.HasField("options") else None
    return read_options(_name_of(node), node.version, data)


def _tensor_table(tensor: pb.GraphTensor, name: str, copies: dict[int, int]) -> Any:
    table = schema.TensorT(name=name, shape=[*tensor.shape], isVariable=tensor.is_variable)
    table.type = getattr(schema.TensorType, TYPE_NAMES[tensor.type])
    table.shapeSignature = [*tensor.shape_signature] or None
    if tensor.quantization == _BLOCKWISE:
        blocks = tensor.blocks
        table.quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(
                scales=copies[blocks.scales],
                zeroPoints=copies.get(blocks.zero_points, _OMITTED),
                blockSize=blocks.size,
            ),
        )
    elif tensor.scales:
        zero_points = np.array(tensor.zero_points, np.int64)
        if len(zero_points) == 1:  # LiteRT can keep equal zero points as one.
            zero_points = zero_points.repeat(len(tensor.scales))
        table.quantization = schema.QuantizationParametersT(
            scale=np.array(tensor.scales, np.float32),
            zeroPoint=zero_points,
            quantizedDimension=tensor.quantized_dimension,
        )
    if tensor.HasField("sparsity"):
        table.sparsity = schema.SparsityParametersT(
            traversalOrder=[*tensor.sparsity.traversal_order],
            blockMap=[*tensor.sparsity.block_map] or None,
            dimMetadata=[*map(_dimension_table, tensor.sparsity.dimensions)],
        )
    return table


def _dimension_table(dimension: pb.Sparsity.Dimension) -> Any:
    if dimension.format == schema.DimensionType.DENSE:
        return schema.DimensionMetadataT(denseSize=dimension.dense_size)
    return schema.DimensionMetadataT(
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Int32Vector,
        arraySegments=schema.Int32VectorT(np.array(dimension.segments, np.int32)),
        arrayIndicesType=schema.SparseIndexVector.Int32Vector,
        arrayIndices=schema.Int32VectorT(np.array(dimension.indices, np.int32)),
    )
