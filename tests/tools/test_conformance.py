"""The conformance runner, on small cases of our own and on backends with known faults."""

import base64
import gzip
import json
import os
import subprocess
import time
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

import nndriver
from nndriver.engine.device import LocalDevice
from nndriver.formats.operation_list import parse_json_form
from nndriver.model.types import OperandType
from nndriver.tools.conformance.cases import Case, covering_sample, load_cases
from nndriver.tools.conformance.example import Example
from nndriver.tools.conformance.rule import departure
from nndriver.tools.conformance.runs import check_case
from nndriver.tools.conformance.variants import Run
from nndriver.tools.conformance.workers import Workers, batches
from nndriver_reference import ReferenceBackend
from tests.support.backends import Picky
from tests.support.models import F16, F32, I32, NONE, QI8, QU8, Builder, refused
from tests.support.service import NNDRIVER, running_service


def document(name, operation, inputs, expected, *parameters, kind=(F32,), to=None, **more):
    def fill(index, values):
        operand = builder.operands[index]
        array = np.asarray(values, OperandType[operand["type"]].dtype)
        operand.update(dimensions=list(array.shape), data=base64.b64encode(array).decode())
        return index

    builder = Builder()
    sources = [fill(builder.input([], *kind), values) for values in inputs]
    output = fill(builder.op(operation, *sources, *parameters, to=to), expected)
    return {"name": name, **builder.document(output), **more}


NEGATION = document("negation", "NEG", [[1, -2]], [-1, 2])
SUM = document("sum", "ADD", [[14, 250], [20, 250]], [24, 255], NONE, kind=(QU8, 0.5, 10))
WRONG = document("wrong\x1b<", "ABS", [[1, -2]], [1, 3])
ILLEGAL = document("illegal", "ADD", [[1, 2], [1, 2, 3]], [0, 0], NONE, expect_failure=True)
CAPPED = document("capped", "SATURATING_ADD", [[7], [2]], [9], NONE, kind=(I32,), extended=True)


def outcomes(source, **backends):
    device = LocalDevice(backends or {"reference": ReferenceBackend()})
    return {
        each.run: (each.outcome, each.reason) for each in check_case(device, Case.of("", source))
    }


def test_each_case_gets_the_runs_that_apply():
    passed = ("passed", "")
    assert outcomes(SUM) == dict.fromkeys(Run, passed)
    assert outcomes(NEGATION) == {run: passed for run in Run if run is not Run.SIGNED_TWIN}
    assert outcomes(ILLEGAL) == {"stored": passed}
    assert "signed-twin" not in outcomes(document("", "CAST", [[1]], [1], kind=(QU8, 1.0)))
    assert outcomes(document("", "RANK", [[1]], 1, to=("INT32",))) == {"stored": passed}


def test_a_short_buffer_must_be_noticed(monkeypatch):
    assert "short-buffer" not in outcomes(document("", "RELU", [[1]], [1], kind=(QU8, 1.0)))
    monkeypatch.setattr("nndriver.engine.execution.check_room", lambda outputs, sizes: None)
    assert outcomes(NEGATION)["short-buffer"] == (
        "failed",
        "it ran, though output 0 had too little room",
    )


def test_the_variants_of_an_example():
    example = Example(parse_json_form(SUM))
    assert example.model(unknown_output_shapes=True).main.operands[-1].shape == (-1,)
    assert example.model().main.operands[-1].shape == (2,)
    twin = example.signed()
    output = twin.model().main.operands[-1]
    assert (output.type.name, output.zero_point) == (QI8, -118)
    assert twin.inputs()[0].tolist() == [-114, 122]
    assert twin.expected()[0].tolist() == [-104, 127]


def test_a_refusal_is_declined_and_not_passed():
    found = outcomes(SUM, picky=Picky(refuses=["ADD"]))
    assert set(found.values()) == {("declined", "ADD (picky: ADD is not to my taste)")}


@pytest.mark.parametrize(
    ("others", "reason"), [({}, "did not prepare"), ({"next": Picky()}, "fell back")]
)
def test_a_broken_promise_fails(others, reason):
    for outcome, why in outcomes(SUM, first=Picky(fails=lambda graph: True), **others).values():
        assert outcome == "failed"
        assert reason in why


def test_a_wrong_result_fails():
    failed = ("failed", "output 0: 1 of 2 elements are wrong; element 1 is 2, not 3")
    assert outcomes(WRONG)["stored"] == outcomes(WRONG)["dynamic-shapes"] == failed


def test_a_case_that_must_fail_may_not_run():
    assert outcomes({**NEGATION, "expect_failure": True})["stored"][0] == "failed"
    outside = document("", "GATHER", [[1, 2]], [0], 0, [0], expect_failure=True)
    outside["main"]["operands"][2].update(lifetime="SUBGRAPH_INPUT", data="BwAAAA==")
    outside["main"]["inputs"].append(2)
    assert outcomes(outside) == {"stored": ("passed", "")}
    assert outcomes(outside, first=Picky(fails=lambda graph: True))["stored"][0] == "failed"


class UnsignedOnly(ReferenceBackend):
    def refusal(self, node):
        return "no int8" if node.output.dtype == np.int8 else None


def test_twins_are_supported_together():
    found = outcomes(SUM, half=UnsignedOnly())
    assert found["stored"][0] == "passed"
    assert found["signed-twin"] == (
        "failed",
        "only the unsigned form is supported: ADD (half: no int8)",
    )


def departs(source, actual):
    example = Example(parse_json_form(source))
    outputs = [np.asarray(actual, example.expected()[0].dtype)]
    return departure(Case.of("", source), example, outputs) is not None


@pytest.mark.parametrize(
    ("kind", "relaxed", "inside", "outside"),
    [
        ((F32,), False, 100 + 6.5e-5, 100 + 8e-5),
        ((F32,), True, 100.49, 100.5),
        ((F32,), True, 100, np.nan),
        ((F16,), False, 100.4375, 100.5),
        ((QU8, 1.0), False, 99, 102),
        ((I32,), False, 100, 101),
    ],
)
def test_the_pass_rule(kind, relaxed, inside, outside):
    source = document("", "NEG", [[0]], [100], kind=kind, relaxed=relaxed)
    assert not departs(source, [inside])
    assert departs(source, [outside])
    assert departs(source, [[inside]])


def test_an_ignored_output_needs_only_its_shape():
    source = document("", "NEG", [[0]], [100])
    source["main"]["operands"][-1]["ignored"] = True
    assert not departs(source, [5])
    assert departs(source, [5, 5])


def test_samples_are_judged_by_their_shares():
    logits, tolerance = [[np.log([1, 3])]], {"expected_multinomial_tolerance": 0.1}
    source = document("", "RANDOM_MULTINOMIAL", logits, [[0] * 4], to=(I32,), **tolerance)
    assert not departs(source, [[1, 0, 1, 1]])
    assert departs(source, [[1, 0, 0, 1]])
    assert departs(source, [[1, 0, 1, 2]])


def test_the_sample_and_the_batches():
    again = {**NEGATION, "name": "again", "relaxed": True}
    halves = document("halves", "NEG", [[1, -2]], [-1, 2], kind=(F16,))
    cases = [Case.of("", each) for each in (NEGATION, SUM, again, halves)]
    sample = covering_sample(cases)
    assert len(sample) == 3
    assert {"sum", "halves"} < {case.name for case in sample}
    assert covering_sample(cases[::-1]) == sample
    names = [[case.name for case in batch] for batch in batches(cases)]
    assert names == [["negation", "again"], ["sum"], ["halves"]]


class Treacherous(ReferenceBackend):
    def compile(self, graph):
        if graph.nodes[0].op == "ABS":
            os._exit(1)
        if graph.nodes[0].op == "SATURATING_ADD":
            time.sleep(600)
        return super().compile(graph)


def test_a_crash_or_a_hang_costs_one_case():
    cases = [Case.of("", each) for each in (WRONG, CAPPED, NEGATION)]
    with Workers(partial(LocalDevice, {"treacherous": Treacherous()}), 1) as workers:
        crashed, hung, sound = (each for (each,) in workers.check(cases, [Run.STORED], 3))
    assert (crashed.outcome, hung.outcome, sound.outcome) == ("failed", "failed", "passed")
    assert "crashed" in crashed.reason
    assert "did not end" in hung.reason


def write_spec(path, *documents):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, documents)).encode()))


@pytest.fixture
def conformance(tmp_path):
    write_spec(tmp_path / "V1/good.jsonl.gz", NEGATION, SUM, ILLEGAL, CAPPED)
    write_spec(tmp_path / "V2/bad.jsonl.gz", WRONG)

    def run(*options):
        command = [*NNDRIVER, "conformance", tmp_path, *options]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_the_command_reports_on_a_service(conformance, tmp_path):
    with running_service("--compute", "litert") as (address, _):
        nndriver.connect(address, timeout=120).close()
        options = "--run", "stored", "-j", "2", "--json", "--junit", tmp_path / "report.xml"
        done = conformance("--server", address, *options)
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], list(report["backends"])) == (1, False, ["litert"])
    assert report["counts"] == {"stored": {"passed": 3, "declined": 1, "failed": 1}}
    suites = ElementTree.parse(tmp_path / "report.xml").getroot()
    assert [suites.get(key) for key in ("tests", "failures", "skipped")] == ["5", "1", "1"]
    assert suites.find("*/*[skipped]").get("name") == "capped[stored]"
    assert suites.find("*/*[failure]").get("classname") == "V2/bad"


def test_declined_fails_only_a_strict_run(conformance):
    lenient = conformance("-c", "litert", "-j", "1", "--without", "abs,NEG", "-k", "V./")
    assert lenient.returncode == 0
    assert "declined: SATURATING_ADD (litert: " in lenient.stdout
    assert conformance("-c", "litert", "--operation", "SATURATING_ADD", "--strict").returncode == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-k", "absent"], "no case is left"),
        (["--operation", "NOPE"], "unknown operation 'NOPE'"),
        (["-c", "nope", "-j", "1"], "unknown backend 'nope'"),
    ],
)
def test_bad_options(conformance, options, message):
    done = conformance(*options)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"plain", "cannot read"),
        (gzip.compress(b"{}" * 99)[:-9], "cannot read"),
        (gzip.compress(b"{"), "line 1: not JSON"),
        (gzip.compress(b"[]"), "line 1: not a conformance case"),
        (gzip.compress(b'{"main": {}}'), "line 1: not a conformance case"),
    ],
    ids=range(5),
)
def test_bad_files(tmp_path, content, message):
    with refused("holds no .jsonl.gz"):
        load_cases(tmp_path)
    (tmp_path / "spec.jsonl.gz").write_bytes(content)
    with refused(message):
        load_cases(tmp_path)
