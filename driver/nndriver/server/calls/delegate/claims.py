"""Chooses the nodes of a graph that the service runs. The application's LiteRT runs the rest."""

import asyncio
from collections.abc import Hashable

from nndriver.errors import DriverError, ErrorStatus
from nndriver.formats.model import Model
from nndriver.model.operation_types import OPAQUE_PREFIX
from nndriver.server.calls.delegate.graph import Graph, Part, tensor_name
from nndriver.server.models.cache import ModelCache
from nndriver.transport.uploads import Upload
from nndriver.v1 import driver_pb2 as pb


class Claims:
    def __init__(self, graph: Graph, models: ModelCache, client: Hashable) -> None:
        self._graph, self._models, self._client = graph, models, client

    async def choose(self, excluded: frozenset[int]) -> set[int]:
        """Positions of nodes. It asks again after each refusal, which makes constants inputs."""
        claimed = set(await asyncio.to_thread(lambda: self._graph.convertible) - excluded)
        while True:
            await asyncio.to_thread(self._leave_others_weights, claimed)
            if not (refused := await self._refused(claimed)):
                return claimed
            claimed -= refused

    def _leave_others_weights(self, claimed: set[int]) -> None:
        """LiteRT computes its own nodes' weights once, where a partition would at every run."""
        graph = self._graph
        for position in sorted(graph.constant_nodes(claimed), reverse=True):
            readers = (graph.readers.get(x, set()) for x in graph.nodes[position].outputs)
            if not all(each <= claimed for each in readers):
                claimed.remove(position)

    async def _refused(self, nodes: set[int]) -> set[int]:
        if not nodes:
            return set()
        part, upload = await asyncio.to_thread(self._upload, nodes)
        try:
            answers = await self._models.explain_support(upload, self._client, interrupted=False)
        except DriverError as error:
            if error.status is not ErrorStatus.INVALID_ARGUMENT:
                raise
            # One node, or a stale shape, can make the whole file invalid. Halving finds which.
            if len(nodes) == 1:
                return nodes.copy()
            first = set(part.nodes[: len(nodes) // 2])
            refused = await self._refused(first) | await self._refused(nodes - first)
            return refused or {min(nodes - first)}
        # An opaque operation would only move from the application's LiteRT to the service's.
        is_refused = [not x.backend or x.type.startswith(OPAQUE_PREFIX) for x in answers]
        if not any(is_refused):
            return set()
        model = (await self._models.validate(upload, self._client)).model
        return self._sources(part, model, is_refused) or nodes.copy()

    def _upload(self, nodes: set[int]) -> tuple[Part, Upload]:
        part = self._graph.whole_part(nodes)
        message = pb.Model(attachment=pb.ATTACHMENT_TFLITE)
        return part, Upload.from_message(message, self._graph.file(part))

    def _sources(self, part: Part, model: Model, is_refused: list[bool]) -> set[int]:
        """The nodes that the refused operations came from, found by the names of their outputs.

        A node may become several operations, and only its last need write one of its tensors.
        """
        nodes = self._graph.nodes
        writers = {tensor_name(index): at for at in part.nodes for index in nodes[at].outputs}
        sources, is_pending = set(), False
        for operation, refused in zip(model.main.operations, is_refused, strict=True):
            is_pending |= refused
            names = (model.main.operands[index].name for index in operation.outputs)
            if found := {writers[name] for name in names if name in writers}:
                sources |= found if is_pending else set()
                is_pending = False
        return sources
