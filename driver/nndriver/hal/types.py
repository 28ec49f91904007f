"""The HAL's enums and parcelables, under the AIDL's names.

They check nothing, so that a test can hand any value to the driver.
"""

from dataclasses import dataclass, field
from enum import IntEnum

from nndriver.model import types
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.transport.memory import SharedMemory

Memory = SharedMemory

OperandType = IntEnum(  # type: ignore[misc]
    "OperandType", {kind.name: kind.code for kind in types.OperandType if not kind.is_extension}
)
OperationType = IntEnum("OperationType", HAL_OPERATION_CODES)  # type: ignore[misc]


class OperandLifeTime(IntEnum):
    TEMPORARY_VARIABLE = 0
    SUBGRAPH_INPUT = 1
    SUBGRAPH_OUTPUT = 2
    CONSTANT_COPY = 3
    CONSTANT_POOL = 4
    NO_VALUE = 5
    SUBGRAPH = 6


class FusedActivationFunc(IntEnum):
    NONE = 0
    RELU = 1
    RELU1 = 2
    RELU6 = 3


class ExecutionPreference(IntEnum):
    LOW_POWER = 0
    FAST_SINGLE_ANSWER = 1
    SUSTAINED_SPEED = 2


class Priority(IntEnum):
    LOW = 0
    MEDIUM = 1
    HIGH = 2


@dataclass
class DataLocation:
    poolIndex: int = 0
    offset: int = 0
    length: int = 0
    padding: int = 0


@dataclass
class SymmPerChannelQuantParams:
    scales: list[float]
    channelDim: int


@dataclass
class Operand:
    type: int
    dimensions: list[int] = field(default_factory=list)
    scale: float = 0.0
    zeroPoint: int = 0
    lifetime: int = OperandLifeTime.TEMPORARY_VARIABLE
    location: DataLocation = field(default_factory=DataLocation)
    """For a SUBGRAPH operand, `offset` is the index into `Model.referenced`."""
    extraParams: SymmPerChannelQuantParams | None = None


@dataclass
class Operation:
    type: int
    inputs: list[int]
    outputs: list[int]


@dataclass
class Subgraph:
    operands: list[Operand] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    inputIndexes: list[int] = field(default_factory=list)
    outputIndexes: list[int] = field(default_factory=list)


@dataclass
class ExtensionNameAndPrefix:
    name: str
    prefix: int


@dataclass
class Model:
    main: Subgraph
    referenced: list[Subgraph] = field(default_factory=list)
    operandValues: bytes = field(default=b"", repr=False)
    pools: list[Memory] = field(default_factory=list)
    relaxComputationFloat32toFloat16: bool = False
    extensionNameToPrefix: list[ExtensionNameAndPrefix] = field(default_factory=list)


@dataclass
class RequestArgument:
    hasNoValue: bool = False
    location: DataLocation = field(default_factory=DataLocation)
    dimensions: list[int] = field(default_factory=list)


RequestMemoryPool = Memory | int
"""An int is the token of a driver's buffer."""


@dataclass
class Request:
    inputs: list[RequestArgument]
    outputs: list[RequestArgument]
    pools: list[RequestMemoryPool]


@dataclass
class TokenValuePair:
    token: int
    value: bytes


@dataclass
class ExecutionConfig:
    measureTiming: bool = False
    loopTimeoutDurationNs: int = -1
    executionHints: list[TokenValuePair] = field(default_factory=list)
    extensionNameToPrefix: list[ExtensionNameAndPrefix] = field(default_factory=list)


@dataclass
class PrepareModelConfig:
    preference: int = ExecutionPreference.FAST_SINGLE_ANSWER
    priority: int = Priority.MEDIUM
    deadlineNs: int = -1
    modelCache: list[int] = field(default_factory=list)
    """File descriptors, like `dataCache`."""
    dataCache: list[int] = field(default_factory=list)
    cacheToken: bytes = bytes(32)
    compilationHints: list[TokenValuePair] = field(default_factory=list)
    extensionNameToPrefix: list[ExtensionNameAndPrefix] = field(default_factory=list)


@dataclass
class BufferDesc:
    dimensions: list[int] = field(default_factory=list)


@dataclass
class BufferRole:
    modelIndex: int
    ioIndex: int
    probability: float = 1.0


@dataclass(frozen=True)
class OutputShape:
    dimensions: list[int]
    isSufficient: bool


@dataclass(frozen=True)
class Timing:
    timeOnDeviceNs: int = -1
    timeInDriverNs: int = -1


@dataclass(frozen=True)
class ExecutionResult:
    outputSufficientSize: bool
    outputShapes: list[OutputShape]
    timing: Timing


@dataclass(frozen=True)
class PerformanceInfo:
    execTime: float
    powerUsage: float


@dataclass(frozen=True)
class OperandPerformance:
    type: int
    info: PerformanceInfo


@dataclass(frozen=True)
class Capabilities:
    relaxedFloat32toFloat16PerformanceScalar: PerformanceInfo
    relaxedFloat32toFloat16PerformanceTensor: PerformanceInfo
    operandPerformance: list[OperandPerformance]
    ifPerformance: PerformanceInfo
    whilePerformance: PerformanceInfo


@dataclass(frozen=True)
class ExtensionOperandTypeInformation:
    type: int
    isTensor: bool
    byteSize: int


@dataclass(frozen=True)
class Extension:
    name: str
    operandTypes: tuple[ExtensionOperandTypeInformation, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class NumberOfCacheFiles:
    numModelCache: int
    numDataCache: int
