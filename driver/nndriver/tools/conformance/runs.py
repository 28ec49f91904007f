"""The runs that Android makes of a case, and the verdict on each."""

import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from nndriver.engine.outputs import ShortOutputError
from nndriver.errors import DriverError, ErrorStatus, as_driver_error
from nndriver.formats.model import Model
from nndriver.formats.operation_list import parse_json_form
from nndriver.interface import Device, FallbackWarning, PreparedModel
from nndriver.model.types import Array, shape_text
from nndriver.tools.conformance.cases import Case
from nndriver.tools.conformance.example import UNSIGNED, Example
from nndriver.tools.conformance.rule import departure
from nndriver.tools.conformance.variants import Run

_STATIC_ONLY = {"IF", "WHILE", "RANK"}
_WITHOUT_TWIN = {"HASHTABLE_LOOKUP", "LSH_PROJECTION", "PAD_V2", "CAST", "QUANTIZED_16BIT_LSTM"}
_TIMEOUTS = (ErrorStatus.MISSED_DEADLINE_TRANSIENT, ErrorStatus.MISSED_DEADLINE_PERSISTENT)


class Outcome(StrEnum):
    PASSED = "passed"
    DECLINED = "declined"
    FAILED = "failed"


@dataclass(frozen=True)
class Result:
    """The outcome of one run of one case."""

    spec: str
    case: str
    run: Run
    outcome: Outcome
    reason: str
    seconds: float


def runs_of(case: Case, among: Collection[Run]) -> list[Run]:
    """The kinds of run, out of `among`, that apply to the case."""
    is_dynamic = not case.expects_failure and not case.operations & _STATIC_ONLY
    applies = {
        Run.STORED: True,
        Run.DYNAMIC_SHAPES: is_dynamic,
        Run.SHORT_BUFFER: is_dynamic and case.output_sizes[0] > 1,
        Run.SIGNED_TWIN: not case.expects_failure
        and len(case.document["main"]["operations"]) == 1
        and any(UNSIGNED in types and name not in _WITHOUT_TWIN for name, types in case.forms),
    }
    return [run for run in Run if run in among and applies[run]]


def check_case(device: Device, case: Case, among: Collection[Run] = tuple(Run)) -> list[Result]:
    """Makes each run of a case. It catches warnings, so only one thread may call it at a time."""
    with ExitStack() as prepared_models:
        runner = _CaseRunner(device, case, prepared_models)
        checks = {
            Run.STORED: runner.must_fail if case.expects_failure else runner.stored,
            Run.DYNAMIC_SHAPES: runner.dynamic_shapes,
            Run.SHORT_BUFFER: runner.short_buffer,
            Run.SIGNED_TWIN: runner.signed_twin,
        }
        results = []
        for run in runs_of(case, among):
            results.append(_run_check(case, run, checks[run]))
            if results[-1].outcome is Outcome.FAILED:
                runner.dynamic = None  # If it fell back, the next run must see that too.
        return results


class _Declined(Exception):
    pass


class _Failed(Exception):
    pass


def _run_check(case: Case, run: Run, check: Callable[[], None]) -> Result:
    start, outcome, reason = time.perf_counter(), Outcome.PASSED, ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        try:
            check()
        except _Declined as why:
            outcome, reason = Outcome.DECLINED, str(why)
        except _Failed as why:
            outcome, reason = Outcome.FAILED, str(why)
        except Exception as error:
            outcome, reason = Outcome.FAILED, _with_status(as_driver_error(error))
    for warning in caught:
        if warning.category is FallbackWarning:
            outcome, reason = Outcome.FAILED, f"supported, but it fell back: {warning.message}"
    return Result(case.spec, case.name, run, outcome, reason, time.perf_counter() - start)


def _with_status(error: DriverError) -> str:
    return f"{error.status.name}: {error.message}"


class _CaseRunner:
    """Has a method for each kind of run, which raises unless the run passes."""

    def __init__(self, device: Device, case: Case, prepared_models: ExitStack) -> None:
        self._device = device
        self._case = case
        self._prepared_models = prepared_models
        self.dynamic: PreparedModel | None = None
        """The model with unknown output shapes, which two runs share."""

    def stored(self) -> None:
        prepared = self._prepare(self._example.model())
        self._compare(self._example, self._execute(prepared, self._example))

    def must_fail(self) -> None:
        model, inputs = self._example.model(), self._example.inputs()
        is_endless = self._case.forms[0][0] == "WHILE"
        try:
            prepared = self._prepare(model)
        except DriverError as error:
            if error.status is ErrorStatus.INVALID_ARGUMENT and not is_endless:
                return
            raise
        try:
            prepared.execute(inputs)
        except DriverError as error:
            is_gone = error.status is ErrorStatus.DEVICE_UNAVAILABLE
            if is_gone or (is_endless and error.status not in _TIMEOUTS):
                raise
        else:
            raise _Failed("it ran, where it must give an error")

    def dynamic_shapes(self) -> None:
        self._compare(self._example, self._execute_dynamic(self._case.output_sizes))

    def short_buffer(self) -> None:
        first, *others = self._case.output_sizes
        try:
            self._execute_dynamic([first - 1, *others])
        except ShortOutputError as short:
            if short.sufficient != [False] + [True] * len(others):
                raise _Failed(f"only output 0 is short, but it says {short.sufficient}") from None
            if short.shapes != [shape for _, shape in self._case.outputs]:
                shapes = ", ".join(map(shape_text, short.shapes))
                raise _Failed(f"it reports the wrong shapes: {shapes}") from None
        else:
            raise _Failed("it ran, though output 0 had too little room")

    def signed_twin(self) -> None:
        twin = self._example.signed()
        model = twin.model()
        unsigned, signed = self._refusal(self._example.model()), self._refusal(model)
        if (unsigned is None) != (signed is None):
            taken = "signed" if unsigned else "unsigned"
            raise _Failed(f"only the {taken} form is supported: {unsigned or signed}")
        self._compare(twin, self._execute(self._prepare(model), twin))

    @cached_property
    def _example(self) -> Example:
        return Example(parse_json_form(self._case.document))

    def _refusal(self, model: Model) -> str | None:
        for answer in self._device.explain_support(model):
            if answer.backend is None:
                reasons = "; ".join(f"{name}: {why}" for name, why in answer.refusals.items())
                return f"{answer.type} ({reasons})"
        return None

    def _prepare(self, model: Model) -> PreparedModel:
        if refusal := self._refusal(model):
            raise _Declined(refusal)
        try:
            return self._prepared_models.enter_context(self._device.prepare(model))
        except DriverError as error:
            raise _Failed(f"supported, but it did not prepare: {_with_status(error)}") from None

    def _execute(self, prepared: PreparedModel, example: Example) -> list[Array]:
        return prepared.execute(example.inputs(), output_sizes=self._case.output_sizes)

    def _execute_dynamic(self, sizes: Sequence[int]) -> list[Array]:
        if self.dynamic is None:
            self.dynamic = self._prepare(self._example.model(unknown_output_shapes=True))
        try:
            return self.dynamic.execute(self._example.inputs(), output_sizes=sizes)
        except DriverError as error:
            if error.status is ErrorStatus.GENERAL_FAILURE:  # The HAL's way to do without them.
                raise _Declined(_with_status(error)) from None
            raise

    def _compare(self, example: Example, outputs: list[Array]) -> None:
        if found := departure(self._case, example, outputs):
            raise _Failed(found)
