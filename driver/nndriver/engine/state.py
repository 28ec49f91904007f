"""The variables of one stream of runs."""

import math
import threading
from collections.abc import Hashable, Iterable

from nndriver.backend.contract import DeviceTensor
from nndriver.backend.residency import Resident
from nndriver.budget import Charge
from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX


class VariableStore:
    """Values by name. A variable that is absent has its model's initial value."""

    def __init__(self) -> None:
        self.values: dict[str, Resident] = {}
        self.spares: dict[str, DeviceTensor] = {}
        """For each variable on a device, where the next run writes it, in case that run fails."""
        self.uses_device = False
        self.lock = threading.Lock()
        """Held for a whole run, so that a stream's runs follow one another."""
        self.charged_for: Hashable = None
        """The same for runs that leave variables of the same size."""
        self._charge: Charge | None = None

    def charge(self, coming: Iterable[tuple[str, Resident]], key: Hashable) -> None:
        """For these values and the others that it has. One on a device also has a spare."""
        size = sum(
            math.prod(each.shape) * each.dtype.itemsize * (1 + isinstance(each, DeviceTensor))
            for each in (self.values | dict(coming)).values()
        )
        self._charge = self._charge or Charge()  # Only a run tells whose stream this is.
        self._charge.resize(size, "the variables of a stream")
        self.charged_for = key

    def replace(self, name: str, value: Resident) -> None:
        old, self.values[name] = self.values.get(name), value
        if isinstance(old, DeviceTensor):
            self.spares[name] = old
        else:
            self.spares.pop(name, None)

    def reset(self, keep_resources: bool) -> None:
        with self.lock:
            self.values = {
                name: value
                for name, value in self.values.items()
                if keep_resources and not name.startswith(VARIABLE_TENSOR_PREFIX)
            }
