"""The calls of `delegate.proto`. A partition ends as an ordinary Prepare of a .tflite file."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from google.protobuf.message import Message

from nndriver import budget
from nndriver.errors import require
from nndriver.model.content import Content
from nndriver.server.calls.delegate.builtin_data import TYPE_NAMES, sizes_by_code
from nndriver.server.calls.delegate.claims import Claims
from nndriver.server.calls.delegate.graph import Graph, Part
from nndriver.server.calls.preparation import Caller
from nndriver.server.calls.service import DriverService
from nndriver.v1 import delegate_pb2 as pb
from nndriver.v1 import driver_pb2

_TYPES = {name.lower(): code for code, name in TYPE_NAMES.items()}


class DelegateService:
    def __init__(self, service: DriverService, unsupported: frozenset[int]) -> None:
        """`unsupported` has the positions of nodes that are never claimed."""
        self._service, self._sessions, self._unsupported = service, service.sessions, unsupported

    def methods(self) -> dict[str, tuple[type[Message], Callable[..., Awaitable[Message]]]]:
        return {
            "GetOptionSizes": (pb.GetOptionSizesRequest, self.get_option_sizes),
            "OpenGraph": (pb.OpenGraphRequest, self.open_graph),
            "ClaimNodes": (pb.ClaimNodesRequest, self.claim_nodes),
            "PreparePartition": (pb.PreparePartitionRequest, self.prepare_partition),
        }

    async def get_option_sizes(
        self, request: pb.GetOptionSizesRequest, caller: Caller
    ) -> pb.GetOptionSizesResponse:
        return pb.GetOptionSizesResponse(sizes=await asyncio.to_thread(sizes_by_code))

    async def open_graph(
        self, request: pb.OpenGraphRequest, caller: Caller
    ) -> pb.OpenGraphResponse:
        session = self._sessions.named(request.session)

        def read() -> Graph:
            with budget.charging(budget.Account(client=session.client)):
                return Graph(request, caller.attachment or b"")

        graph = await asyncio.to_thread(read)
        return pb.OpenGraphResponse(handle=self._sessions.add(session, graph))

    async def claim_nodes(
        self, request: pb.ClaimNodesRequest, caller: Caller
    ) -> pb.ClaimNodesResponse:
        graph = self._sessions.find(request.graph, Graph)
        claimed = await Claims(graph, self._service.models, caller.client).choose(self._unsupported)
        return pb.ClaimNodesResponse(nodes=[graph.nodes[each].index for each in sorted(claimed)])

    async def prepare_partition(
        self, request: pb.PreparePartitionRequest, caller: Caller
    ) -> pb.PreparePartitionResponse:
        graph = self._sessions.named(request.session).find(request.graph, Graph)
        part, file = await asyncio.to_thread(_partition, graph, request)
        if not part.nodes:
            return pb.PreparePartitionResponse()
        shapes = {each.index: each.shape for each in request.inputs}
        require(shapes.keys() >= set(part.inputs), "an input of the partition has no shape")
        model = driver_pb2.Model(attachment=driver_pb2.ATTACHMENT_TFLITE)
        model.input_shapes.extend(shapes[index] for index in part.inputs)
        prepared = await self._service.Prepare(
            driver_pb2.PrepareRequest(
                session=request.session,
                model=model,
                half=request.half,
                interrupted=request.interrupted,
            ),
            replace(caller, attachment=file),
        )
        return pb.PreparePartitionResponse(
            handle=prepared.handle,
            inputs=map(_boundary_tensor, part.inputs, prepared.inputs),
            outputs=map(_boundary_tensor, part.outputs, prepared.outputs),
        )


def _partition(graph: Graph, request: pb.PreparePartitionRequest) -> tuple[Part, Content]:
    claimed, nodes = graph.positions(request.claimed), graph.positions(request.nodes)
    require(nodes <= claimed <= graph.convertible, "it has a node that cannot be claimed")
    part = graph.partition(nodes, request.outputs, claimed)
    return part, graph.file(part)


def _boundary_tensor(index: int, info: driver_pb2.TensorInfo) -> pb.BoundaryTensor:
    is_known = info.HasField("shape") and min(info.shape.extents, default=0) >= 0
    shape = info.shape if is_known else None
    return pb.BoundaryTensor(index=index, shape=shape, type=_TYPES[info.dtype], dtype=info.dtype)
