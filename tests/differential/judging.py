"""Runs a drawn graph on a device, and finds the step to blame for a difference or a refusal."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

import nndriver
from nndriver.model.operation_types import OPAQUE_PREFIX
from nndriver.tools.verify.litert_process import NoAnswer
from tests.differential.agreement import disagreement, magnitude
from tests.differential.composing import Composer
from tests.differential.exceptions import DEPARTURES
from tests.differential.files import to_bytes
from tests.differential.graphs import Graph, Step

SAME, DRIFT, EXCEPTION = "same", "each step is the same", "listed exception"
OPAQUE, REFUSED = "opaque", "refused"
DIFFERENT, UNCLEAR = "FAULT: silent difference", "FAULT: unclear error"
_FASTER_KERNELS = "The litert backend gives what LiteRT gives with its faster kernels."
INEXACT = "FAULT: not bit for bit"
_WORST_FIRST = (DIFFERENT, INEXACT, UNCLEAR, REFUSED, OPAQUE, EXCEPTION, DRIFT, SAME)


@dataclass(frozen=True)
class Verdict:
    outcome: str
    subject: str = ""
    """The operator and its types, or the exception."""
    detail: str = ""
    step: Step | None = None
    outputs: list | None = None

    @property
    def is_fault(self):
        return self.outcome in (DIFFERENT, INEXACT, UNCLEAR)


def _is_integer(steps):
    return all(x.kind.dtype.kind in "biu" for step in steps for x in step.given + step.outputs)


class Judge:
    def __init__(self, device, litert, only=""):
        self._reference = nndriver.open("reference")
        self._device, self._litert, self._composer = device, litert, Composer(litert, only)

    def verdict(self, seed, number):
        verdict = self._verdict(f"{seed} {number}")
        if verdict.is_fault:  # An earlier graph may have damaged LiteRT's memory.
            self._litert.stop()
            return self._verdict(f"{seed} {number}")
        return verdict

    def _verdict(self, seed):
        """The whole graph is held against what LiteRT gave step by step."""
        steps, graph, content = self._composer.draw(seed)
        whole = self._compare(graph, content, steps)
        if whole.outcome in (SAME, OPAQUE, EXCEPTION, INEXACT):
            return whole
        is_plain = not graph.states_shapes and graph.free_axis is None
        if is_plain and graph.steps == steps[:1]:
            return self._excused(whole)
        verdicts = [self._excused(self._alone(step)) for step in steps]
        worst = min(verdicts, key=lambda each: _WORST_FIRST.index(each.outcome))
        if worst.is_fault or whole.outcome == worst.outcome:
            return worst
        subject, parts = f"{graph.steps[-1].name} as a whole", "; ".join(map(str, steps))
        if whole.outcome == REFUSED and worst.outcome == EXCEPTION:
            return worst  # The later steps were drawn for a shape that only LiteRT gives.
        if whole.outputs is None:
            return Verdict(whole.outcome, subject, f"{whole.detail}, in {parts}")
        if why := self._unlike_its_steps(steps, content, whole.outputs):
            return Verdict(DIFFERENT, subject, f"{why} from {parts}")
        return worst if worst.outcome == EXCEPTION else Verdict(DRIFT)

    def _compare(self, graph, content, steps, apart=False):
        step, opaque = steps[0], set()
        try:
            model = nndriver.Model.from_tflite(content)
            model = replace(model, whole_file=None) if apart else model
            types = {x.type for each in (model.main, *model.referenced) for x in each.operations}
            opaque = {x.removeprefix(OPAQUE_PREFIX) for x in types if x.startswith(OPAQUE_PREFIX)}
            step = next((each for each in steps if each.name in opaque), step)
            with warnings.catch_warnings(action="error", category=nndriver.FallbackWarning):
                prepared = self._device.prepare(model)
                outputs = prepared.execute(graph.arrays)
        except nndriver.DriverError as error:
            is_unclear = error.status is nndriver.ErrorStatus.GENERAL_FAILURE
            is_unclear &= "Error: " in error.message or "Warning: " in error.message
            outcome = UNCLEAR if is_unclear else OPAQUE if opaque else REFUSED
            is_whole = "MODEL" in opaque and graph.steps != [step]
            return Verdict(outcome, "a whole file" if is_whole else str(step), error.message, step)
        expected = [each.value for each in graph.outputs]
        terms = magnitude(step.given) if len(steps) == 1 else 0.0
        why = disagreement(graph.outputs, outputs, expected, terms)
        if not why and {*prepared.placement} == {"opencl"} and _is_integer(steps):
            exact = self._reference.prepare(model).execute(graph.arrays)
            if not all(map(np.array_equal, outputs, exact)):
                return Verdict(INEXACT, str(step), "it differs from the reference", step, outputs)
        if why and "litert" in prepared.placement and self._is_litert_s(graph, content, outputs):
            return Verdict(EXCEPTION, _FASTER_KERNELS, str(step), step, outputs)
        outcome = DIFFERENT if why else OPAQUE if opaque else SAME
        return Verdict(outcome, str(step), why or "", step, outputs)

    def _is_litert_s(self, graph, content, outputs):
        for kernels in ("XNNPACK", "built-in"):
            with suppress(NoAnswer):
                results = self._litert.run(content, graph.arrays, kernels)
                if not disagreement(graph.outputs, outputs, results):
                    return True
        return False

    def _alone(self, step, apart=False):
        graph = Graph.of([step])
        return self._compare(graph, to_bytes(graph), [step], apart)

    def _excused(self, verdict):
        if verdict.outcome != DIFFERENT:
            return verdict
        step = verdict.step
        for each in DEPARTURES:
            if each.covers(step):
                try:
                    with np.errstate(all="ignore"):
                        right = each.judge(step, self._litert, verdict.outputs)
                except (NoAnswer, IndexError):
                    continue
                if not disagreement(step.outputs, verdict.outputs, right, magnitude(step.given)):
                    return Verdict(EXCEPTION, each.reason, verdict.subject, step, verdict.outputs)
        return verdict

    def _unlike_its_steps(self, steps, content, outputs):
        """Later steps may amplify a legal difference, so each gets our own earlier results."""
        values, apart = {}, nndriver.Model.from_tflite(content).whole_file is None
        for step in steps:
            if (results := self._alone(step.on(values), apart).outputs) is None:
                return f"{step} fails on our own values"
            values.update(zip(step.outputs, results, strict=True))
        tensors = Graph.of(steps).outputs
        terms = magnitude(each for step in steps for each in step.given)
        return disagreement(tensors, outputs, [values[each] for each in tensors], terms)
