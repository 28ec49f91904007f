"""Rewrites a .tflite file with float32 weights, so that LiteRT computes it in float.

It shares no code with the importer, whose results it judges.
"""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nndriver.formats.tflite.writer import TfliteWriter

TYPES, OPS = schema.TensorType, schema.BuiltinOperator
SUB_BYTE = {TYPES.INT4: (4, True), TYPES.UINT4: (4, False), TYPES.INT2: (2, True)}
PLAIN = {TYPES.INT8: "i1", TYPES.UINT8: "u1", TYPES.FLOAT16: "f2", TYPES.FLOAT32: "f4"}
WEIGHTED = (
    *(OPS.FULLY_CONNECTED, OPS.BATCH_MATMUL, OPS.EMBEDDING_LOOKUP),
    *(OPS.CONV_2D, OPS.DEPTHWISE_CONV_2D, OPS.TRANSPOSE_CONV),
)


def stored_values(root, tensor):
    raw, count = root.buffers[tensor.buffer].data, int(np.prod(tensor.shape))
    if tensor.type in PLAIN:
        return raw.view(PLAIN[tensor.type])[:count].reshape(tensor.shape).astype(np.float32)
    width, signed = SUB_BYTE[tensor.type]
    bits = np.unpackbits(raw, bitorder="little")[: count * width].reshape(*tensor.shape, width)
    worth = 2 ** np.arange(width, dtype=np.float32)
    worth[-1] *= -1 if signed else 1
    return bits @ worth


def real_values(root, subgraph, tensor):
    values, quantization = stored_values(root, tensor), tensor.quantization
    if quantization is None or tensor.type == TYPES.FLOAT16:
        return values
    if blocks := quantization.details:
        assert blocks.zeroPoints == -1
        scales = stored_values(root, subgraph.tensors[blocks.scales])
        return values * scales.repeat(blocks.blockSize).reshape(values.shape)
    along = [-1 if axis == quantization.quantizedDimension else 1 for axis in range(values.ndim)]
    zero_points = np.reshape(quantization.zeroPoint, along).astype(np.float32)
    return (values - zero_points) * np.reshape(quantization.scale, along).astype(np.float32)


def with_float_weights(content):
    """The file, with float32 weights in each layer that has a float result."""
    writer = TfliteWriter()
    root = writer.root = schema.ModelT.InitFromPackedBuf(content, 0)
    for buffer in root.buffers:
        if buffer.offset > 1:
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    for subgraph in root.subgraphs:
        writer.subgraph = subgraph
        for operator in subgraph.operators:
            code = root.operatorCodes[operator.opcodeIndex]
            if max(code.builtinCode, code.deprecatedBuiltinCode) not in WEIGHTED:
                continue
            weights, result = (
                subgraph.tensors[i] for i in (operator.inputs[1], operator.outputs[0])
            )
            if result.type == TYPES.FLOAT32 != weights.type:
                wide = writer.constant(real_values(root, subgraph, weights))
                operator.inputs = [operator.inputs[0], wide, *operator.inputs[2:]]
    return writer.to_bytes()
