"""STABLEHLO_CASE, as a balanced tree of the HAL's IF."""

from collections.abc import Sequence

from nndriver.formats.tflite.builder import SubgraphBuilder
from nndriver.model.subgraph import Operand, Subgraph
from nndriver.model.types import Lifetime, OperandType


def emit_switch(
    builder: SubgraphBuilder,
    referenced: list[Subgraph],
    branches: Sequence[int],
    inputs: Sequence[int],
    outputs: Sequence[int],
    first: int = 0,
) -> None:
    """`branches` are two or more places in `referenced`, for the indexes from `first` on.

    The index is the first input, which every branch also takes. One out of range chooses the last.
    """

    def callee(part: Sequence[int], start: int) -> int:
        if len(part) == 1:
            return part[0]
        inner = SubgraphBuilder()
        own = [inner.like(builder.operands[each], Lifetime.SUBGRAPH_INPUT) for each in inputs]
        results = [inner.like(builder.operands[each]) for each in outputs]
        emit_switch(inner, referenced, part, own, results, start)
        referenced.append(inner.finish(own, results))
        return len(referenced) - 1

    def flag(kind: str, *operands: int) -> int:
        result = builder.add(Operand(OperandType.TENSOR_BOOL8, None, Lifetime.TEMPORARY_VARIABLE))
        builder.emit(kind, operands, [result])
        return result

    half = len(branches) // 2
    low, high = (builder.constant(OperandType.TENSOR_INT32, [x]) for x in (first, first + half))
    is_early = flag(
        "LOGICAL_AND", flag("LESS_EQUAL", low, inputs[0]), flag("LESS", inputs[0], high)
    )
    callees = callee(branches[:half], first), callee(branches[half:], first + half)
    references = [builder.constant(OperandType.SUBGRAPH, each) for each in callees]
    builder.emit("IF", [is_early, *references, *inputs], outputs)
