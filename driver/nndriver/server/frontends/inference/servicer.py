"""The calls of `inference.proto`."""

from collections.abc import Iterator
from importlib.metadata import version

import grpc

from nndriver.backend.context import Terms
from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.callers import terms_of
from nndriver.server.frontends.failures import failure_of
from nndriver.server.frontends.idle_calls import IdleCalls
from nndriver.server.frontends.inference import parameters
from nndriver.server.frontends.inference.refusals import NotFound, Unimplemented, abort
from nndriver.server.frontends.inference.signature import Port, write_outputs
from nndriver.server.frontends.standard.health import Health
from nndriver.server.models.named import NamedModel, NamedModels
from nndriver.v1 import inference_pb2 as pb

_EXTENSIONS = ("classification", "model_configuration")


class InferenceServicer:
    def __init__(self, models: NamedModels, health: Health, idle: IdleCalls) -> None:
        self._models, self._health, self._idle = models, health, idle

    def ServerLive(
        self, request: pb.ServerLiveRequest, context: grpc.ServicerContext
    ) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def ServerReady(
        self, request: pb.ServerReadyRequest, context: grpc.ServicerContext
    ) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._health.is_serving)

    def ModelReady(
        self, request: pb.ModelReadyRequest, context: grpc.ServicerContext
    ) -> pb.ModelReadyResponse:
        entry = self._models.entries.get(request.name)
        model = entry and entry.model
        return pb.ModelReadyResponse(ready=bool(model and request.version in ("", model.version)))

    def ServerMetadata(
        self, request: pb.ServerMetadataRequest, context: grpc.ServicerContext
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="nndriver", version=version("nndriver"), extensions=_EXTENSIONS
        )

    def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: grpc.ServicerContext
    ) -> pb.ModelMetadataResponse:
        model, response = self._described(request, context), pb.ModelMetadataResponse()
        response.name, response.platform = model.name, model.platform
        response.versions.append(model.version)
        for port in model.signature.inputs.values():
            response.inputs.add(name=port.name, datatype=port.datatype, shape=port.extents)
        for port in model.signature.outputs.values():
            response.outputs.add(name=port.name, datatype=port.datatype, shape=port.extents)
        return response

    def ModelConfig(
        self, request: pb.ModelConfigRequest, context: grpc.ServicerContext
    ) -> pb.ModelConfigResponse:
        model = self._described(request, context)
        config = pb.ModelConfig(name=model.name, platform=model.platform)
        for port in model.signature.inputs.values():
            config.input.add(name=port.name, data_type=_data_type(port), dims=port.extents)
        for port in model.signature.outputs.values():
            config.output.add(name=port.name, data_type=_data_type(port), dims=port.extents)
        return pb.ModelConfigResponse(config=config)

    def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, context: grpc.ServicerContext
    ) -> pb.RepositoryIndexResponse:
        if request.repository_name:
            abort(context, Unimplemented("the one repository has no name: leave it empty"))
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

    def ModelInfer(
        self, request: pb.ModelInferRequest, context: grpc.ServicerContext
    ) -> pb.ModelInferResponse:
        response = pb.ModelInferResponse(id=request.id)
        try:
            self._infer(request, terms_of(context), response)
        except Exception as cause:
            abort(context, cause)
        return response

    def ModelStreamInfer(
        self, requests: Iterator[pb.ModelInferRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.ModelStreamInferResponse]:
        for request in self._idle.each(requests, context):
            response = pb.ModelStreamInferResponse()
            try:
                self._infer(request, terms_of(context), response.infer_response)
            except Exception as cause:
                response = pb.ModelStreamInferResponse(error_message=failure_of(cause).message)
            response.infer_response.id = request.id
            response.infer_response.parameters["triton_final_response"].bool_param = True
            yield response

    def _infer(
        self, request: pb.ModelInferRequest, terms: Terms, response: pb.ModelInferResponse
    ) -> None:
        if request.parameters:
            parameters.check_known(request.parameters, "timeout")
            terms.limit(parameters.amount(request.parameters, "timeout") / 1e6 or None)
        model = self._find(request.model_name, request.model_version, terms)
        wanted = model.signature.wanted_outputs(request)
        outputs = model.shared.execute(model.signature.read_inputs(request), terms, model.name)
        response.model_name, response.model_version = model.name, model.version
        write_outputs(response, wanted, outputs)

    def _described(
        self,
        request: pb.ModelMetadataRequest | pb.ModelConfigRequest,
        context: grpc.ServicerContext,
    ) -> NamedModel:
        try:
            model = self._find(request.name, request.version, terms_of(context))
            _may_be_refused = model.signature
        except Exception as cause:
            abort(context, cause)
        return model

    def _find(self, name: str, version: str, terms: Terms) -> NamedModel:
        entry = self._models.settled(name, terms)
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
