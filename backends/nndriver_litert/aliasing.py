"""Keeps LiteRT from overwriting a tensor that it has yet to read."""

from functools import partial

import numpy as np

from nndriver.formats.tflite.dataflow import wrongly_overwritten
from nndriver.formats.tflite.reader import operator_name
from nndriver.formats.tflite.writer import TfliteWriter


def protect_shared_tensors(writer: TfliteWriter) -> None:
    """Gives each input that must not be overwritten a second reader, which computes nothing."""
    subgraph = writer.subgraph
    at_risk = wrongly_overwritten(subgraph, partial(operator_name, writer.root))
    operators, subgraph.operators = subgraph.operators, []
    for operator, inputs in zip(operators, at_risk, strict=True):
        for index in inputs:
            shape = writer.tensor([len(subgraph.tensors[index].shape)], np.int32)
            writer.operator(
                "SHAPE", [index], [shape], "Shape", outType=subgraph.tensors[shape].type
            )
        subgraph.operators.append(operator)
