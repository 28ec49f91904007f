"""The calls of `inference.proto`."""

import math
import weakref
from collections.abc import AsyncIterator, Hashable
from importlib.metadata import version

from nndriver.backend.context import deadline_after
from nndriver.engine.request import Request
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.calls.awaiting import completed
from nndriver.server.frontends.failures import Context, failure_of
from nndriver.server.frontends.grpc_calls import OpenStreams, client_of
from nndriver.server.frontends.health import Health
from nndriver.server.frontends.inference import parameters
from nndriver.server.frontends.inference.refusals import NotFound, Unimplemented, abort
from nndriver.server.frontends.inference.signature import Port, Signature, write_outputs
from nndriver.server.models.named import NamedModel, NamedModels
from nndriver.server.monitoring import metrics
from nndriver.v1 import inference_pb2 as pb

_EXTENSIONS = ("classification", "model_configuration")


class InferenceServicer:
    def __init__(
        self, models: NamedModels, scheduler: Scheduler, health: Health, streams: OpenStreams
    ) -> None:
        self._models, self._scheduler, self._health, self._streams = (
            models,
            scheduler,
            health,
            streams,
        )
        self._signatures = weakref.WeakKeyDictionary[NamedModel, Signature]()

    async def ServerLive(
        self, request: pb.ServerLiveRequest, context: Context
    ) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(
        self, request: pb.ServerReadyRequest, context: Context
    ) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._health.is_serving)

    async def ModelReady(
        self, request: pb.ModelReadyRequest, context: Context
    ) -> pb.ModelReadyResponse:
        entry = self._models.entries.get(request.name)
        model = entry and entry.model
        return pb.ModelReadyResponse(ready=bool(model and request.version in ("", model.version)))

    async def ServerMetadata(
        self, request: pb.ServerMetadataRequest, context: Context
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="nndriver", version=version("nndriver"), extensions=_EXTENSIONS
        )

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: Context
    ) -> pb.ModelMetadataResponse:
        model, response = await self._described(request, context), pb.ModelMetadataResponse()
        response.name, response.platform = model.name, model.platform
        response.versions.append(model.version)
        for port in self._signature(model).inputs.values():
            response.inputs.add(name=port.name, datatype=port.datatype, shape=port.extents)
        for port in self._signature(model).outputs.values():
            response.outputs.add(name=port.name, datatype=port.datatype, shape=port.extents)
        return response

    async def ModelConfig(
        self, request: pb.ModelConfigRequest, context: Context
    ) -> pb.ModelConfigResponse:
        model = await self._described(request, context)
        config = pb.ModelConfig(name=model.name, platform=model.platform)
        for port in self._signature(model).inputs.values():
            config.input.add(name=port.name, data_type=_data_type(port), dims=port.extents)
        for port in self._signature(model).outputs.values():
            config.output.add(name=port.name, data_type=_data_type(port), dims=port.extents)
        return pb.ModelConfigResponse(config=config)

    async def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, context: Context
    ) -> pb.RepositoryIndexResponse:
        if request.repository_name:
            await abort(context, Unimplemented("the one repository has no name: leave it empty"))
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

    async def ModelInfer(
        self, request: pb.ModelInferRequest, context: Context
    ) -> pb.ModelInferResponse:
        response = pb.ModelInferResponse(id=request.id)
        try:
            await self._infer(request, client_of(context), response)
        except Exception as cause:
            await abort(context, cause)
        return response

    async def ModelStreamInfer(
        self, requests: AsyncIterator[pb.ModelInferRequest], context: Context
    ) -> AsyncIterator[pb.ModelStreamInferResponse]:
        async for request in self._streams.each(context):
            response = pb.ModelStreamInferResponse()
            try:
                await self._infer(request, client_of(context), response.infer_response)
            except Exception as cause:
                response = pb.ModelStreamInferResponse(error_message=failure_of(cause).message)
            response.infer_response.id = request.id
            response.infer_response.parameters["triton_final_response"].bool_param = True
            yield response

    async def _infer(
        self, message: pb.ModelInferRequest, client: Hashable, response: pb.ModelInferResponse
    ) -> None:
        deadline = math.inf
        with metrics.counting_refusals():
            if message.parameters:
                parameters.check_known(message.parameters, "timeout")
                deadline = deadline_after(
                    parameters.amount(message.parameters, "timeout") / 1e6 or None
                )
            model = await self._find(message.model_name, message.model_version, deadline)
        with metrics.counting_refusals(model.name):
            signature = self._signature(model)
            wanted, inputs = signature.wanted_outputs(message), signature.read_inputs(message)
        request = Request(
            model.cached, inputs, client=client, deadline=deadline, model_name=model.name
        )
        request.message_bytes = 2 * sum(each.nbytes for each in inputs if each is not None)
        response.model_name, response.model_version = model.name, model.version
        await completed(
            self._scheduler, request, lambda done: write_outputs(response, wanted, done.result())
        )

    def _signature(self, model: NamedModel) -> Signature:
        if model not in self._signatures:
            self._signatures[model] = Signature(model.cached.executable.inputs, model.outputs)
        return self._signatures[model]

    async def _described(
        self,
        request: pb.ModelMetadataRequest | pb.ModelConfigRequest,
        context: Context,
    ) -> NamedModel:
        try:
            model = await self._find(request.name, request.version)
            _may_be_refused = self._signature(model)
        except Exception as cause:
            await abort(context, cause)
        return model

    async def _find(self, name: str, version: str, deadline: float = math.inf) -> NamedModel:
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
