"""The calls of `inference.proto`. gRPC and HTTP both hand their messages to these."""

import math
import weakref
from collections.abc import Callable, Sequence
from importlib.metadata import version

from google.protobuf.message_factory import GetMessageClass

from nndriver.backend.context import deadline_after
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.calls.awaiting import completed
from nndriver.server.calls.inference import parameters
from nndriver.server.calls.inference.execution import Answer, InferenceExecution
from nndriver.server.calls.inference.refusals import NotFound, Unimplemented
from nndriver.server.calls.inference.signature import Port, Signature
from nndriver.server.calls.inference.tensors import Raw
from nndriver.server.calls.preparation import Caller
from nndriver.server.models.named import NamedModel, NamedModels
from nndriver.server.monitoring import metrics
from nndriver.v1 import inference_pb2 as pb

UNARY_METHODS = {
    method.name: GetMessageClass(method.input_type)
    for method in pb.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    if not method.client_streaming
}
"""The type of each one's request. `InferenceService` has a method of each name."""

_EXTENSIONS = ("classification", "model_configuration")


class InferenceService:
    """Its coroutines run on the event loop, and raise a DriverError to refuse a call."""

    def __init__(
        self, models: NamedModels, scheduler: Scheduler, is_ready: Callable[[], bool]
    ) -> None:
        self.scheduler, self._models, self._is_ready = scheduler, models, is_ready
        self._signatures = weakref.WeakKeyDictionary[NamedModel, Signature]()

    async def bind(
        self,
        request: pb.ModelInferRequest,
        raw_inputs: Sequence[Raw],
        caller: Caller,
        *,
        is_shared: bool = False,
    ) -> InferenceExecution:
        """Checks a request, whose `raw_input_contents` travel beside it as `raw_inputs`.

        `is_shared` says that another process can change those bytes, even during a run.
        """
        with metrics.counting_refusals():
            parameters.check_known(request.parameters, "timeout")
            deadline = deadline_after(parameters.timeout_of(request))
            model = await self.find(request.model_name, request.model_version, deadline)
        with metrics.counting_refusals(model.name):
            signature = self._signature(model)
            return InferenceExecution(
                self._models, model, signature, request, raw_inputs, caller.client, is_shared
            )

    async def infer(
        self, request: pb.ModelInferRequest, raw_inputs: Sequence[Raw], caller: Caller
    ) -> Answer:
        execution = await self.bind(request, raw_inputs, caller)
        return await completed(self.scheduler, execution.request(), execution.response)

    async def ModelInfer(
        self, request: pb.ModelInferRequest, caller: Caller
    ) -> pb.ModelInferResponse:
        """With the tensors' bytes inside both messages."""
        message, raw_outputs = await self.infer(request, request.raw_input_contents[:], caller)
        response = pb.ModelInferResponse(id=request.id)
        response.MergeFrom(message)
        response.raw_output_contents.extend([each.tobytes() for each in raw_outputs])
        return response

    async def ServerLive(
        self, request: pb.ServerLiveRequest, caller: Caller
    ) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(
        self, request: pb.ServerReadyRequest, caller: Caller
    ) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._is_ready())

    async def ModelReady(
        self, request: pb.ModelReadyRequest, caller: Caller
    ) -> pb.ModelReadyResponse:
        entry = self._models.entries.get(request.name)
        model = entry and entry.model
        return pb.ModelReadyResponse(ready=bool(model and request.version in ("", model.version)))

    async def ServerMetadata(
        self, request: pb.ServerMetadataRequest, caller: Caller
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="nndriver", version=version("nndriver"), extensions=_EXTENSIONS
        )

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, caller: Caller
    ) -> pb.ModelMetadataResponse:
        model, response = (
            await self.find(request.name, request.version),
            pb.ModelMetadataResponse(),
        )
        response.name, response.platform = model.name, model.platform
        response.versions.append(model.version)
        for port in self._signature(model).inputs.values():
            response.inputs.add(name=port.name, datatype=port.datatype, shape=port.extents)
        for port in self._signature(model).outputs.values():
            response.outputs.add(name=port.name, datatype=port.datatype, shape=port.extents)
        return response

    async def ModelConfig(
        self, request: pb.ModelConfigRequest, caller: Caller
    ) -> pb.ModelConfigResponse:
        model = await self.find(request.name, request.version)
        config = pb.ModelConfig(name=model.name, platform=model.platform)
        for port in self._signature(model).inputs.values():
            config.input.add(name=port.name, data_type=_data_type(port), dims=port.extents)
        for port in self._signature(model).outputs.values():
            config.output.add(name=port.name, data_type=_data_type(port), dims=port.extents)
        return pb.ModelConfigResponse(config=config)

    async def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, caller: Caller
    ) -> pb.RepositoryIndexResponse:
        if request.repository_name:
            raise Unimplemented("the one repository has no name: leave it empty")
        response = pb.RepositoryIndexResponse()
        for name, entry in sorted(self._models.entries.items()):
            if model := entry.model:
                response.models.add(
                    name=name, version=model.version, state="READY", reason=entry.fault
                )
            elif not request.ready:
                state = "LOADING" if entry.is_loading else "UNAVAILABLE"
                response.models.add(name=name, state=state, reason=entry.fault)
        return response

    def _signature(self, model: NamedModel) -> Signature:
        if model not in self._signatures:
            self._signatures[model] = Signature(model.cached.executable.inputs, model.outputs)
        return self._signatures[model]

    async def find(self, name: str, version: str, deadline: float = math.inf) -> NamedModel:
        entry = await self._models.settled(name, deadline)
        if entry is None:
            known = ", ".join(map(repr, sorted(self._models.entries)))
            known = known or "none: give it --model NAME=FILE or --model-folder FOLDER"
            raise NotFound(f"unknown model {name[:200]!r}; the service has {known}")
        model = entry.model
        if model is None:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE, f"the model {name!r} is not ready: {entry.fault}"
            )
        if version and version != model.version:
            raise NotFound(f"the model {name!r} is at version {model.version}, not {version!r}")
        return model


def _data_type(port: Port) -> str:
    return "TYPE_" + port.datatype.replace("BYTES", "STRING")
