"""The variables that one stream carries from run to run."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from nndriver.backend.contract import DeviceTensor
from nndriver.backend.residency import Resident, device_tensor
from nndriver.budget import Account, Charge
from nndriver.compiler.context import RunContext
from nndriver.compiler.executable import Executable, variable_inputs
from nndriver.engine.outputs import check_room
from nndriver.forking import new_lock
from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX, Operand
from nndriver.model.types import Array, Shape, is_known

DEVICE_VARIABLE_BYTES = 2**16
"""A smaller variable costs more in copies of its own than in travelling with the other tensors."""


class StreamState:
    """Values by name. A variable that is absent has its model's initial value."""

    def __init__(self, client: Hashable = None) -> None:
        self._values: dict[str, Resident] = {}
        self._spares: dict[str, DeviceTensor] = {}
        """For each variable on a device, where the next run writes it, in case that run fails."""
        self._uses_device = False
        self._lock = new_lock()
        self._charge = Charge(account=Account(client=client))

    def step(
        self,
        executable: Executable,
        inputs: Sequence[Array | None],
        context: RunContext,
        output_sizes: Sequence[int] | None,
    ) -> list[Array]:
        """Runs the model from these variables. A run that fails leaves them as they were."""
        model, count = executable.model, len(executable.outputs)
        with self._lock:
            given = variable_inputs(model, executable.initial_variables | self._values)
            written = [model.main.operands[index] for index in model.main.outputs[count:]]
            self._uses_device |= any(_is_large(x, x.shape or x.default_shape) for x in written)
            room = partial(self._room, executable) if self._uses_device else None
            results = executable.runner.run([*inputs, *given], context, room)
            if output_sizes is not None:
                check_room(results[:count], output_sizes)
            self._keep(dict(zip(model.variables.written, results[count:], strict=True)))
        return results[:count]

    def reset(self, keep_resources: bool) -> None:
        with self._lock:
            self._values = {
                name: value
                for name, value in self._values.items()
                if keep_resources and not name.startswith(VARIABLE_TENSOR_PREFIX)
            }

    def _room(self, executable: Executable, position: int, shape: Shape) -> DeviceTensor | None:
        model, number = executable.model, position - len(executable.outputs)
        operand = model.main.operands[model.main.outputs[position]]
        if number < 0 or not _is_large(operand, shape):
            return None
        spare = self._spares.get(model.variables.written[number])
        if spare is not None and (spare.dtype, spare.shape) == (operand.type.dtype, shape):
            return spare
        return device_tensor(executable.backends_in_use(), operand.type.dtype, shape)

    def _keep(self, changed: dict[str, Any]) -> None:
        values = self._values | changed
        size = sum(
            math.prod(each.shape) * each.dtype.itemsize * (1 + isinstance(each, DeviceTensor))
            for each in values.values()
        )
        self._charge.resize(size, "the variables of a stream")
        for name in changed:
            if isinstance(old := self._values.get(name), DeviceTensor):
                self._spares[name] = old
            else:
                self._spares.pop(name, None)
        self._values = values


def _is_large(operand: Operand, shape: Shape | None) -> bool:
    itemsize = operand.type.dtype.itemsize
    return is_known(shape) and math.prod(shape) * itemsize >= DEVICE_VARIABLE_BYTES
