"""Ways to make a valid model invalid, after Android's ValidateModel.

Each yields pairs of a description and a changed copy. Only the main subgraph is changed.
"""

import math
from dataclasses import replace

from nndriver.hal import (
    DataLocation,
    Operand,
    OperandLifeTime,
    OperandType,
    OperationType,
    SymmPerChannelQuantParams,
)
from nndriver.model import types
from tests.hal.driving import IA, outcomes_of_preparing, status_of

T, Op, Life = OperandType, OperationType, OperandLifeTime
COMPUTED = (Life.TEMPORARY_VARIABLE, Life.SUBGRAPH_OUTPUT)
CONSTANT = (Life.CONSTANT_COPY, Life.CONSTANT_POOL)
FLOATS = {T.TENSOR_FLOAT16, T.TENSOR_FLOAT32}
ASYMMETRIC = {T.TENSOR_QUANT8_ASYMM, T.TENSOR_QUANT8_ASYMM_SIGNED}
PER_CHANNEL = T.TENSOR_QUANT8_SYMM_PER_CHANNEL
TENSORS = {kind for kind in T if kind.name.startswith("TENSOR_")}
SCALED = {kind for kind in T if "QUANT" in kind.name} - {PER_CHANNEL}
BAD_ZERO_POINTS = {
    T.TENSOR_QUANT8_ASYMM: (-1, 256),
    T.TENSOR_QUANT8_ASYMM_SIGNED: (-129, 128),
    T.TENSOR_QUANT16_ASYMM: (-1, 65536),
}

_FILTERS = {("in", 1): {T.TENSOR_QUANT8_ASYMM, PER_CHANNEL}}
_CASTABLE = FLOATS | ASYMMETRIC | {T.TENSOR_INT32}
OTHER_LEGAL_TYPES = {
    Op.ARGMAX: {("in", 0): _CASTABLE},
    Op.ARGMIN: {("in", 0): _CASTABLE},
    Op.AXIS_ALIGNED_BBOX_TRANSFORM: {("in", 1): ASYMMETRIC},
    Op.CAST: {("in", 0): _CASTABLE, ("out", 0): _CASTABLE},
    Op.CONV_2D: _FILTERS,
    Op.DEPTHWISE_CONV_2D: _FILTERS,
    Op.DEQUANTIZE: {
        ("in", 0): ASYMMETRIC | {T.TENSOR_QUANT8_SYMM, PER_CHANNEL},
        ("out", 0): FLOATS,
    },
    Op.GROUPED_CONV_2D: _FILTERS,
    Op.LSH_PROJECTION: {("in", 1): set(T)},
    Op.QUANTIZE: {("in", 0): FLOATS, ("out", 0): ASYMMETRIC},
    Op.RANDOM_MULTINOMIAL: {("in", 0): FLOATS},
    Op.RANK: {("in", 0): TENSORS},
    Op.TRANSPOSE_CONV_2D: _FILTERS,
}

# Input counts at which the last input may go.
OPTIONAL_LAST = {
    Op.AVERAGE_POOL_2D: (8, 11),
    Op.BATCH_TO_SPACE_ND: (3,),
    Op.CONV_2D: (8, 11),
    Op.DEPTHWISE_CONV_2D: (9, 12),
    Op.DEPTH_TO_SPACE: (3,),
    Op.L2_NORMALIZATION: (2,),
    Op.L2_POOL_2D: (8, 11),
    Op.LOCAL_RESPONSE_NORMALIZATION: (6,),
    Op.MAX_POOL_2D: (8, 11),
    Op.SOFTMAX: (3,),
    Op.SPACE_TO_BATCH_ND: (4,),
    Op.SPACE_TO_DEPTH: (3,),
}
TAKES_AN_AXIS = {Op.L2_NORMALIZATION: 1, Op.LOCAL_RESPONSE_NORMALIZATION: 5, Op.SOFTMAX: 2}
"""The input count at which one more INT32 is legal."""


def with_main(model, **changes):
    return replace(model, main=replace(model.main, **changes))


def replaced(items, index, *new):
    return [*items[:index], *new, *items[index + 1 :]]


def with_operand(model, index, **changes):
    operands = model.main.operands
    return with_main(model, operands=replaced(operands, index, replace(operands[index], **changes)))


def with_operation(model, position, **changes):
    changed = replace(model.main.operations[position], **changes)
    return with_main(model, operations=replaced(model.main.operations, position, changed))


def with_new_operand(model, operand):
    """Gives the model and the operand's index."""
    return with_main(model, operands=[*model.main.operands, operand]), len(model.main.operands)


def with_lifetime(model, index, lifetime):
    """A constant gets the right number of bytes, so that only its lifetime is at fault."""
    if lifetime != Life.CONSTANT_COPY:
        return with_operand(model, index, lifetime=lifetime, location=DataLocation())
    size = _size(model.main.operands[index])
    location = DataLocation(0, len(model.operandValues), size)
    model = replace(model, operandValues=model.operandValues + bytes(size))
    return with_operand(model, index, lifetime=lifetime, location=location)


def _size(operand):
    return math.prod(operand.dimensions) * types.OperandType[T(operand.type).name].dtype.itemsize


def _read(model):
    return {index for operation in model.main.operations for index in operation.inputs}


def order(model):
    operations, read = model.main.operations, _read(model)
    for position, operation in enumerate(operations):
        others = replaced(operations, position)
        if any(model.main.operands[index].lifetime in COMPUTED for index in operation.inputs):
            yield f"reader {position} first", with_main(model, operations=[operation, *others])
        if read.intersection(operation.outputs):
            yield f"writer {position} last", with_main(model, operations=[*others, operation])
        inputs = replaced(operation.inputs, 0, operation.outputs[0])
        yield f"operation {position} reads itself", with_operation(model, position, inputs=inputs)


def codes(model):
    for index in range(len(model.main.operands)):
        for code in (-1, max(T) + 1):
            yield f"operand {index} of type {code}", with_operand(model, index, type=code)
    for position in range(len(model.main.operations)):
        for code in (-1, max(Op) + 1):
            yield f"operation {position} of type {code}", with_operation(model, position, type=code)


def scalar_dimensions(model):
    for index, operand in enumerate(model.main.operands):
        if operand.type not in TENSORS:
            yield f"scalar {index} with a rank", with_operand(model, index, dimensions=[0])


def quantization(model):
    for index, operand in enumerate(model.main.operands):
        scale = 0.0 if operand.type in SCALED else -1.0 if operand.type == T.TENSOR_INT32 else 1.0
        yield f"operand {index} with scale {scale}", with_operand(model, index, scale=scale)
        for zero in BAD_ZERO_POINTS.get(operand.type, (-1, 1)):
            yield f"operand {index} with zero {zero}", with_operand(model, index, zeroPoint=zero)


def lifetimes(model):
    """Computed for given and the reverse, with the lists of inputs and outputs kept in step."""
    for index, operand in enumerate(model.main.operands):
        if operand.lifetime in COMPUTED:
            wrong = (Life.SUBGRAPH_INPUT, Life.CONSTANT_COPY)
        elif operand.lifetime in (*CONSTANT, Life.SUBGRAPH_INPUT):
            wrong = COMPUTED
        else:
            continue
        for lifetime in wrong:
            inputs, outputs = (
                [each for each in listed if each != index] + [index] * (lifetime == its)
                for listed, its in (
                    (model.main.inputIndexes, Life.SUBGRAPH_INPUT),
                    (model.main.outputIndexes, Life.SUBGRAPH_OUTPUT),
                )
            )
            changed = with_main(model, inputIndexes=inputs, outputIndexes=outputs)
            yield f"operand {index} as {lifetime.name}", with_lifetime(changed, index, lifetime)


def boundary(model):
    """Lifetimes that would be right, if the lists of inputs and outputs agreed."""
    swaps = {
        Life.CONSTANT_COPY: Life.SUBGRAPH_INPUT,
        Life.CONSTANT_POOL: Life.SUBGRAPH_INPUT,
        Life.SUBGRAPH_INPUT: Life.CONSTANT_COPY,
        Life.SUBGRAPH_OUTPUT: Life.TEMPORARY_VARIABLE,
        Life.TEMPORARY_VARIABLE: Life.SUBGRAPH_OUTPUT,
    }
    for index, operand in enumerate(model.main.operands):
        if (lifetime := swaps.get(operand.lifetime)) is not None:
            yield f"operand {index} only {lifetime.name}", with_lifetime(model, index, lifetime)


def writers(model):
    def with_twin(changed, index):
        twin = replace(model.main.operands[index], lifetime=Life.TEMPORARY_VARIABLE)
        return with_new_operand(changed, twin)

    for position, operation in enumerate(model.main.operations):
        for slot, written in enumerate(operation.outputs):
            changed, outputs = model, []
            for index in operation.outputs:
                changed, twin = (changed, index) if index == written else with_twin(changed, index)
                outputs.append(twin)
            operations = [*model.main.operations, replace(operation, outputs=outputs)]
            yield f"operand {written} written twice", with_main(changed, operations=operations)

            if written in _read(model):
                changed, twin = with_twin(model, written)
                outputs = replaced(operation.outputs, slot, twin)
                changed = with_operation(changed, position, outputs=outputs)
                yield f"operand {written} never written", changed


def indexes(model):
    for position, operation in enumerate(model.main.operations):
        for side in ("inputs", "outputs"):
            for slot in range(len(listed := getattr(operation, side))):
                past = {side: replaced(listed, slot, len(model.main.operands))}
                changed = with_operation(model, position, **past)
                yield f"operation {position}, {side}[{slot}] past the table", changed


def retyped(model):
    """Constants get the bytes that their new type needs, so that only the type is at fault."""
    for index, operand in enumerate(model.main.operands):
        for kind in sorted(set(T) - _legal_types(model, index)):
            dimensions = (operand.dimensions or [1]) if kind in TENSORS else []
            scale = operand.scale if kind == T.TENSOR_INT32 else 0.0
            channels = SymmPerChannelQuantParams([1.0] * (dimensions or [0])[0], 0)
            changed = with_operand(
                model,
                index,
                type=kind,
                dimensions=dimensions,
                scale=(operand.scale or 1.0) if kind in SCALED else scale,
                zeroPoint=0,
                extraParams=channels if kind == PER_CHANNEL else None,
            )
            if operand.lifetime in CONSTANT and _size(changed.main.operands[index]) != _size(
                operand
            ):
                changed = with_lifetime(changed, index, Life.CONSTANT_COPY)
            yield f"operand {index} as {kind.name}", changed


def _legal_types(model, index):
    legal, is_used = {model.main.operands[index].type}, False
    for operation in model.main.operations:
        for side, listed in (("in", operation.inputs), ("out", operation.outputs)):
            for slot in (slot for slot, each in enumerate(listed) if each == index):
                legal |= OTHER_LEGAL_TYPES.get(operation.type, {}).get((side, slot), set())
                is_used = True
    return legal if is_used else set(T)


def deletions(model):
    main = model.main
    for position in range(len(main.operations)):
        changed = with_main(model, operations=replaced(main.operations, position))
        yield f"operation {position} deleted", changed
    for index in sorted(_read(model)):
        uses = [(op, slot) for op in main.operations for slot in _slots(op.inputs, index)]
        if any(_may_lose_input(*use) for use in uses):
            continue

        def without(listed, index=index):
            return [each - (each > index) for each in listed if each != index]

        changed = with_main(
            model,
            operands=replaced(main.operands, index),
            operations=[
                replace(each, inputs=without(each.inputs), outputs=without(each.outputs))
                for each in main.operations
            ],
            inputIndexes=without(main.inputIndexes),
            outputIndexes=without(main.outputIndexes),
        )
        yield f"operand {index} deleted", changed


def _slots(listed, index):
    return [slot for slot, each in enumerate(listed) if each == index]


def _may_lose_input(operation, slot):
    last = len(operation.inputs) - 1
    match operation.type:
        case Op.CONCATENATION:
            return last > 1 and slot != last
        case Op.PACK:
            return last > 1 and slot != 0
        case Op.RESIZE_BILINEAR | Op.RESIZE_NEAREST_NEIGHBOR:
            return slot >= 3
    return slot == last and last + 1 in OPTIONAL_LAST.get(operation.type, ())


def arguments(model):
    for position, operation in enumerate(model.main.operations):
        for side, boundary_list, lifetime in (
            ("inputs", "inputIndexes", Life.SUBGRAPH_INPUT),
            ("outputs", "outputIndexes", Life.SUBGRAPH_OUTPUT),
        ):
            listed = getattr(operation, side)
            for slot in range(len(listed)):
                if side == "outputs" or not _may_lose_input(operation, slot):
                    changed = with_operation(model, position, **{side: replaced(listed, slot)})
                    yield f"operation {position} without {side}[{slot}]", changed
            if side == "outputs" or TAKES_AN_AXIS.get(operation.type) != len(listed):
                changed, new = with_new_operand(model, Operand(T.INT32, lifetime=lifetime))
                extended = {boundary_list: [*getattr(model.main, boundary_list), new]}
                changed = with_main(changed, **extended)
                changed = with_operation(changed, position, **{side: [*listed, new]})
                yield f"operation {position} with more {side}", changed


def constants(model):
    for index, operand in enumerate(model.main.operands):
        if operand.lifetime not in CONSTANT:
            continue
        place, is_copy = operand.location, operand.lifetime == Life.CONSTANT_COPY
        size = len(model.operandValues) if is_copy else model.pools[place.poolIndex].size
        places = {
            "a byte short": replace(place, length=place.length - 1),
            "a byte long": replace(place, length=place.length + 1),
            "past its pool": replace(place, offset=size - place.length + 1),
            "before its pool": replace(place, offset=-place.length - 1),
        }
        if not is_copy:
            places["in no pool"] = replace(place, poolIndex=len(model.pools))
        for fault, location in places.items():
            yield f"constant {index} {fault}", with_operand(model, index, location=location)
        if operand.dimensions:
            unknown = [0, *operand.dimensions[1:]]
            yield f"constant {index} unknown", with_operand(model, index, dimensions=unknown)


def references(model):
    unused = replace(model, referenced=[*model.referenced, model.main])
    yield "a subgraph that nothing refers to", unused
    for index, operand in enumerate(model.main.operands):
        if operand.lifetime == Life.SUBGRAPH:
            absent = DataLocation(offset=len(model.referenced))
            yield f"operand {index} names no subgraph", with_operand(model, index, location=absent)
            looped = replaced(model.referenced, operand.location.offset, model.main)
            yield f"operand {index} refers to itself", replace(model, referenced=looped)


MUTATIONS = (
    *(order, codes, scalar_dimensions, quantization, lifetimes, boundary, writers, indexes),
    *(retyped, deletions, arguments, constants, references),
)


def accepted(device, model, mutations=MUTATIONS, prepare_every=1):
    """The mutants that are not refused with INVALID_ARGUMENT, and how many there were in all."""
    faults, count = [], 0
    for mutation in mutations:
        for number, (description, mutant) in enumerate(mutation(model)):
            count += 1
            statuses = {status_of(device.getSupportedOperations, mutant)}
            if number % prepare_every == 0:
                for heard, notified, _ in outcomes_of_preparing(device, mutant):
                    statuses |= {heard, notified}
            if statuses != {IA}:
                faults.append((description, statuses))
    return faults, count


def invalid_requests(request):
    """After ValidateRequest and the interface's own rules, for a model whose shapes are known."""
    for side in ("inputs", "outputs"):
        listed = getattr(request, side)
        yield f"one more of the {side}", replace(request, **{side: [*listed, *request.outputs[:1]]})
        for position, argument in enumerate(listed):
            yield f"no {side}[{position}]", replace(request, **{side: replaced(listed, position)})
            if argument.hasNoValue:
                continue
            at = argument.location
            size = request.pools[at.poolIndex].size
            faults = {
                "in no pool": {"location": replace(at, poolIndex=len(request.pools))},
                "past its pool": {"location": replace(at, offset=size - at.length + 1)},
                "before its pool": {"location": replace(at, offset=-1)},
                "padded past its pool": {"location": replace(at, padding=size)},
                "a byte short": {"location": replace(at, length=at.length - 1)},
                "of another rank": {"dimensions": [1] * 11},
                "omitted, with a location": {"hasNoValue": True},
                "omitted, with dimensions": {
                    "hasNoValue": True,
                    "location": DataLocation(),
                    "dimensions": [1],
                },
            }
            for fault, changes in faults.items():
                changed = replaced(listed, position, replace(argument, **changes))
                yield f"{side}[{position}] {fault}", replace(request, **{side: changed})
