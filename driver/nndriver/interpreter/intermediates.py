"""Makes a file's intermediate tensors outputs, which no backend fuses away.

The result is an ordinary file, so it runs on any backend and in a service.
"""

from copy import copy
from typing import Any

import numpy as np

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import NotModelled, TfliteFile, integers
from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.model.content import Content


def with_all_outputs(file: TfliteFile) -> Content:
    """In the main subgraph and in each signature's, the new outputs follow the file's own."""
    writer = _copy_of(file)
    root = writer.root
    for index in {0, *(each.subgraph for each in file.signatures.values())}:
        added = _intermediates(file, file.subgraph(index))
        root.subgraphs[index].outputs = [*integers(file.subgraph(index).outputs), *added]
        for signature in root.signatureDefs:
            if signature.subgraphIndex == index:
                named = (schema.TensorMapT(f"intermediate:{each}", each) for each in added)
                signature.outputs = [*(signature.outputs or ()), *named]
    return writer.to_content()


def _intermediates(file: TfliteFile, subgraph: Any) -> list[int]:
    operators, tensors = subgraph.operators or (), subgraph.tensors
    computed = {index for each in operators for index in integers(each.outputs)}
    used = {index for each in operators for index in integers(each.inputs)} - {-1}
    variables = {index for index in used if tensors[index].isVariable}
    others = (computed | variables) - {-1, *integers(subgraph.inputs), *integers(subgraph.outputs)}
    return [index for index in sorted(others) if _is_array(file, tensors[index])]


def _is_array(file: TfliteFile, tensor: Any) -> bool:
    try:
        file.computed(tensor)
    except NotModelled:  # Such as a resource.
        return False
    return True


def _copy_of(file: TfliteFile) -> TfliteWriter:
    """Without the metadata. The file's own tables are shared, and stay as they are."""
    writer, buffers = TfliteWriter(), dict[int, int]()
    writer.root.operatorCodes, writer.root.subgraphs = file.root.operatorCodes, []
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
