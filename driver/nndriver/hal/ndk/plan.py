"""Gives each operation to a device, and cuts the model into one step for each run of them."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from nndriver.compiler.partition import partition
from nndriver.errors import DriverError, ErrorStatus, invalid
from nndriver.hal import types
from nndriver.hal.ndk.cpu import CpuModel
from nndriver.hal.ndk.devices import CPU, Device, Prepared
from nndriver.hal.ndk.model import Model
from nndriver.hal.types import ExecutionPreference, OperandType, OperationType
from nndriver.interface import FallbackWarning
from nndriver.model.subgraph import Subgraph
from nndriver.model.types import Lifetime

_MISSED = (ErrorStatus.MISSED_DEADLINE_TRANSIENT, ErrorStatus.MISSED_DEADLINE_PERSISTENT)


@dataclass(eq=False)
class Step:
    device: Device
    positions: list[int]
    """Of its operations in the whole model, like the operands in `inputs` and `outputs`."""
    inputs: list[int]
    outputs: list[int]
    model: types.Model
    prepared: Prepared | None = None
    """None leaves the step to the CPU."""

    @cached_property
    def on_cpu(self) -> CpuModel:
        return CpuModel(self.model)

    def leave_to_cpu(self) -> None:
        self.device, self.prepared = CPU, None


def cpu_may_mend(error: DriverError) -> bool:
    """A run that was out of time would only be later still."""
    return error.status not in _MISSED


def warn_of_fallback(device: Device, error: DriverError) -> None:
    message = f"{device.getName()} failed with {error.status.name} ({error}), and is passed over"
    warnings.warn(message, FallbackWarning, stacklevel=2)


def plan(model: Model, devices: Sequence[Device], preference: int, may_skip: bool) -> list[Step]:
    """With `may_skip`, a device that fails to answer takes nothing."""
    whole, answers = model._whole, {}
    for device in devices:
        try:
            answers[device] = device._supported(whole)
        except DriverError as error:
            if not may_skip or device is CPU:
                raise
            warn_of_fallback(device, error)

    valid, chosen = model._valid, []
    for position, operation in enumerate(whole.main.operations):
        costs = {
            device: _cost(device._capabilities, whole, operation, preference)
            for device, supported in answers.items()
            if supported[position]
        }
        if not costs:
            raise invalid(f"no device takes {valid.subgraph.describe_operation(position)}")
        chosen.append(min(costs, key=costs.__getitem__))

    labels = [str(devices.index(device)) for device in chosen]
    parts = partition(valid, labels, range(len(chosen)), known=())
    # The driver's own parts are also cut where no device changes.
    return [
        _step(model, devices[int(label)], sorted(p for part in run for p in part.operations))
        for label, run in groupby(parts, lambda part: part.backend)
    ]


def _cost(
    capabilities: types.Capabilities,
    model: types.Model,
    operation: types.Operation,
    preference: int,
) -> float:
    """By the type of the operation's first input, as on Android."""
    figures = {each.type: each.info for each in capabilities.operandPerformance}
    if model.relaxComputationFloat32toFloat16:
        figures[OperandType["FLOAT32"]] = capabilities.relaxedFloat32toFloat16PerformanceScalar
        figures[OperandType["TENSOR_FLOAT32"]] = (
            capabilities.relaxedFloat32toFloat16PerformanceTensor
        )
    control = {"IF": capabilities.ifPerformance, "WHILE": capabilities.whilePerformance}
    info = control.get(OperationType(operation.type).name) or figures.get(
        model.main.operands[operation.inputs[0]].type
    )
    if info is None:
        return math.inf
    return info.powerUsage if preference == ExecutionPreference.LOW_POWER else info.execTime


def _step(model: Model, device: Device, positions: list[int]) -> Step:
    graph = model._builder.subgraph
    if len(positions) == len(graph.operations):
        return Step(device, positions, [*graph.inputs], [*graph.outputs], model._whole)
    members = set(positions)
    operations = [graph.operations[position] for position in positions]
    others = (each for position, each in enumerate(graph.operations) if position not in members)
    wanted = {*graph.outputs, *(index for each in others for index in each.inputs)}
    read = dict.fromkeys(index for each in operations for index in each.inputs)
    written = dict.fromkeys(index for each in operations for index in each.outputs)
    inputs = [
        index
        for index in read
        if index not in written and graph.operands[index].lifetime is Lifetime.TEMPORARY_VARIABLE
    ]
    # A model needs an output, even if nobody reads it.
    outputs = [index for index in written if index in wanted] or [*operations[-1].outputs]
    part = Subgraph(graph.operands, tuple(operations), tuple(inputs), tuple(outputs))
    return Step(device, positions, inputs, outputs, model._part(part, read | written))
