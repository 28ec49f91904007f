"""Replays the calls that were made on an execution, and says how to compute it."""

from nndriver import limits
from nndriver.engine.buffers import Buffer
from nndriver.errors import invalid, located, require
from nndriver.ndk_rules.compilation import side
from nndriver.ndk_rules.execution import ExecutionBuilder
from nndriver.ndk_rules.operands import declared_operand
from nndriver.server.calls.ndk.compilation import Compilation
from nndriver.server.calls.sessions import Session
from nndriver.transport.memory import aligned
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import ndk_pb2 as ndk


def check_execution(
    session: Session, compilation: Compilation, message: ndk.NdkExecution
) -> ndk.NdkPlan | None:
    """A plan if the last call is a start. It changes nothing, so any thread may call it."""
    limits.check("operands", len(message.calls), "the execution's calls")
    execution, name = ExecutionBuilder(compilation), None
    for call in message.calls:
        match name := call.WhichOneof("call"):
            case "set_argument":
                _set_argument(session, compilation, execution, call.set_argument)
            case "start":
                execution.start(call.start.is_fenced, call.start.has_duration)
            case None:
                raise invalid("this service does not know that call of an execution")
            case _:
                getattr(execution, name)(getattr(call, name))
    return _plan(compilation, execution) if name == "start" else None


def _set_argument(
    session: Session, compilation: Compilation, execution: ExecutionBuilder, given: ndk.NdkArgument
) -> None:
    is_input, index = given.position.is_input, given.position.index
    own, shape = execution.unset_operand(is_input, index), None
    place: int | Buffer | None = given.length if given.HasField("length") else None
    with located(f"{side(is_input)} {index}"):
        if given.HasField("type"):
            kind = given.type
            stated = declared_operand(kind.type, kind.dimensions, kind.scale, kind.zero_point)
            require(
                (stated.type, stated.scale, stated.zero_point)
                == (own.type, own.scale, own.zero_point),
                "its type, scale or zero point is not the model's",
            )
            shape = stated.shape
            require(shape is not None or own.shape is None, "its type has no dimensions")
        if given.HasField("memory"):
            place = session.find(given.memory, Buffer)
            place.check_role(compilation.role(session, given.position))
    execution.set_argument(is_input, index, shape, place)


def _plan(compilation: Compilation, execution: ExecutionBuilder) -> ndk.NdkPlan:
    plan = ndk.NdkPlan(timeout_ns=execution.timeout_ns)
    places = (each.place for each in execution.arguments.values())
    buffers = dict.fromkeys(each for each in places if isinstance(each, Buffer))
    pools = {buffer: number for number, buffer in enumerate(buffers)}
    arguments = {}
    for key, each in execution.arguments.items():
        region = plan.regions.add()
        if each.place is None:
            arguments[key] = pb.Argument(has_no_value=True)
        elif isinstance(each.place, Buffer):
            arguments[key] = pb.Argument(pool=pools[each.place], dimensions=each.dimensions)
        else:
            region.offset, region.length = plan.pool_size, each.place
            region.element_size = each.operand.type.dtype.itemsize
            plan.pool_size += aligned(each.place)
            arguments[key] = pb.Argument(
                pool=len(pools), offset=region.offset, length=each.place, dimensions=each.dimensions
            )
    request = pb.Request(
        inputs=[arguments[True, index] for index in range(len(compilation.inputs))],
        outputs=[arguments[False, index] for index in range(len(compilation.outputs))],
        pools=[pb.Pool(token=buffer.token) for buffer in pools],
    )
    plan.execute = pb.ExecuteRequest(
        handle=compilation.prepared,
        request=request,
        measure_timing=execution.is_timed,
        loop_timeout_ns=execution.loop_timeout_ns,
    ).SerializeToString()
    return plan
