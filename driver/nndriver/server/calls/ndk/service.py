"""Hands each call of `ndk.proto` to the NDK's rules, and the work to the driver's own calls."""

import asyncio
from collections.abc import Callable
from typing import Any

from nndriver import budget
from nndriver.engine.buffers import Buffer
from nndriver.errors import invalid, require
from nndriver.interface import Priority
from nndriver.ndk_rules.memory import MemoryBuilder
from nndriver.ndk_rules.model import ModelBuilder
from nndriver.ndk_rules.operands import dimensions_of
from nndriver.ndk_rules.packing import operation_list
from nndriver.ndk_rules.results import NeuralNetworksError
from nndriver.server.calls.ndk.compilation import Compilation, checked_devices
from nndriver.server.calls.ndk.execution import check_execution
from nndriver.server.calls.ndk.memory import copy
from nndriver.server.calls.preparation import Caller
from nndriver.server.calls.service import DriverService
from nndriver.server.calls.sessions import Session
from nndriver.transport.memory import ALIGNMENT
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import ndk_pb2 as ndk

_FEATURE_LEVEL_8 = 1_000_008
_DEVICE_TYPES = {"OTHER": 1, "CPU": 2, "GPU": 3, "ACCELERATOR": 4}
_PRIORITIES = {90: Priority.LOW, 100: Priority.MEDIUM, 110: Priority.HIGH}
_QUICK_BYTES = 1024
"""A request up to this size is applied on the event loop. Work grows with the size."""


class NdkService:
    """Its coroutines run on the event loop."""

    def __init__(self, driver: DriverService) -> None:
        self._driver = driver

    async def call(self, request: ndk.NdkRequest, caller: Caller) -> ndk.NdkResponse:
        name = request.WhichOneof("call")
        if name is None:
            raise invalid("this service does not know that call of the NDK")
        session = self._driver.sessions.named(request.session)
        call = _Call(self._driver, session, Caller(session.client), request)
        try:
            await getattr(call, name)(getattr(request, name))
        except NeuralNetworksError as error:  # The rules raise it for BAD_STATE alone.
            return ndk.NdkResponse(wrong_state=error.message)
        return call.response


class _Call:
    """It has a method for each field of `NdkRequest.call`, which takes that field."""

    def __init__(
        self, driver: DriverService, session: Session, caller: Caller, request: ndk.NdkRequest
    ) -> None:
        self._driver, self._session, self._caller, self._request = driver, session, caller, request
        self.response = ndk.NdkResponse()

    async def get_device(self, _: ndk.NdkEmpty) -> None:
        found = await self._driver.GetCapabilities(pb.GetCapabilitiesRequest(), self._caller)
        device = self.response.device
        device.name, device.version = "nndriver", found.build
        device.type, device.feature_level = _DEVICE_TYPES[found.device_type], _FEATURE_LEVEL_8

    async def create_model(self, _: ndk.NdkEmpty) -> None:
        self._keep(ModelBuilder(self._session.client))

    async def add_operand(self, given: ndk.NdkOperandType) -> None:
        self._model.add_operand(given.type, given.dimensions, given.scale, given.zero_point)

    async def set_value(self, given: ndk.NdkValue) -> None:
        model = self._model
        match given.WhichOneof("value"):
            case "length":
                model.check_value_length(given.index, given.length)
            case "data":
                await self._apply(lambda: model.set_value(given.index, given.data))
            case "model":
                model.set_callee(given.index, self._session.find(given.model, ModelBuilder))
            case _:
                model.set_value(given.index, None)

    async def set_channel_scales(self, given: ndk.NdkChannelScales) -> None:
        await self._apply(
            self._model.set_channel_scales, given.index, given.scales, given.dimension
        )

    async def add_operation(self, given: ndk.NdkOperation) -> None:
        await self._apply(self._model.add_operation, given.type, given.inputs, given.outputs)

    async def identify(self, given: ndk.NdkOperation) -> None:
        await self._apply(self._model.identify, given.inputs, given.outputs)

    async def relax(self, allow: bool) -> None:
        self._model.relax(allow)

    async def finish_model(self, _: ndk.NdkEmpty) -> None:
        (model := self._model).close()
        await asyncio.to_thread(model.sort)
        upload = await self._caller.upload(await self._packed(model))
        await self._driver.models.validate(upload, self._session.client)
        model.finish()

    async def get_supported(self, devices: ndk.NdkDevices) -> None:
        await self._apply(checked_devices, devices)
        (model := self._model).check_finished()
        request = pb.GetSupportedOperationsRequest(model=await self._packed(model))
        answers = (await self._driver.GetSupportedOperations(request, self._caller)).operations
        self.response.data = bytes(answers[at].supported for at in model.run_positions)

    async def create_compilation(self, _: ndk.NdkEmpty) -> None:
        self._keep(Compilation(self._model, None))

    async def create_compilation_for(self, devices: ndk.NdkDevices) -> None:
        self._keep(await self._apply(Compilation, self._model, devices))

    async def set_preference(self, code: int) -> None:
        self._compilation.set_preference(code)

    async def set_priority(self, code: int) -> None:
        self._compilation.check_open()
        require(code in _PRIORITIES, f"unknown priority {code}")
        self._compilation.set_priority(_PRIORITIES[code])

    async def set_timeout(self, duration: int) -> None:
        self._compilation.set_timeout(duration)

    async def set_caching(self, token: bytes) -> None:
        self._compilation.check_caching(token)

    async def finish_compilation(self, _: ndk.NdkEmpty) -> None:
        (compilation := self._compilation).close()
        model, compilation.model = compilation.model, None
        assert model
        request = pb.PrepareRequest(
            session=self._session.name,
            model=await self._packed(model),
            preference=compilation.preference,
            priority=compilation.priority,
            timeout_ns=compilation.timeout_ns or None,
        )
        prepared = await self._driver.Prepare(request, self._caller)
        compilation.prepared = self.response.handle = prepared.handle
        compilation.finish()

    async def get_alignment(self, position: ndk.NdkPosition) -> None:
        self._compilation.operand(position.is_input, position.index)
        self.response.alignment = ALIGNMENT

    async def check_execution(self, given: ndk.NdkExecution) -> None:
        if plan := await self._apply(check_execution, self._session, self._compilation, given):
            self.response.plan.CopyFrom(plan)

    async def create_descriptor(self, _: ndk.NdkEmpty) -> None:
        self._keep(MemoryBuilder(self._session.client))

    async def add_role(self, given: ndk.NdkRole) -> None:
        self._descriptor.check_open()
        compilation = self._session.find(given.compilation, Compilation)
        require(compilation.prepared, "the compilation is not finished")
        self._descriptor.add_role(compilation.role(self._session, given.position), given.frequency)

    async def set_dimensions(self, given: ndk.NdkDimensions) -> None:
        self._descriptor.set_dimensions(given.extents)

    async def finish_descriptor(self, _: ndk.NdkEmpty) -> None:
        self._descriptor.finish()

    async def create_memory(self, _: ndk.NdkEmpty) -> None:
        (descriptor := self._descriptor).check_finished()
        dimensions, roles = dimensions_of(descriptor.shape), [*descriptor.roles.values()]
        self._keep(await asyncio.to_thread(Buffer, dimensions, roles, self._session.client))

    async def copy(self, given: ndk.NdkCopy) -> None:
        self.response.data = await asyncio.to_thread(copy, self._session, given)

    @property
    def _model(self) -> ModelBuilder:
        return self._session.find(self._request.handle, ModelBuilder)

    @property
    def _compilation(self) -> Compilation:
        return self._session.find(self._request.handle, Compilation)

    @property
    def _descriptor(self) -> MemoryBuilder:
        return self._session.find(self._request.handle, MemoryBuilder)

    def _keep(self, made: object) -> None:
        self.response.handle = self._driver.sessions.add(self._session, made)

    async def _apply(self, rule: Callable[..., Any], *arguments: object) -> Any:
        if self._request.ByteSize() <= _QUICK_BYTES:
            return rule(*arguments)
        return await asyncio.to_thread(rule, *arguments)

    async def _packed(self, model: ModelBuilder) -> pb.Model:
        with budget.charging(budget.Account(client=self._session.client)):
            return await asyncio.to_thread(lambda: pb.Model(operation_list=operation_list(model)))
