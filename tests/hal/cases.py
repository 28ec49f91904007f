"""Models and requests in the HAL's form, from operation lists in JSON form."""

import base64

import numpy as np

from nndriver import hal
from nndriver.hal import ndk
from tests.support.models import F32, I32, Builder

_ALIGNMENT = 8


def data_of(operand):
    return base64.b64decode(operand.get("data", ""))


def memory_of(content):
    memory = hal.Memory(max(len(content), 1))
    memory.array.data[: len(content)] = content
    return memory


def append(pool, data, pool_index=0):
    pool.extend(bytes(-len(pool) % _ALIGNMENT) + data)
    return hal.DataLocation(pool_index, len(pool) - len(data), len(data))


def hal_model(document):
    copied, pooled = bytearray(), bytearray()

    def operand(each):
        lifetime, location = each["lifetime"], hal.DataLocation()
        if lifetime == "SUBGRAPH":
            location.offset = int.from_bytes(data_of(each), "little")
        elif lifetime.startswith("CONSTANT"):
            location = append(copied if lifetime == "CONSTANT_COPY" else pooled, data_of(each))
        channels = each.get("channel_quant")
        return hal.Operand(
            hal.OperandType[each["type"]],
            list(each["dimensions"]),
            each["scale"],
            each["zero_point"],
            hal.OperandLifeTime[lifetime],
            location,
            channels and hal.SymmPerChannelQuantParams(channels["scales"], channels["channel_dim"]),
        )

    def subgraph(each):
        operations = [
            hal.Operation(hal.OperationType[op["type"]], list(op["inputs"]), list(op["outputs"]))
            for op in each["operations"]
        ]
        operands = [*map(operand, each["operands"])]
        return hal.Subgraph(operands, operations, list(each["inputs"]), list(each["outputs"]))

    main, *referenced = map(subgraph, (document["main"], *document.get("referenced", ())))
    pools = [memory_of(pooled)] if pooled else []
    return hal.Model(main, referenced, bytes(copied), pools, bool(document.get("relaxed")))


def request_of(inputs, output_sizes):
    """Inputs are bytes or arrays, in one pool. Outputs are in another, which starts out as junk."""
    read, written = bytearray(), bytearray()

    def argument(value):
        if value is None:
            return hal.RequestArgument(hasNoValue=True)
        if isinstance(value, bytes):
            return hal.RequestArgument(False, append(read, value))
        return hal.RequestArgument(False, append(read, value.tobytes()), list(value.shape))

    arguments = [*map(argument, inputs)]
    results = [hal.RequestArgument(False, append(written, b"\xa5" * n, 1)) for n in output_sizes]
    return hal.Request(arguments, results, [memory_of(read), memory_of(written)])


def bytes_at(request, argument):
    at = argument.location
    return request.pools[at.poolIndex].array[at.offset : at.offset + at.length]


def floats(request, position=0):
    return bytes_at(request, request.outputs[position]).view(np.float32).tolist()


def finished(builder, *outputs):
    """Outputs are pairs of an operand and its dimensions."""
    for index, dimensions in outputs:
        builder.operands[index]["dimensions"] = list(dimensions)
    return builder.document(*(index for index, _ in outputs))


def unary(name="NEG", dimensions=(4,), *kind):
    b = Builder()
    return hal_model(finished(b, (b.op(name, b.input(dimensions, *kind)), dimensions)))


def sum_and_product(dimensions=(4,)):
    b = Builder()
    x, y = b.input(dimensions), b.input(dimensions)
    outputs = ((b.op(name, x, y, 0), dimensions) for name in ("ADD", "MUL"))
    return hal_model(finished(b, *outputs))


def gather():
    """From [10, 20, 30], which is in a pool, by two indexes."""
    b = Builder()
    table = b.constant([10, 20, 30])
    b.operands[table]["lifetime"] = "CONSTANT_POOL"
    return hal_model(finished(b, (b.op("GATHER", table, 0, b.input([2], I32)), [2])))


def counting(convert=hal_model, idle_work=lambda body: None):
    """From 0 up to its input, so that infinity makes the loop endless."""
    condition, body, main = Builder(), Builder(), Builder()
    less = condition.op("LESS", condition.input([1]), condition.input([1]), to=("TENSOR_BOOL8",))
    count, _ = body.input([1]), body.input([1])
    idle_work(body)
    more = body.op("ADD", count, body.constant([1]), 0)
    callees = [main.constant(number, "SUBGRAPH") for number in range(2)]
    for index in callees:
        main.operands[index]["lifetime"] = "SUBGRAPH"
    result = main.op("WHILE", *callees, main.constant([0]), main.input([1]), to=(F32,))
    referenced = [finished(condition, (less, [1]))["main"], finished(body, (more, [1]))["main"]]
    return convert({**finished(main, (result, [1])), "referenced": referenced})


def ndk_model(document, subgraph=None):
    """Operations are added last first, which the runtime must put right."""
    graph, model = subgraph or document["main"], ndk.Model()
    for index, each in enumerate(graph["operands"]):
        kind, data = hal.OperandType[each["type"]], data_of(each)
        model.addOperand(kind, each["dimensions"], each["scale"], each["zero_point"])
        if channels := each.get("channel_quant"):
            quantization = hal.SymmPerChannelQuantParams(
                channels["scales"], channels["channel_dim"]
            )
            model.setOperandSymmPerChannelQuantParams(index, quantization)
        match each["lifetime"]:
            case "CONSTANT_COPY" | "NO_VALUE":
                model.setOperandValue(index, data or None)
            case "CONSTANT_POOL":
                model.setOperandValueFromMemory(index, memory_of(b"\0" + data), 1, len(data))
            case "SUBGRAPH":
                callee = document["referenced"][int.from_bytes(data, "little")]
                model.setOperandValueFromModel(index, ndk_model(document, callee))
    for each in reversed(graph["operations"]):
        model.addOperation(hal.OperationType[each["type"]], each["inputs"], each["outputs"])
    model.identifyInputsAndOutputs(graph["inputs"], graph["outputs"])
    model.relaxComputationFloat32toFloat16(bool(document.get("relaxed")))
    model.finish()
    return model
