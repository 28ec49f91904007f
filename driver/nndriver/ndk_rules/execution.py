"""ANeuralNetworksExecution, up to its start."""

from dataclasses import dataclass, replace

from nndriver.backend.context import MAX_LOOP_SECONDS
from nndriver.engine.buffers import Buffer, combined
from nndriver.errors import located, require
from nndriver.limits import HAL_TENSOR_BYTES
from nndriver.model.subgraph import Operand
from nndriver.model.types import Shape, fits, is_known
from nndriver.ndk_rules.compilation import CompilationBuilder, side
from nndriver.ndk_rules.operands import byte_size, dimensions_of
from nndriver.ndk_rules.results import require_state

LONGEST_LOOP_NS = int(MAX_LOOP_SECONDS * 1e9)


@dataclass(frozen=True)
class Argument:
    """An input or an output that has been set."""

    operand: Operand
    """With all that the call has said of its shape."""
    place: int | Buffer | None
    """A length in the app's memory, without padding. None is an omitted argument."""

    @property
    def dimensions(self) -> list[int]:
        return dimensions_of(self.operand.shape)


class ExecutionBuilder:
    """The settings of an execution. Whether it is running is for the caller to know."""

    def __init__(self, compilation: CompilationBuilder) -> None:
        compilation.check_finished()
        self._compilation = compilation
        self.arguments: dict[tuple[bool, int], Argument] = {}
        """By whether it is an input, and its index. They are in the order that they were set."""
        self.is_timed = self._is_reusable = self._allows_padding = self._has_started = False
        self.timeout_ns = 0
        """0 is no limit."""
        self.loop_timeout_ns: int | None = None

    def unset_operand(self, is_input: bool, index: int) -> Operand:
        self.check_open()
        operand = self._compilation.operand(is_input, index)
        is_unset = (is_input, index) not in self.arguments
        require_state(is_unset, f"{side(is_input)} {index} is already set")
        return operand

    def set_argument(
        self, is_input: bool, index: int, shape: Shape | None, place: int | Buffer | None
    ) -> None:
        """Without `shape` it has the model's. A length as `place` may include padding."""
        operand = self.unset_operand(is_input, index)
        with located(f"{side(is_input)} {index}"):
            if shape is not None:
                stated, given = dimensions_of(operand.shape), dimensions_of(shape)
                message = f"dimensions {given} do not fit the model's {stated}"
                require(fits(shape, operand.shape), message)
                operand = replace(operand, shape=shape)
            is_complete = is_known(operand.shape) or not is_input or place is None
            require(is_complete, "its dimensions are not fully known")
            if isinstance(place, Buffer):
                operand = replace(operand, shape=combined(operand.shape, place.shape))
            elif place is not None:
                place = self._without_padding(place, byte_size(operand))
        self.arguments[is_input, index] = Argument(operand, place)

    def set_reusable(self, reusable: bool) -> None:
        self.check_open()
        self._is_reusable = reusable

    def allow_padding(self, allow: bool) -> None:
        self.check_open()
        require_state(not self.arguments, "an input or an output is already set")
        self._allows_padding = allow

    def set_measure_timing(self, measure: bool) -> None:
        self._compilation.check_one_device("timing")
        self.check_open()
        self.is_timed = measure

    def set_timeout(self, duration: int) -> None:
        duration = self._compilation.checked_timeout(duration)
        self.check_open()
        self.timeout_ns = duration

    def set_loop_timeout(self, duration: int) -> None:
        self.check_open()
        require(duration >= 0, "a duration cannot be negative")
        self.loop_timeout_ns = min(duration, LONGEST_LOOP_NS)

    def check_open(self) -> None:
        require_state(not self._has_started, "the execution has started")

    def start(self, is_fenced: bool = False, has_duration: bool = False) -> None:
        """A fenced start has dependencies, and maybe a duration that is counted from their end."""
        require_state(self._is_reusable or not self._has_started, "the execution is not reusable")
        if not self._has_started:
            self._check_all_set(True, len(self._compilation.inputs))
            self._check_all_set(False, len(self._compilation.outputs))
        if has_duration:
            self._compilation.check_one_device("a timeout")
        if is_fenced:  # A fence can report no shapes.
            for (_, index), each in self.arguments.items():
                is_complete = each.place is None or is_known(each.operand.shape)
                require(is_complete, f"output {index}: its dimensions are not fully known")
        self._has_started = True

    def _check_all_set(self, is_input: bool, count: int) -> None:
        for index in range(count):
            require((is_input, index) in self.arguments, f"{side(is_input)} {index} is not set")

    def _without_padding(self, length: int, wanted: int | None) -> int:
        require(length <= HAL_TENSOR_BYTES, f"{length} bytes are over the HAL's 4 GiB")
        if wanted is None:
            return length
        is_enough = length >= wanted if self._allows_padding else length == wanted
        require(is_enough, f"it takes {wanted} bytes, not {length}")
        return wanted
