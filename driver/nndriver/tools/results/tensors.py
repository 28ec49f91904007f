"""Outputs that are shown as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nndriver.model.types import Array, shape_text
from nndriver.tools.results.result import Result, plain


@dataclass(frozen=True)
class Tensors(Result):
    """As the model stores them."""

    outputs: Sequence[Array]

    def fields(self) -> dict[str, Any]:
        return {"values": [plain(each) for each in self.outputs]}

    def cells(self) -> dict[str, object]:
        return {
            f"output_{position}{list(index)}": value
            for position, each in enumerate(self.outputs)
            for index, value in zip(np.ndindex(each.shape), plain(each.ravel()), strict=True)
        }

    def summary(self) -> str:
        return "; ".join(f"{shape_text(each.shape)} {glimpse(each)}" for each in self.outputs)


@dataclass(frozen=True)
class Anomaly(Result):
    """How badly an autoencoder reproduces its input."""

    error: float

    def fields(self) -> dict[str, Any]:
        return {"mean_squared_error": plain(np.array(self.error))}

    def cells(self) -> dict[str, object]:
        return self.fields()

    def summary(self) -> str:
        return f"mean squared error {self.error:.4g}"


def glimpse(array: Array) -> str:
    return np.array2string(array.ravel(), threshold=8, precision=4, max_line_width=200)
