"""The variables that one stream carries from run to run."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from nndriver.backend.contract import DeviceTensor
from nndriver.backend.residency import Resident, device_tensor, stays_on_device
from nndriver.budget import Account, Charge
from nndriver.compiler.context import RunContext
from nndriver.compiler.executable import Executable, variable_inputs
from nndriver.engine.outputs import check_room
from nndriver.errors import DriverError, ErrorStatus, OverLimit
from nndriver.forking import new_lock
from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX
from nndriver.model.types import Array, Shape

_SUBJECT = "the variables of a stream"


class StreamState:
    """Values by name. A variable that is absent has its model's initial value.

    A large one lies on the device. If a run's last workload writes it, that updates it in place.
    Otherwise a later step could still fail, so the new value goes to a spare, and the two swap.
    """

    def __init__(self, client: Hashable = None) -> None:
        self._values: dict[str, Resident] = {}
        self._spares: dict[str, DeviceTensor] = {}
        self._undefined: set[str] = set()
        """The variables that a run has begun to overwrite, and has not finished."""
        self._uses_device = False
        self._lock = new_lock()
        self._account = Account(client=client)
        self._host_charge = Charge(account=self._account)

    def step(
        self,
        executable: Executable,
        inputs: Sequence[Array | None],
        context: RunContext,
        output_sizes: Sequence[int] | None,
    ) -> list[Array]:
        """Runs the model from these variables. A run that is refused leaves them as they were."""
        model, count = executable.model, len(executable.outputs)
        with self._lock:
            if self._undefined:
                raise DriverError(
                    ErrorStatus.GENERAL_FAILURE,
                    "the stream has ended: the device failed, or a run was interrupted, while its "
                    "variables were being updated. reset() starts it again",
                )
            given = [*inputs, *variable_inputs(model, executable.initial_variables | self._values)]
            written = (model.main.operands[index] for index in model.main.outputs[count:])
            self._uses_device |= any(
                stays_on_device(each.type.dtype, each.shape or each.default_shape)
                for each in written
            )
            room = partial(self._room, executable) if self._uses_device else None
            in_place = partial(self._in_place, executable, output_sizes)
            try:
                results = executable.runner.run(given, context, room, in_place)
            except DriverError as error:
                if isinstance(error, OverLimit) or error.status is ErrorStatus.INVALID_ARGUMENT:
                    self._undefined = set()  # A workload refuses a run before it overwrites any.
                raise
            self._keep(self._accept(executable, output_sizes, results))
        return results[:count]

    def reset(self, keep_resources: bool) -> None:
        with self._lock:
            self._values = {
                name: value
                for name, value in self._values.items()
                if keep_resources and not name.startswith(VARIABLE_TENSOR_PREFIX)
            }
            self._undefined &= self._values.keys()

    def _room(self, executable: Executable, position: int, shape: Shape) -> DeviceTensor | None:
        """For an output that is a large variable, a tensor other than the one that it has."""
        model, number = executable.model, position - len(executable.outputs)
        dtype = model.main.operands[model.main.outputs[position]].type.dtype
        if number < 0 or not stays_on_device(dtype, shape):
            return None
        spare = self._spares.get(model.variables.written[number])
        if spare is not None and (spare.dtype, spare.shape) == (dtype, shape):
            return spare
        charge = Charge(math.prod(shape) * dtype.itemsize, _SUBJECT, self._account)
        tensor = device_tensor(executable.backends_in_use(), dtype, shape)
        if tensor is not None:
            charge.tie_to(tensor)
        return tensor

    def _in_place(
        self,
        executable: Executable,
        output_sizes: Sequence[int] | None,
        outputs: Sequence[Resident],
        coming: Collection[int],
    ) -> dict[int, DeviceTensor | None]:
        """The targets of the last workload. Whatever could refuse its results does so now."""
        names = dict(enumerate(executable.model.variables.written, len(executable.outputs)))
        overwritten = {
            position: held
            for position in names.keys() & coming
            if isinstance(held := self._values.get(names[position]), DeviceTensor)
            and (held.dtype, held.shape) == (outputs[position].dtype, outputs[position].shape)
        }
        targets = {
            at: overwritten.get(at) or self._room(executable, at, outputs[at].shape)
            for at in coming
        }
        foreseen = [targets.get(position) or each for position, each in enumerate(outputs)]
        self._accept(executable, output_sizes, foreseen)
        self._undefined = {names[position] for position in overwritten}
        return targets

    def _accept(
        self, executable: Executable, output_sizes: Sequence[int] | None, results: Sequence[Any]
    ) -> dict[str, Resident]:
        """The new values among the results, if there is room for everything."""
        count = len(executable.outputs)
        if output_sizes is not None:
            check_room(results[:count], output_sizes)
        changed = dict(zip(executable.model.variables.written, results[count:], strict=True))
        values = (self._values | changed).values()
        size = sum(each.nbytes for each in values if not isinstance(each, DeviceTensor))
        self._host_charge.resize(size, _SUBJECT)
        return changed

    def _keep(self, changed: Mapping[str, Resident]) -> None:
        values, spares = {**self._values, **changed}, self._spares.copy()
        for name, new in changed.items():
            old = self._values.get(name)
            if isinstance(old, DeviceTensor) and old is not new:
                spares[name] = old
            else:
                spares.pop(name, None)
        self._values, self._spares, self._undefined = values, spares, set()
