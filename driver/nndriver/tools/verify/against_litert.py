"""Holds a .tflite model's outputs against LiteRT's on the same file. See docs/numerics.md.

The reference shares the importer and the lowering with every backend, and so their faults too.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import TypeVar

import numpy as np

from nndriver.formats.model import Model, TfliteSource
from nndriver.model.subgraph import Operand, Operation, Subgraph
from nndriver.model.types import Array
from nndriver.tools.verify import decisions
from nndriver.tools.verify.against_reference import FLOAT16_ERROR, FLOAT32_ERROR
from nndriver.tools.verify.litert_process import KERNEL_SETS, LiteRTProcess, NoAnswer

_STEPS, _STEPS_IN_RANGE = 3, 255
_ROUNDED_DATA_ERROR = 0.25
_TIPPED_SHARE = 0.05
_UNRELATED = 0.9  # In relative L2. An output that was never written is at 1 or more.

_Result = TypeVar("_Result")
_Outputs = dict[int, Array]


@dataclass(frozen=True)
class OutputCheck:
    """How far one output, or the four of box selection, are from LiteRT's."""

    outputs: tuple[int, ...]
    measure: str
    """One of: relative L2, steps, share of elements, score."""
    error: float
    bound: float
    kernels: str
    """The set of LiteRT's kernels that the error is measured from."""
    changes: tuple[str, ...]
    """Each change of the top class or of a detection, as a sentence."""

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


@dataclass(frozen=True)
class Comparison:
    checks: tuple[OutputCheck, ...]
    """Empty if LiteRT cannot run the file."""
    failures: dict[str, str]
    """For each set of kernels that gave no answer, the reason."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def relative_l2(actual: Array, expected: Array, least_norm: float = 1e-30) -> float:
    """Infinite unless the shapes, the infinities and the NaNs are the same."""
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return math.inf
    wanted = expected[finite].astype(np.result_type(expected, np.float64))
    with np.errstate(all="ignore"):
        gap, norm = (float(np.linalg.norm(each)) for each in (actual[finite] - wanted, wanted))
    return gap / max(norm, least_norm) if math.isfinite(gap) else math.inf


def _steps(actual: Array, expected: Array, step: float) -> float:
    gap = np.abs(actual.astype(np.float64) - expected).max(initial=0) / step
    return round(float(gap), 2) if np.isfinite(gap) else relative_l2(actual, expected)


def _share_of_elements(actual: Array, expected: Array) -> float:
    return float(np.count_nonzero(actual != expected) / max(expected.size, 1))


def compare_with_litert(
    model: Model, inputs: Sequence[Array], outputs: Sequence[Array], half: bool = False
) -> Comparison:
    """`outputs` are the driver's for `inputs`, from the model's initial state."""
    answers, failures = {}, {}
    with LiteRTProcess() as litert:
        for kernels in KERNEL_SETS:
            try:
                answers[kernels] = _run(litert, model, inputs, kernels)
            except NoAnswer as reason:
                failures[kernels] = str(reason)
    checks = _Judge(model, answers, half).checks(dict(enumerate(outputs))) if answers else ()
    return Comparison(tuple(checks), failures)


def _run(litert: LiteRTProcess, model: Model, inputs: Sequence[Array], kernels: str) -> _Outputs:
    source = model.source
    assert isinstance(source, TfliteSource)
    if source.signature is None:
        return dict(enumerate(litert.run(source.content, inputs, kernels)))
    named = {name: inputs[position] for name, position in model.input_names.items()}
    results = litert.run_signature(source.content, source.signature, named, kernels)
    return {position: results[name] for name, position in model.output_names.items()}


class _Judge:
    """Chooses each output's measure and bound, from the model and from LiteRT's answers."""

    def __init__(self, model: Model, answers: dict[str, _Outputs], half: bool) -> None:
        self._model, self._answers = model, answers
        subgraphs = (model.main, *model.referenced)
        computed = {x.type for each in subgraphs for x in each.operands if x.lifetime.is_computed}
        self._is_quantized = any(kind.is_quantized for kind in computed)
        self._is_exact = not self._is_quantized and all(x.dtype.kind not in "fc" for x in computed)
        self._float_error = FLOAT32_ERROR
        if half or any(kind.dtype == np.float16 for kind in computed):
            self._float_error = FLOAT16_ERROR * math.sqrt(max(len(model.main.operations), 1))
        if any(_rounds_data(each, op) for each in subgraphs for op in each.operations):
            self._float_error = max(self._float_error, _ROUNDED_DATA_ERROR)

    def checks(self, outputs: _Outputs) -> Iterator[OutputCheck]:
        answered = next(iter(self._answers.values()))
        left = {self._model.outputs[position]: position for position in sorted(answered)}
        for operation in self._model.main.operations:
            if operation.type == "TFLITE_DETECTION_POSTPROCESS" and {*operation.outputs} <= {*left}:
                yield self._check_detections(outputs, tuple(map(left.pop, operation.outputs)))
        for index, position in left.items():
            yield self._check_tensor(outputs[position], position, index)

    def _check_detections(self, outputs: _Outputs, positions: tuple[int, ...]) -> OutputCheck:
        ours, *theirs = (
            decisions.detections([each[position] for position in positions])
            for each in (outputs, *self._answers.values())
        )
        least = _STEPS / _STEPS_IN_RANGE if self._is_quantized else self._float_error
        return OutputCheck(
            positions,
            "score",
            decisions.score_difference(ours, theirs[0]),
            _bound(least, decisions.score_difference, theirs),
            next(iter(self._answers)),
            tuple(decisions.detection_changes(ours, theirs[0])),
        )

    def _check_tensor(self, actual: Array, position: int, index: int) -> OutputCheck:
        operand = self._model.main.operands[index]
        answers = _related({name: x[position] for name, x in self._answers.items()}, operand)
        kernels, expected = next(iter(answers.items()))
        measure, distance, least = self._measure(index, expected)
        is_alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        is_scores = operand.type.is_quantized or expected.dtype.kind == "f"
        return OutputCheck(
            (position,),
            measure,
            distance(actual, expected) if is_alike else math.inf,
            _bound(least, distance, list(answers.values())),
            kernels,
            tuple(decisions.top_class_changes(actual, expected) if is_scores else ()),
        )

    def _measure(
        self, index: int, expected: Array
    ) -> tuple[str, Callable[[Array, Array], float], float]:
        """The measure's name, its function, and its least bound."""
        main = self._model.main
        if main.operands[index].type.is_quantized:
            return "steps", partial(_steps, step=1), _STEPS
        if expected.dtype.kind not in "fc":
            return "share of elements", _share_of_elements, 0 if self._is_exact else _TIPPED_SHARE
        writer = next(each for each in main.operations if index in each.outputs)
        if writer.type == "DEQUANTIZE" and (step := main.operands[writer.inputs[0]].scale):
            return "steps", partial(_steps, step=step), _STEPS
        inherited = _STEPS / _STEPS_IN_RANGE if self._is_quantized else 0
        return "relative L2", relative_l2, max(self._float_error, inherited)


def _rounds_data(subgraph: Subgraph, operation: Operation) -> bool:
    """Whether LiteRT rounds the layer's float data to 8 bits, as in a dynamic-range model."""
    operands = [subgraph.operands[index] for index in operation.inputs]
    if operation.type == "WEIGHT_ONLY_FULLY_CONNECTED":
        return bool(operands[-1].value())
    return any(x.type.is_quantized for x in operands[1:]) and operands[0].type.dtype.kind == "f"


def _bound(
    least: float, distance: Callable[[_Result, _Result], float], answers: Sequence[_Result]
) -> float:
    gaps = (distance(second, first) for first, second in combinations(answers, 2))
    return max(least, 2 * max(filter(math.isfinite, gaps), default=0))


def _related(answers: dict[str, Array], operand: Operand) -> dict[str, Array]:
    """The largest group of answers that resemble each other. Garbage must not widen a bound."""

    def resembles(answer: Array, other: Array) -> bool:
        if answer.shape != other.shape or answer.dtype.kind not in "fciu":
            return answer.shape == other.shape
        zero = float(operand.zero_point)
        return relative_l2(answer - zero, other - zero) < _UNRELATED

    groups = [
        {name: x for name, x in answers.items() if resembles(x, centre)}
        for centre in answers.values()
    ]
    return max(groups, key=len)
