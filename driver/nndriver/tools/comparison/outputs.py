"""Sums up how two models' outputs and results differ, over many items."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nndriver.decoding.values import dequantized
from nndriver.formats.model import Model
from nndriver.interface import PreparedModel, TensorInfo
from nndriver.model.types import Array
from nndriver.tools.results.outcome import Outcome

_LEAST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 3, 50, 1.0


@dataclass
class Difference:
    """Between two series of real tensors, of which the first counts as right."""

    squared: float = 0.0
    first_squared: float = 0.0
    second_squared: float = 0.0
    largest: float = 0.0

    def add(self, first: Array, second: Array) -> None:
        is_shared = (first == second) | (np.isnan(first) & np.isnan(second))
        is_kept = np.isfinite(first) | ~is_shared  # Equal infinities are no difference.
        first, second = first[is_kept], second[is_kept]
        with np.errstate(all="ignore"):
            gap = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
            self.squared += float(np.square(gap).sum())
            self.first_squared += float(np.square(first).sum())
            self.second_squared += float(np.square(second).sum())
        self.largest = max(self.largest, float(gap.max(initial=0)))

    @property
    def relative(self) -> float:
        """In the L2 norm."""
        if not self.squared:
            return 0.0
        is_defined = self.first_squared and math.isfinite(self.squared)
        return math.sqrt(self.squared / self.first_squared) if is_defined else math.inf

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.first_squared * self.second_squared)
        product = (self.first_squared + self.second_squared - self.squared) / 2
        return product / norms if norms else float(not self.squared)


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def paired_outputs(models: Sequence[Model], outputs: Sequence[list[Array]]) -> dict[int, int]:
    """By name in the signature, or else by shape and order: a converter may reorder them."""
    first, second = ([each.shape for each in arrays] for arrays in outputs)
    names = models[1].output_names
    pairs = {at: names[name] for name, at in models[0].output_names.items() if name in names}
    pairs = {a: b for a, b in pairs.items() if first[a] == second[b]}
    for a, shape in enumerate(first):
        alike = (b for b, each in enumerate(second) if each == shape and b not in pairs.values())
        if a not in pairs and (b := next(alike, None)) is not None:
            pairs[a] = b
    kinds = ((a, b, outputs[0][a].dtype.kind + outputs[1][b].dtype.kind) for a, b in pairs.items())
    return {a: b for a, b, both in sorted(kinds) if {*both} <= {*"fiub"}}


class Agreement:
    def __init__(self, pairs: dict[int, int], infos: Sequence[Sequence[TensorInfo]]) -> None:
        self._pairs, self._infos = pairs, infos
        self._differences = {position: Difference() for position in pairs}
        self._measures = defaultdict[str, list[float]](list)
        self._disagreements: list[dict[str, Any]] = []
        self.item_errors: list[float] = []

    def add(self, first: Outcome, second: Outcome) -> None:
        of_item = Difference()
        for a, b in self._pairs.items():
            expected = dequantized(first.outputs[a], self._infos[0][a], np.float64)
            actual = dequantized(second.outputs[b], self._infos[1][b], np.float64)
            if expected.shape != actual.shape:  # The data decides it, and the models disagree.
                expected, actual = np.zeros(1), np.full(1, np.inf)
            self._differences[a].add(expected, actual)
            of_item.add(expected, actual)
        self.item_errors.append(of_item.relative)
        if type(first.result) is type(second.result):
            measures = first.result.agreement(second.result)
            for name, value in measures.items():
                self._measures[name].append(value)
            if min(measures.get(each, 1) for each in ("same_top_class", "same_boxes")) < 1:
                summaries = {"a": first.result.summary(), "b": second.result.summary()}
                self._disagreements.append(first.place() | summaries)

    def report(self) -> dict[str, Any]:
        return {
            "items": len(self.item_errors),
            "agreement": {x: finite(statistics.fmean(y)) for x, y in self._measures.items()},
            "outputs": [
                {
                    "a": position,
                    "b": self._pairs[position],
                    "name": self._infos[0][position].name,
                    "relative_error": finite(each.relative),
                    "largest_difference": finite(each.largest),
                    "cosine": finite(each.cosine),
                }
                for position, each in self._differences.items()
            ],
            "disagreements": self._disagreements,
        }


def median_milliseconds(runs: Sequence[tuple[PreparedModel, list[Array]]]) -> list[float]:
    """The models take turns, so that a busy moment costs each alike."""
    times: list[list[float]] = [[] for _ in runs]
    end = time.perf_counter() + _TIMING_SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > end:
            break
        for (prepared, inputs), its in zip(runs, times, strict=True):
            prepared.execute(inputs)  # The other model's threads and data must first give way.
            start = time.perf_counter()
            prepared.execute(inputs)
            its.append((time.perf_counter() - start) * 1e3)
    return [statistics.median(each) for each in times]
