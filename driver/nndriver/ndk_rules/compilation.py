"""ANeuralNetworksCompilation."""

from collections.abc import Hashable, Sequence

from nndriver.budget import OBJECT_BYTES
from nndriver.errors import require
from nndriver.interface import Preference, Priority
from nndriver.model.subgraph import Operand
from nndriver.ndk_rules.builder import Builder
from nndriver.ndk_rules.model import ModelBuilder
from nndriver.transport.hal_cache import check_token

LONGEST_NS = 2**63 - 1


def check_device_list(devices: Sequence[Hashable]) -> None:
    require(devices, "the list of devices is empty")
    require(len(set(devices)) == len(devices), "a device is listed twice")


class CompilationBuilder(Builder):
    """The settings of a compilation. The caller compiles."""

    def __init__(self, model: ModelBuilder, devices: Sequence[Hashable] | None) -> None:
        super().__init__("compilation", model._client)
        if devices is not None:
            check_device_list(devices)
        model.check_finished()
        self._count((len(model.inputs) + len(model.outputs)) * OBJECT_BYTES)
        self._has_one_device = len(devices or ()) == 1
        self.inputs = [model.operands[index] for index in model.inputs]
        self.outputs = [model.operands[index] for index in model.outputs]
        self.preference, self.priority = Preference.FAST_SINGLE_ANSWER, Priority.MEDIUM
        self.timeout_ns = 0
        """0 is no limit."""

    def set_preference(self, preference: int) -> None:
        self.check_open()
        require(preference in tuple(Preference), f"unknown preference {preference!r}")
        self.preference = Preference(preference)

    def set_priority(self, priority: int) -> None:
        self.check_open()
        require(priority in tuple(Priority), f"unknown priority {priority!r}")
        self.priority = Priority(priority)

    def set_timeout(self, duration: int) -> None:
        self.check_open()
        self.timeout_ns = self.checked_timeout(duration)

    def check_caching(self, token: bytes) -> None:
        self.check_open()
        check_token(token)

    def operand(self, is_input: bool, index: int) -> Operand:
        self.check_finished()
        operands = self.inputs if is_input else self.outputs
        require(0 <= index < len(operands), f"{side(is_input)} {index} does not exist")
        return operands[index]

    def check_one_device(self, feature: str) -> None:
        require(self._has_one_device, f"{feature} needs a compilation for one device")

    def checked_timeout(self, duration: int) -> int:
        self.check_one_device("a timeout")
        require(duration >= 0, "a duration cannot be negative")
        return min(duration, LONGEST_NS)


def side(is_input: bool) -> str:
    return "input" if is_input else "output"
