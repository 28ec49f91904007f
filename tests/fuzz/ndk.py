"""Makes all the calls of an app of libneuralnetworks.so, and changes those of one kind."""

import math

from google.protobuf.message import DecodeError

from nndriver.errors import invalid
from nndriver.formats.operation_list import parse_json_form
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.model.types import OperandType
from nndriver.server.calls.preparation import Caller
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import ndk_pb2 as ndk
from tests.fuzz import mutations
from tests.fuzz.requests import Undecodable, service_in
from tests.hal import cases
from tests.support.models import I32, PER_CHANNEL, QI8, Builder

EMPTY = ndk.NdkEmpty()


def _documents():
    """Each has one input and one output."""
    gather, image = Builder(), Builder()
    gathered = gather.op("GATHER", gather.constant([1, 2, 3]), 0, gather.input([2], I32))
    channels = {"scales": [0.5, 0.25], "channel_dim": 0}
    weights = image.constant([[[[1]]], [[[2]]]], PER_CHANNEL, channel_quant=channels)
    x = image.input([1, 2, 2, 1], QI8, 0.5, 1)
    convolved = image.op("CONV_2D", x, weights, image.constant([3, 4], I32), 1, 1, 1, 0)
    return {
        "gather": cases.finished(gather, (gathered, [2])),
        "convolution": cases.finished(image, (convolved, [1, 2, 2, 2])),
        "loop": cases.counting(lambda document: document),
    }


def _type(operand):
    code, scale, zero = OperandType[operand.type].code, operand.scale, operand.zero_point
    return ndk.NdkOperandType(
        type=code, dimensions=operand.dimensions, scale=scale, zero_point=zero
    )


def _size(operand):
    return math.prod(operand.dimensions) * OperandType[operand.type].dtype.itemsize


class App:
    def __init__(self, service, session, random):
        self._server, self._session, self._random = service.server, session, random
        self._handles = [""]
        kinds = [each.name for each in ndk.NdkRequest.DESCRIPTOR.oneofs[0].fields]
        self._changed = random.choice(
            kinds + ["check_execution", "add_operation", "add_operand"] * 5
        )

    def send(self, method, request):
        call = pb.Call(method=method, request=request.SerializeToString())
        return self._server.on_loop(self._server.service.call(call, Caller("fuzzer"))).response

    def call(self, handle="", **fields):
        request = ndk.NdkRequest(handle=handle, **fields)
        if self._changed in fields and self._random.random() < 0.6:
            self._change(request)
        request.session = self._session
        response = ndk.NdkResponse.FromString(self.send("Ndk", request))
        if response.wrong_state:
            raise invalid(response.wrong_state)
        self._handles += [response.handle] * bool(response.handle)
        return response

    def _change(self, request):
        random, kind = self._random, request.WhichOneof("call")
        match random.randrange(8):
            case 0:
                request.handle = random.choice(self._handles)
            case 1:
                self.send("Release", pb.ReleaseRequest(handle=random.choice(self._handles)))
            case 2:
                try:
                    request.ParseFromString(mutations.in_bytes(random, request.SerializeToString()))
                except DecodeError:
                    raise Undecodable from None
            case 3:
                mutations.in_message(random, request)
            case _:
                part = getattr(request, kind)
                has_fields = hasattr(part, "DESCRIPTOR") and part.DESCRIPTOR.fields
                for _ in range(random.choice((1, 1, 2, 3))):
                    mutations.in_message(random, part if has_fields else request)

    def model(self, message, graph):
        model = self.call(create_model=EMPTY).handle
        for index, operand in enumerate(graph.operands):
            self.call(model, add_operand=_type(operand))
            if scales := operand.channel_quant.scales:
                self.call(model, set_channel_scales={"index": index, "scales": scales})
            if operand.lifetime == "SUBGRAPH":
                callee = self.model(message, message.referenced[operand.data[0]])
                self.call(model, set_value={"index": index, "model": callee})
            elif operand.data:
                self.call(model, set_value={"index": index, "length": len(operand.data)})
                self.call(model, set_value={"index": index, "data": operand.data})
        for each in graph.operations:
            lists = {"inputs": each.inputs, "outputs": each.outputs}
            self.call(model, add_operation={"type": HAL_OPERATION_CODES[each.type], **lists})
        self.call(model, identify={"inputs": graph.inputs, "outputs": graph.outputs})
        self.call(model, relax=False)
        self.call(model, finish_model=EMPTY)
        return model

    def compilation(self, model):
        self.call(get_device=EMPTY)
        self.call(model, get_supported={"numbers": [0]})
        self.call(model, create_compilation=EMPTY)
        compilation = self.call(model, create_compilation_for={"numbers": [0]}).handle
        self.call(compilation, set_preference=2)
        self.call(compilation, set_priority=110)
        self.call(compilation, set_timeout=10**11)
        self.call(compilation, set_caching=bytes(32))
        self.call(compilation, finish_compilation=EMPTY)
        self.call(compilation, get_alignment={"is_input": True})
        return compilation

    def memory(self, compilation, operand):
        """For the input. It holds zeros."""
        descriptor = self.call(create_descriptor=EMPTY).handle
        role = {"position": {"is_input": True}, "compilation": compilation, "frequency": 1}
        self.call(descriptor, add_role=role)
        self.call(descriptor, set_dimensions={"extents": operand.dimensions})
        self.call(descriptor, finish_descriptor=EMPTY)
        first, second = (self.call(descriptor, create_memory=EMPTY).handle for _ in range(2))
        self.call(copy={"data": bytes(_size(operand)), "target_memory": first})
        self.call(copy={"source_memory": first, "target_memory": second})
        self.call(copy={"source_memory": second, "size": _size(operand)})
        return second

    def compute(self, compilation, memory, x, y):
        calls = [
            {"allow_padding": True},
            {"set_argument": {"position": {"is_input": True}, "type": _type(x), "memory": memory}},
            {"set_argument": {"type": _type(y), "length": _size(y) + 8}},
            {"set_reusable": True},
            {"set_measure_timing": True},
            {"set_timeout": 10**10},
            {"set_loop_timeout": 10**9},
            {"start": {"is_fenced": True, "has_duration": True}},
        ]
        plan = self.call(compilation, check_execution={"calls": calls}).plan
        request = pb.ExecuteRequest.FromString(plan.execute)
        request.session = self._session
        request.request.pools.add(size=plan.pool_size)
        self.send("Execute", request)


def ndk_calls(random, case):
    service, (case.seed, document) = service_in(case.folder), random.choice([*_documents().items()])
    message = parse_json_form(document)
    main = message.main
    x, y = main.operands[main.inputs[0]], main.operands[main.outputs[0]]
    with service.session() as session:
        app = App(service, session, random)
        case.stage = "load"
        model = app.model(message, main)
        case.stage = "prepare"
        memory = app.memory(compilation := app.compilation(model), x)
        case.stage = "execute"
        app.compute(compilation, memory, x, y)
