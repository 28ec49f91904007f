"""The HAL's rules for a model that hold whatever its operators are."""

import graphlib
import math
from collections.abc import Sequence

import numpy as np

from nndriver import limits
from nndriver.errors import ErrorStatus, OverLimit, invalid, located, require
from nndriver.model.extent import Extent, called_extent
from nndriver.model.subgraph import Operand, Subgraph
from nndriver.model.types import UNKNOWN, Lifetime, OperandType, Shape, is_known, shape_text

MAX_RANK = 16


def check_structure(main: Subgraph, referenced: Sequence[Subgraph], extended: bool) -> None:
    _check_subgraph(main, len(referenced), extended)
    for index, subgraph in enumerate(referenced):
        with located(f"referenced subgraph {index}"):
            _check_subgraph(subgraph, len(referenced), extended)
    _check_references(main, referenced)

    def describe(index: int) -> tuple[Extent, list[int]]:
        subgraph = main if index < 0 else referenced[index]
        positions = range(len(subgraph.operations) if referenced else 0)
        calls = [callee for position in positions for callee in subgraph.callees(position)]
        return Extent(len(subgraph.operations), len(subgraph.operands)), calls

    called_extent(-1, describe)


def check_rank(shape: Sequence[int]) -> None:
    require(len(shape) <= MAX_RANK, f"rank {len(shape)} is above the limit of {MAX_RANK}")


def check_size(shape: Shape, itemsize: int) -> None:
    check_rank(shape)
    size, most = math.prod(max(n, 1) for n in shape) * itemsize, limits.active.tensor_bytes
    if size > most:
        message = f"shape {shape_text(shape)}: {size} is over the limit tensor_bytes={most}"
        if size > limits.HAL_TENSOR_BYTES:
            raise OverLimit(ErrorStatus.INVALID_ARGUMENT, f"{message}, and over the HAL's 4 GiB")
        raise OverLimit(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)


def _check_subgraph(subgraph: Subgraph, referenced_count: int, extended: bool) -> None:
    require(subgraph.operations, "the model has no operations")
    require(subgraph.outputs, "the model has no outputs")
    checked = set()
    for index, operand in enumerate(subgraph.operands):
        if operand.form in checked:
            continue
        checked.add(operand.form)
        with located(subgraph.describe_operand(index)):
            check_type(operand, extended)
            check_channels(operand)
            _check_data(operand, referenced_count)
    _check_boundary(subgraph, subgraph.inputs, Lifetime.SUBGRAPH_INPUT, "inputs")
    _check_boundary(subgraph, subgraph.outputs, Lifetime.SUBGRAPH_OUTPUT, "outputs")
    _check_data_flow(subgraph)


def check_type(operand: Operand, extended: bool = False) -> None:
    """The type, shape, scale and zero point."""
    kind = operand.type
    require(extended or not kind.is_extension, f'{kind.name} needs "extended": true')
    require(kind.is_tensor or operand.shape == (), f"a scalar of type {kind.name} has dimensions")
    for shape in (operand.shape, operand.default_shape):
        if shape is not None:
            require(min(shape, default=0) >= UNKNOWN, f"shape {list(shape)} is negative")
            check_size(shape, kind.dtype.itemsize)
    _check_quantization(operand)


def _check_quantization(operand: Operand) -> None:
    kind, scale = operand.type, operand.scale
    per_channel = kind is OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
    if kind.is_quantized and not per_channel:
        require(0 < scale < math.inf, f"{kind.name} needs a scale above 0, not {scale}")
    elif kind in (OperandType.TENSOR_INT32, OperandType.TENSOR_INT64):
        require(0 <= scale < math.inf, f"{kind.name} needs a scale of 0 or more, not {scale}")
    else:
        require(scale == 0, f"{kind.name} takes no scale, but has {scale}")

    if kind.is_asymmetric:
        bounds = np.iinfo(kind.dtype)
        require(
            bounds.min <= operand.zero_point <= bounds.max,
            f"zero point {operand.zero_point} is outside {bounds.min}..{bounds.max}",
        )
    else:
        require(operand.zero_point == 0, f"{kind.name} takes no zero point")


def check_channels(operand: Operand) -> None:
    per_channel = operand.type is OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
    require(
        per_channel == (operand.channels is not None),
        "channel_quant and the type TENSOR_QUANT8_SYMM_PER_CHANNEL go together",
    )
    if operand.channels is not None:
        scales, axis = operand.channels.scales, operand.channels.axis
        require(
            operand.shape and 0 <= axis < len(operand.shape) and operand.shape[axis] == len(scales),
            f"{len(scales)} channel scales do not fit dimension {axis} "
            f"of {shape_text(operand.shape)}",
        )
        require(all(0 < each < math.inf for each in scales), "channel scales must be above 0")


def _check_data(operand: Operand, referenced_count: int) -> None:
    require(
        (operand.type is OperandType.SUBGRAPH) == (operand.lifetime is Lifetime.SUBGRAPH),
        "the type SUBGRAPH and the lifetime SUBGRAPH go together",
    )
    if operand.lifetime.is_constant:
        require(operand.type is not OperandType.TENSOR_STRING, "a string cannot be a constant")
        if not is_known(operand.shape):
            raise invalid(f"a constant needs a known shape, not {shape_text(operand.shape)}")
        wanted = math.prod(operand.shape) * operand.type.dtype.itemsize
        require(
            len(operand.data) == wanted,
            f"a constant {operand.type.name} {shape_text(operand.shape)} needs {wanted} bytes "
            f"of data, but has {len(operand.data)}",
        )
    elif operand.lifetime is Lifetime.SUBGRAPH:
        require(
            len(operand.data) == 4 and int(operand.value()) < referenced_count,
            "it does not name a referenced subgraph",
        )


def _check_indexes(subgraph: Subgraph, indexes: tuple[int, ...]) -> None:
    count = len(subgraph.operands)
    for index in indexes:
        if not 0 <= index < count:
            raise invalid(f"operand {index} does not exist; there are {count}")


def _check_boundary(
    subgraph: Subgraph, listed: tuple[int, ...], lifetime: Lifetime, role: str
) -> None:
    with located(f"the model's {role}"):
        _check_indexes(subgraph, listed)
        members = set(listed)
        require(len(members) == len(listed), "an operand is listed twice")
        for index, operand in enumerate(subgraph.operands):
            if (index in members) != (operand.lifetime is lifetime):
                raise invalid(
                    f"{subgraph.describe_operand(index)} has the lifetime {operand.lifetime.name}"
                    f" but is {'' if index in members else 'not '}listed"
                )


def _check_data_flow(subgraph: Subgraph) -> None:
    unwritten = {i for i, operand in enumerate(subgraph.operands) if operand.lifetime.is_computed}
    for position, operation in enumerate(subgraph.operations):
        with located(subgraph.describe_operation(position)):
            _check_indexes(subgraph, operation.inputs + operation.outputs)
            for index in unwritten.intersection(operation.inputs):
                raise invalid(f"it reads {subgraph.describe_operand(index)} before it is written")
            for index in operation.outputs:
                if index not in unwritten:
                    held = subgraph.operands[index].lifetime
                    fault = "which is already written" if held.is_computed else f"a {held.name}"
                    raise invalid(f"it writes {subgraph.describe_operand(index)}, {fault}")
                unwritten.remove(index)
    if unwritten:
        raise invalid(f"no operation writes {subgraph.describe_operand(min(unwritten))}")


def _check_references(main: Subgraph, referenced: Sequence[Subgraph]) -> None:
    def callees(subgraph: Subgraph) -> set[int]:
        return {int(o.value()) for o in subgraph.operands if o.lifetime is Lifetime.SUBGRAPH}

    calls = {index: callees(subgraph) for index, subgraph in enumerate(referenced)}
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError:
        raise invalid("the referenced subgraphs refer to each other in a loop") from None
    for index in calls.keys() - callees(main).union(*calls.values()):
        raise invalid(f"nothing refers to referenced subgraph {index}")
