"""The contract between the driver and a backend. `nndriver.backend.contract` documents it."""

from nndriver.backend.context import RunLimits
from nndriver.backend.contract import (
    DEVICE_VARIABLE,
    DIVISION_BY_ZERO,
    INDEX_OUT_OF_RANGE,
    Backend,
    DeviceTensor,
    DeviceType,
    KernelTime,
    Progress,
    TuningLevel,
    Workload,
    illegal_value,
)

__all__ = [
    "DEVICE_VARIABLE",
    "DIVISION_BY_ZERO",
    "INDEX_OUT_OF_RANGE",
    "Backend",
    "DeviceTensor",
    "DeviceType",
    "KernelTime",
    "Progress",
    "RunLimits",
    "TuningLevel",
    "Workload",
    "illegal_value",
]
