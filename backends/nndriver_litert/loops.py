"""Rewrites a loop that sets one item of a tensor list, so that no shape changes between its turns.

Converters write that with slices whose shapes follow the index, and LiteRT then sets up the rest of
the body again on every turn.
"""

from dataclasses import replace

import numpy as np

from nndriver.budget import Charge
from nndriver.formats.tflite.builder import SubgraphBuilder
from nndriver.formats.tflite.copying import copy_of
from nndriver.formats.tflite.reader import TfliteFile, integers, reporting_damage, type_name
from nndriver.formats.tflite.scope import Scope
from nndriver.formats.tflite.tensor_lists import RowUpdate, find_row_updates
from nndriver.formats.tflite.writer import LARGE_FILE_BYTES, TfliteWriter
from nndriver_litert.traits import LiteRTFile


def with_fixed_lists(file: LiteRTFile) -> LiteRTFile:
    """Tensors keep their indexes, so the traits still hold. A large file is not worth a copy."""
    if len(file.content) >= LARGE_FILE_BYTES:
        return file
    with reporting_damage():
        source = TfliteFile(file.content, shared=True)
        callees = {*range(len(source.root.subgraphs))} - {file.traits.subgraph}
        found = {index: updates for index in callees if (updates := _updates(source, index))}
        if not found:
            return file
        writer = copy_of(source)
        for index, updates in found.items():
            writer.subgraph = writer.root.subgraphs[index]
            _rewrite(writer, updates)
        rewritten = replace(file, content=writer.to_bytes())
    Charge(len(rewritten.content), "a copy of the file").tie_to(rewritten)
    return rewritten


def _updates(file: TfliteFile, subgraph: int) -> dict[int, RowUpdate]:
    """Empty if another value may grow: LiteRT fails if one grows from empty in a fixed body."""
    scope = Scope(file, subgraph, SubgraphBuilder(), SubgraphBuilder())
    updates = {
        result: update
        for result, update in find_row_updates(scope).items()
        if all(type_name(scope.tensor(i)) == "FLOAT32" for i in (result, *update.operands[:2]))
    }
    others = {*integers(scope.source.outputs)} - updates.keys()
    may_grow = any(
        file.operator_name(each) == "CONCATENATION" and others.intersection(integers(each.outputs))
        for each in scope.source.operators or ()
    )
    return {} if may_grow else updates


def _rewrite(writer: TfliteWriter, updates: dict[int, RowUpdate]) -> None:
    subgraph, slices = writer.subgraph, {i for each in updates.values() for i in each.slices}
    operators, subgraph.operators = subgraph.operators, []
    for operator in operators:
        result = next(iter(integers(operator.outputs)), -1)
        if result in updates:
            _set_row(writer, updates[result], result)
        elif result not in slices:
            subgraph.operators.append(operator)


def _set_row(writer: TfliteWriter, update: RowUpdate, result: int) -> None:
    """DYNAMIC_UPDATE_SLICE takes any index and any smaller item, so the old row checks both."""

    def apply(name: str, *inputs: int, dtype: type = np.float32) -> int:
        writer.operator(name, inputs, [output := writer.tensor((), dtype)])
        return output

    rows, item, index = update.operands
    indexes = apply("RESHAPE", index, writer.constant(np.ones(1, np.int32)), dtype=np.int32)
    writer.operator("GATHER", [rows, indexes], [old := writer.tensor(())], "Gather")
    shape = writer.tensor((), np.int32)
    writer.operator("SHAPE", [old], [shape], "Shape", outType=writer.subgraph.tensors[shape].type)
    row = apply("RESHAPE", item, shape)
    writer.operator("DYNAMIC_UPDATE_SLICE", [rows, row, update.corner], [result])
