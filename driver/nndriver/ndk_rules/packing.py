"""Turns a model that was built call by call, or a part of it, into an operation list."""

from collections.abc import Iterable

from nndriver.budget import Charge
from nndriver.model.subgraph import Subgraph
from nndriver.model.types import Lifetime
from nndriver.ndk_rules.model import ModelBuilder
from nndriver.ndk_rules.operands import dimensions_of
from nndriver.v1 import model_pb2


def operation_list(
    model: ModelBuilder, part: Subgraph | None = None, kept: Iterable[int] | None = None
) -> model_pb2.OperationList:
    """`part` has some of the model's operations. Its operands are then numbered as in `kept`."""
    message = model_pb2.OperationList(relaxed=model.is_relaxed)
    numbers: dict[ModelBuilder, int] = {}

    def number_of(callee: ModelBuilder) -> int:
        if callee not in numbers:
            numbers[callee] = len(numbers)
            fill(message.referenced.add(), callee, callee.subgraph, None)
        return numbers[callee]

    def fill(
        target: model_pb2.Subgraph, owner: ModelBuilder, graph: Subgraph, kept: Iterable[int] | None
    ) -> None:
        new = {index: number for number, index in enumerate(kept or range(len(graph.operands)))}
        lifetimes = dict.fromkeys(graph.inputs, Lifetime.SUBGRAPH_INPUT)
        lifetimes |= dict.fromkeys(graph.outputs, Lifetime.SUBGRAPH_OUTPUT)
        for index in new:
            operand, callee = graph.operands[index], owner.callees.get(index)
            charge.add(len(operand.data), "the model")
            added = target.operands.add(
                type=operand.type.name,
                dimensions=dimensions_of(operand.shape),
                scale=operand.scale,
                zero_point=operand.zero_point,
                lifetime=lifetimes.get(index, operand.lifetime).name,
                data=number_of(callee).to_bytes(4, "little") if callee else bytes(operand.data),
            )
            if operand.channels:
                added.channel_quant.scales.extend(operand.channels.scales)
                added.channel_quant.channel_dim = operand.channels.axis
        for each in graph.operations:
            inputs, outputs = [new[i] for i in each.inputs], [new[i] for i in each.outputs]
            target.operations.add(type=each.type, inputs=inputs, outputs=outputs)
        target.inputs.extend(new[index] for index in graph.inputs)
        target.outputs.extend(new[index] for index in graph.outputs)

    with Charge() as charge:
        fill(message.main, model, part or model.subgraph, kept)
    return message
