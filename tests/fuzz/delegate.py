"""Describes a file as the LiteRT delegate would, changes that, and makes the delegate's calls."""

import struct
from contextlib import suppress
from functools import cache

from google.protobuf.message import DecodeError

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import NotModelled, TfliteFile, integers, type_name
from nndriver.formats.tflite.scope import options_of
from nndriver.server.calls.delegate.builtin_data import LAYOUTS, TYPE_NAMES
from nndriver.server.calls.preparation import Caller
from nndriver.v1 import delegate_pb2 as pb
from nndriver.v1 import driver_pb2
from tests.fuzz import mutations, seeds
from tests.fuzz.requests import Undecodable, service_in

TYPES = {name: code for code, name in TYPE_NAMES.items()}


def _member(kind, value):
    """What LiteRT's struct holds for a value of the schema."""
    if kind.code == "9i":
        return [*(*integers(value), *[0] * 8)[:8], len(integers(value))]
    for stored in range(len(TYPES)) if kind.code == "i" else ():
        with suppress(NotModelled):
            if kind.convert(stored) == value:
                return [stored]
    return [value]


def _node(file, index, operator):
    name = file.operator_name(operator)
    node = pb.GraphNode(index=index, version=1, intermediates=integers(operator.intermediates))
    node.inputs.extend(integers(operator.inputs))
    node.outputs.extend(integers(operator.outputs))
    if name.startswith("custom:"):
        node.custom_name = name.removeprefix("custom:").encode()
        node.options = file.custom_options(operator)
        return node
    node.builtin_code = getattr(schema.BuiltinOperator, name)
    if layout := LAYOUTS.get(name):
        options, members = options_of(operator, layout.table), layout.members
        values = (x for key, kind in members.items() for x in _member(kind, getattr(options, key)))
        node.options = struct.pack("".join(each.code for each in members.values()), *values)
    return node


def _tensor(table):
    tensor = pb.GraphTensor(
        type=TYPES.get(type_name(table), 0),
        shape=integers(table.shape),
        shape_signature=integers(table.shapeSignature),
        is_variable=table.isVariable,
    )
    if table.quantization and table.quantization.scale is not None:
        tensor.quantization, tensor.quantized_dimension = 1, table.quantization.quantizedDimension
        tensor.scales.extend(table.quantization.scale)
        tensor.zero_points.extend(integers(table.quantization.zeroPoint))
    if blocks := table.quantization and table.quantization.details:
        tensor.quantization, tensor.blocks.size = 2, blocks.blockSize
        tensor.blocks.scales, tensor.blocks.zero_points = blocks.scales, blocks.zeroPoints
    if sparsity := table.sparsity:
        tensor.sparsity.traversal_order.extend(integers(sparsity.traversalOrder))
        for level in sparsity.dimMetadata:
            tensor.sparsity.dimensions.add(
                format=level.format,
                dense_size=level.denseSize,
                segments=level.arraySegments and integers(level.arraySegments.values),
                indices=level.arrayIndices and integers(level.arrayIndices.values),
            )
    return tensor


@cache
def description(name):
    """A serialized OpenGraphRequest, and its attachment."""
    file = TfliteFile(seeds.with_stated_shapes(name)[0])
    main, constants = file.subgraph(0), b""
    graph = pb.OpenGraphRequest(outputs=integers(main.outputs))
    graph.nodes.extend(_node(file, *each) for each in enumerate(main.operators))
    for table in main.tensors:
        graph.tensors.append(_tensor(table))
        if data := file.stored_bytes(table):
            graph.tensors[-1].constant_size, constants = len(data), constants + bytes(data)
    return graph.SerializeToString(), constants


def _changed(random, message):
    for _ in range(random.choice((1, 1, 2, 3))):
        mutations.in_message(random, message)
    if random.random() < 0.15:
        try:
            message.ParseFromString(mutations.in_bytes(random, message.SerializeToString()))
        except DecodeError:
            raise Undecodable from None


def delegate_graph(random, case):
    service, case.seed = service_in(case.folder), random.choice(random.choice(seeds.FAMILIES))
    content, constants = description(case.seed)
    graph, changes_graph = pb.OpenGraphRequest.FromString(content), random.random() < 0.8
    if changes_graph:
        _changed(random, graph)

    def call(method, request, attachment=None):
        message = driver_pb2.Call(method=method, request=request.SerializeToString())
        calling = service.server.service.call(message, Caller("fuzzer", attachment))
        return getattr(pb, f"{method}Response").FromString(service.server.on_loop(calling).response)

    with service.session() as graph.session:
        case.stage = "load"
        handle = call("OpenGraph", graph, constants).handle
        case.stage = "support"
        claimed = call("ClaimNodes", pb.ClaimNodesRequest(graph=handle)).nodes
        partition = pb.PreparePartitionRequest(
            session=graph.session, graph=handle, claimed=claimed, nodes=claimed
        )
        partition.outputs.extend(x for n in graph.nodes if n.index in claimed for x in n.outputs)
        for index, tensor in enumerate(graph.tensors):
            partition.inputs.add(index=index).shape.extents.extend(tensor.shape)
        if not changes_graph:
            _changed(random, partition)
        case.stage = "prepare"
        call("PreparePartition", partition)
