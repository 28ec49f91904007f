"""One item of the input, with what the model made of it."""

from dataclasses import dataclass
from typing import Any

from nndriver.model.types import Array
from nndriver.tools.inputs.samples import Sample
from nndriver.tools.results.result import Result


@dataclass(frozen=True)
class Outcome:
    sample: Sample
    outputs: list[Array]
    result: Result

    def place(self) -> dict[str, Any]:
        """Which item of the input it is."""
        sample = self.sample
        place: dict[str, Any] = {"file": sample.name}
        if sample.part is not None and (sample.time is None or sample.view):
            place["row" if sample.time is None else "frame"] = sample.part
        return place | ({} if sample.time is None else {"time": round(sample.time, 4)})

    def record(self) -> dict[str, Any]:
        view = self.sample.view
        size = dict(zip(("width", "height"), view.size, strict=True)) if view else {}
        return self.place() | size | self.result.fields()
