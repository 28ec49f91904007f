"""Writes a drawn graph as a .tflite file."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nndriver.formats.tflite.writer import TfliteWriter
from tests.differential.graphs import SUB_BYTE_BITS, Graph


def to_bytes(graph):
    writer = TfliteWriter()
    _write_subgraph(writer, graph)
    return writer.to_bytes()


def _write_subgraph(writer, graph):
    indexes = {None: -1}

    def index(tensor):
        if tensor not in indexes:
            data = _stored(tensor) if tensor.role == "constant" else b""
            indexes[tensor] = writer.adopt_tensor(_table(tensor, graph), data)
        return indexes[tensor]

    for step in graph.steps:
        sides = ([*map(index, side)] for side in (step.inputs, step.outputs))
        operator = writer.operator(step.name, *sides, version=1 + (step.name == "BROADCAST_TO"))
        operator.intermediates = [*map(index, step.intermediates)] or None
        if step.table:
            _set_options(writer, operator, step)
    writer.set_boundary(*([*map(index, side)] for side in (graph.inputs, graph.outputs)))


def _set_options(writer, operator, step):
    def written(value):
        if isinstance(value, list):
            return [*map(written, value)]
        if not isinstance(value, Graph):
            return value
        outer, number = writer.subgraph, len(writer.root.subgraphs)
        writer.begin_subgraph()
        _write_subgraph(writer, value)
        writer.subgraph = outer
        return number

    name = f"{step.table}Options"
    options = getattr(schema, f"{name}T")(**{k: written(v) for k, v in step.options.items()})
    if code := getattr(schema.BuiltinOptions, name, None):
        operator.builtinOptionsType, operator.builtinOptions = code, options
    else:
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, name)
        operator.builtinOptions2 = options


def _table(tensor, graph):
    kind, table = tensor.kind, schema.TensorT(shape=[])
    table.type, table.isVariable = getattr(schema.TensorType, kind.type), tensor.role == "variable"
    is_input = tensor in graph.inputs
    if tensor.value is not None and (graph.states_shapes or is_input or tensor.role != "computed"):
        table.shape = list(tensor.shape)
    elif tensor.stated_rank:
        table.shape = [1] * tensor.stated_rank
    if is_input and len(kind.scales) < 2 and graph.free_axis in range(tensor.rank):
        table.shapeSignature = list(table.shape)
        table.shape[graph.free_axis], table.shapeSignature[graph.free_axis] = 1, -1
    if kind.scales:
        table.quantization = schema.QuantizationParametersT(
            scale=list(kind.scales), zeroPoint=list(kind.zero_points), quantizedDimension=kind.axis
        )
    return table


def _stored(tensor):
    kind, value = tensor.kind, tensor.value.ravel()
    if kind.type == "STRING":
        ends = 4 * (value.size + 2) + np.cumsum([0, *map(len, value)])
        return np.int32([value.size, *ends]).tobytes() + b"".join(value)
    if kind.type == "BFLOAT16":
        return value.view(np.uint16)[1::2].tobytes()
    if bits := SUB_BYTE_BITS.get(kind.type):
        low = np.unpackbits(value.view(np.uint8)[:, None], axis=1, bitorder="little")[:, :bits]
        return np.packbits(low, bitorder="little").tobytes()
    return value.tobytes()
