"""The runtime that Android's apps see, in the shape of NeuralNetworks.h. See docs/hal.md."""

from nndriver.hal.ndk.compilation import Compilation
from nndriver.hal.ndk.devices import Device, getDevices
from nndriver.hal.ndk.execution import Burst, DurationCode, Execution
from nndriver.hal.ndk.model import Model
from nndriver.ndk_rules.results import NeuralNetworksError, ResultCode

__all__ = [
    "Burst",
    "Compilation",
    "Device",
    "DurationCode",
    "Execution",
    "Model",
    "NeuralNetworksError",
    "ResultCode",
    "getDevices",
]
