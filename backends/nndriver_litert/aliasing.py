"""Keeps LiteRT from overwriting a tensor that it has yet to read.

Its RESHAPE shares its input's memory, and some operators compute in place if their input has one
reader. It counts the readers of only the last and the first tensor in such a chain, and so misses
those of any in between.
"""

from collections import Counter

import numpy as np

from nndriver.formats.tflite.reader import operator_name
from nndriver.formats.tflite.writer import TfliteWriter

_IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE")


def protect_shared_tensors(writer: TfliteWriter) -> None:
    """Gives each input that must not be overwritten a second reader, which computes nothing."""
    subgraph = writer.subgraph
    operators, subgraph.operators = subgraph.operators, []
    readers = Counter([*subgraph.outputs, *(index for op in operators for index in op.inputs)])
    sharing, protected = set[int](), set[int]()
    for operator in operators:
        name, result = operator_name(writer.root, operator), operator.outputs[0]
        if name == "RESHAPE":
            source = operator.inputs[0]
            if source in protected or (source in sharing and readers[source] > 1):
                protected.add(result)
        elif name in _IN_PLACE:
            for index in protected.intersection(operator.inputs):
                shape = writer.tensor([len(subgraph.tensors[index].shape)], np.int32)
                kind = subgraph.tensors[shape].type
                writer.operator("SHAPE", [index], [shape], "Shape", outType=kind)
        if name == "RESHAPE" or name in _IN_PLACE:
            sharing.add(result)
        subgraph.operators.append(operator)
