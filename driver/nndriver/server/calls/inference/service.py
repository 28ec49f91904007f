"""The calls of `inference.proto`. gRPC and HTTP both hand their messages to these."""

import math
import weakref
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import cache, partial
from importlib.metadata import version

from google.protobuf.message_factory import GetMessageClass

from nndriver.backend.context import deadline_after
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, ErrorStatus
from nndriver.server.calls.awaiting import completed
from nndriver.server.calls.inference import parameters
from nndriver.server.calls.inference.execution import InferenceExecution
from nndriver.server.calls.inference.inputs import Inputs
from nndriver.server.calls.inference.outputs import Answer, Outputs
from nndriver.server.calls.inference.refusals import NotFound, Unimplemented
from nndriver.server.calls.inference.regions import Regions
from nndriver.server.calls.inference.sequences import Sequences
from nndriver.server.calls.inference.signature import Signature
from nndriver.server.calls.inference.statistics import Statistics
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

_EXTENSIONS = ("classification", "model_configuration", "parameters", "sequence", "statistics")
_MOST_KEPT, _MOST_KEPT_BYTES = 1024, 2**12


class InferenceService:
    """Its coroutines run on the event loop, and raise a DriverError to refuse a call."""

    def __init__(
        self,
        models: NamedModels,
        scheduler: Scheduler,
        is_ready: Callable[[], bool],
        allow_shared_memory: bool = False,
    ) -> None:
        self.scheduler, self._models, self._is_ready = scheduler, models, is_ready
        self._signatures = weakref.WeakKeyDictionary[NamedModel, Signature]()
        self._statistics = weakref.WeakKeyDictionary[NamedModel, Statistics]()
        self._regions, self.sequences = Regions(allow_shared_memory), Sequences()
        self._bound: dict[Hashable, InferenceExecution] = {}
        self.extensions = [*_EXTENSIONS, *["system_shared_memory"] * allow_shared_memory]

    async def bind(
        self,
        request: pb.ModelInferRequest,
        raw_sizes: Sequence[int],
        caller: Caller,
        *,
        is_shared: bool = False,
    ) -> InferenceExecution:
        """Checks a request, whose `raw_input_contents` travel beside it and have `raw_sizes`.

        `is_shared` says that another process can change those bytes, even during a run.
        Steps of a sequence run in the order of their submission, so submit before any `await`.
        """
        name, version, given = request.model_name, request.model_version, request.parameters
        with metrics.counting_refusals():
            timeout = parameters.timeout_of(request) if given else None
            model = await self.find(name, version, deadline_after(timeout))
        statistics, sequence = self._statistics_of(model), None
        with metrics.counting_refusals(model.name):
            try:
                signature = self._signature(model)
                outputs = Outputs(model, signature, request, self._regions, caller)
                inputs = Inputs(signature, request, raw_sizes, self._regions, caller)
                # Last, so that a malformed request neither starts nor ends a sequence.
                if given and model.cached.executable.is_stateful:
                    sequence = self.sequences.step(model, given, caller.client)
            except DriverError:
                statistics.add_failure(None)
                raise
        return InferenceExecution(
            model,
            partial(self._models.entry, name, version),
            statistics,
            inputs,
            outputs,
            client=caller.client,
            sequence=sequence,
            timeout=timeout,
            is_shared=is_shared,
        )

    async def infer(self, request: bytes, raw_inputs: Sequence[Raw], caller: Caller) -> Answer:
        """`request` is serialized without its tensors, and a DecodeError says that it is damaged.

        A client sends the same one again and again, so its checks are not repeated.
        """
        sizes = tuple(map(len, raw_inputs))
        key = request, sizes, caller.client, caller.is_local
        is_kept = len(request) <= _MOST_KEPT_BYTES
        execution = self._bound.get(key) if is_kept else None
        if execution is None or not execution.is_current:
            execution = await self.bind(pb.ModelInferRequest.FromString(request), sizes, caller)
            if is_kept and execution.is_current and len(self._bound) < _MOST_KEPT:
                self._bound[key] = execution
        return await self._run(execution, raw_inputs)

    def take_expired(self) -> list[object]:
        """Call it regularly, since checked requests keep their models. The caller frees them."""
        bound, self._bound = self._bound, {}
        return [*bound.values(), *self.sequences.take_expired()]

    async def ModelInfer(
        self, request: pb.ModelInferRequest, caller: Caller
    ) -> pb.ModelInferResponse:
        """With the tensors' bytes inside both messages."""
        raw_inputs = request.raw_input_contents[:]
        execution = await self.bind(request, [*map(len, raw_inputs)], caller)
        message, raw_outputs = await self._run(execution, raw_inputs)
        response = pb.ModelInferResponse.FromString(message)
        response.id = request.id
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
        entry = self._models.entry(request.name, request.version)
        return pb.ModelReadyResponse(ready=bool(entry and entry.model))

    async def ServerMetadata(
        self, request: pb.ServerMetadataRequest, caller: Caller
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="nndriver", version=_own_version(), extensions=self.extensions
        )

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, caller: Caller
    ) -> pb.ModelMetadataResponse:
        model = await self.find(request.name, request.version)
        versions = [model.version] if request.version else self._models.versions(model.name)
        return self._signature(model).metadata(versions)

    async def ModelConfig(
        self, request: pb.ModelConfigRequest, caller: Caller
    ) -> pb.ModelConfigResponse:
        model = await self.find(request.name, request.version)
        return pb.ModelConfigResponse(config=self._signature(model).config())

    async def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, caller: Caller
    ) -> pb.RepositoryIndexResponse:
        if request.repository_name:
            raise Unimplemented("the one repository has no name: leave it empty")
        response = pb.RepositoryIndexResponse()
        for (name, number), entry in self._models.entries.items():
            if entry.model or not request.ready:
                state = "READY" if entry.model else "LOADING" if entry.is_loading else "UNAVAILABLE"
                response.models.add(name=name, version=number, state=state, reason=entry.fault)
        return response

    async def ModelStatistics(
        self, request: pb.ModelStatisticsRequest, caller: Caller
    ) -> pb.ModelStatisticsResponse:
        if request.name:
            _must_exist = await self.find(request.name, request.version)
        response = pb.ModelStatisticsResponse()
        for (name, number), entry in self._models.entries.items():
            if entry.model and request.name in ("", name) and request.version in ("", number):
                message = response.model_stats.add(name=name, version=number)
                self._statistics_of(entry.model).fill(message)
        return response

    async def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest, caller: Caller
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._regions.register(request, caller)
        return pb.SystemSharedMemoryRegisterResponse()

    async def SystemSharedMemoryStatus(
        self, request: pb.SystemSharedMemoryStatusRequest, caller: Caller
    ) -> pb.SystemSharedMemoryStatusResponse:
        response = pb.SystemSharedMemoryStatusResponse()
        for region in self._regions.listed(request.name, caller):
            status = response.regions[region.name]
            status.name, status.key = region.name, region.key
            status.offset, status.byte_size = region.offset, region.size
        return response

    async def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, caller: Caller
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._regions.unregister(request.name, caller)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def CudaSharedMemoryUnregister(
        self, request: pb.CudaSharedMemoryUnregisterRequest, caller: Caller
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()

    async def find(self, name: str, version: str, deadline: float = math.inf) -> NamedModel:
        """It waits for one that is loading. An empty version means the highest that is ready."""
        entry = await self._models.settled(name, version, deadline)
        if entry is None:
            if versions := ", ".join(self._models.versions(name)):
                raise NotFound(f"the model {name!r} is at version {versions}, not {version!r:.200}")
            known = ", ".join(map(repr, dict.fromkeys(each for each, _ in self._models.entries)))
            known = known or "none: give it --model NAME=FILE or --model-folder FOLDER"
            raise NotFound(f"unknown model {name[:200]!r}; the service has {known}")
        if entry.model is None:
            raise DriverError(
                ErrorStatus.DEVICE_UNAVAILABLE, f"the model {name!r} is not ready: {entry.fault}"
            )
        return entry.model

    def _run(self, execution: InferenceExecution, raw_inputs: Sequence[Raw]) -> Awaitable[Answer]:
        request = execution.request(execution.inputs.views(raw_inputs))
        return completed(self.scheduler, request, execution.response)

    def _signature(self, model: NamedModel) -> Signature:
        return self._signatures.get(model) or self._signatures.setdefault(model, Signature(model))

    def _statistics_of(self, model: NamedModel) -> Statistics:
        return self._statistics.get(model) or self._statistics.setdefault(model, Statistics())


@cache
def _own_version() -> str:
    """Reading it holds up the event loop for milliseconds."""
    return version("nndriver")
