"""The variables of one stream of runs."""

import threading

from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX
from nndriver.runtime.backend import DeviceTensor
from nndriver.runtime.resident import Resident


class VariableStore:
    """Values by name. A variable that is absent has its model's initial value."""

    def __init__(self) -> None:
        self.values: dict[str, Resident] = {}
        self.spares: dict[str, DeviceTensor] = {}
        """For each variable on a device, where the next run writes it, in case that run fails."""
        self.uses_device = False
        self.lock = threading.Lock()
        """Held for a whole run, so that a stream's runs follow one another."""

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
