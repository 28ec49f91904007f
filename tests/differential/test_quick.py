"""The first graphs of a long run, and that the harness notices what it is there for."""

from collections import Counter

import numpy as np
import pytest

import nndriver
from nndriver.formats.tflite.converters import CONVERTERS
from nndriver.tools.verify.litert_process import LiteRTProcess
from nndriver_reference import backend
from tests.differential.composing import LITERT_BYTES, Composer
from tests.differential.drawing import DRAWERS, Draw
from tests.differential.judging import DIFFERENT, SAME, Judge


@pytest.fixture(scope="module")
def process():
    with LiteRTProcess(LITERT_BYTES) as process:
        yield process


def assert_no_fault(judge, seed, count):
    verdicts = [judge.verdict(seed, number) for number in range(count)]
    faults = [f"{n}: {x.subject}: {x.detail}" for n, x in enumerate(verdicts) if x.is_fault]
    assert faults == [], f"python -m tests.differential --seed {seed} --graphs 1 --first N"
    assert Counter(each.outcome for each in verdicts)[SAME] > count / 2


def test_reference(reference, process):
    assert_no_fault(Judge(reference, process), 0, 1000)


def test_litert(process):
    assert_no_fault(Judge(nndriver.open("litert"), process), 1, 100)


def test_opencl(opencl, process):
    assert_no_fault(Judge(opencl, process), 2, 20)


def test_litert_runs_some_draw_of_each_operator(process):
    composer, d = Composer(process), Draw(0)
    for name in DRAWERS:
        d.name = name
        assert any(composer.attempt(d) for _ in range(100)), name


def test_each_converted_builtin_is_drawn():
    builtins = {name for name in CONVERTERS if not name.startswith("custom:")}
    assert builtins - DRAWERS.keys() <= {"DENSIFY", "MULTINOMIAL"}


@pytest.mark.parametrize("name", ["NEG", "MAXIMUM"])
def test_a_wrong_operator_is_blamed_even_if_it_has_exceptions(
    reference, process, monkeypatch, name
):
    right = backend._BODIES[name]
    monkeypatch.setitem(backend._BODIES, name, lambda *given: np.asarray(np.flip(right(*given))))
    judge = Judge(reference, process, name)
    verdicts = [judge.verdict(0, number) for number in range(12)]
    assert sum(x.outcome == DIFFERENT and name in x.subject for x in verdicts) >= 3
