"""The variables of one stream of runs."""

import threading

from nndriver.model.subgraph import VARIABLE_TENSOR_PREFIX
from nndriver.model.types import Array


class VariableStore:
    """Values by name. A variable that is absent has its model's initial value."""

    def __init__(self) -> None:
        self.values: dict[str, Array] = {}
        self.lock = threading.Lock()
        """Held for a whole run, so that a stream's runs follow one another."""

    def reset(self, keep_resources: bool) -> None:
        with self.lock:
            self.values = {
                name: value
                for name, value in self.values.items()
                if keep_resources and not name.startswith(VARIABLE_TENSOR_PREFIX)
            }
