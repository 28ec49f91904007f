"""Copies a .tflite file into a writer, so that it can be written again with changes."""

from copy import copy

import numpy as np

from nndriver.formats.tflite.reader import TfliteFile, integers
from nndriver.formats.tflite.writer import TfliteWriter


def copy_of(file: TfliteFile) -> TfliteWriter:
    """Without the metadata. The file's own tables are shared, and stay as they are."""
    writer, buffers = TfliteWriter(), dict[int, int]()
    writer.root.operatorCodes, writer.root.subgraphs = [*(file.root.operatorCodes or ())], []
    writer.root.signatureDefs = [*map(copy, file.root.signatureDefs or ())]
    for source in file.root.subgraphs:
        writer.begin_subgraph()
        writer.set_boundary(integers(source.inputs), integers(source.outputs))
        for original in source.tensors or ():
            data = b"" if original.buffer in buffers else file.stored_bytes(original)
            writer.adopt_tensor(tensor := copy(original), data)
            tensor.buffer = buffers.setdefault(original.buffer, tensor.buffer)
        for operator in map(copy, source.operators or ()):
            if custom := file.custom_options(operator):
                operator.customOptions = np.frombuffer(custom, np.uint8)
            operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
            writer.subgraph.operators.append(operator)
    return writer
