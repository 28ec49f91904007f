"""What a front's HTTP server calls in place of the worker's `InferenceService`."""

from collections.abc import Awaitable, Sequence
from functools import partial

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from nndriver.server.calls.inference.outputs import Answer
from nndriver.server.calls.inference.tensors import Raw
from nndriver.server.calls.preparation import Caller
from nndriver.server.frontends.registration import INFERENCE, methods
from nndriver.server.fronts import results
from nndriver.server.fronts.forwarding import Forwarder
from nndriver.server.fronts.worker_link import WorkerLink


class RelayedInference:
    """It has `infer`, and a coroutine for each unary call of the protocol."""

    def __init__(self, link: WorkerLink, forwarder: Forwarder) -> None:
        self._link, self._forwarder = link, forwarder
        for path, method in methods().items():
            if path.startswith(f"/{INFERENCE}/") and not method.client_streaming:
                response_type = GetMessageClass(method.output_type)
                setattr(self, method.name, partial(self._call, path, response_type))

    def infer(self, request: bytes, raw_inputs: Sequence[Raw], caller: Caller) -> Awaitable[Answer]:
        return self._link.run("infer", request, raw_inputs, caller, results.infer_answer, _copied)

    async def _call(
        self, path: str, response_type: type[Message], request: Message, caller: Caller
    ) -> Message:
        response = await self._forwarder.call_for(caller, path, request.SerializeToString())
        return response_type.FromString(response)


def _copied(answer: Answer) -> Answer:
    return answer[0], [each.copy() for each in answer[1]]
