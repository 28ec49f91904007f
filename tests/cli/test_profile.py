"""Kernel times, from a backend to the report and the trace."""

import json

import typer
from typer.testing import CliRunner

import nndriver
from nndriver.backend.contract import KernelTime, Workload
from nndriver.cli import common
from nndriver.cli.bench import bench
from nndriver.engine.device import LocalDevice
from nndriver.transport.wire import decode_timing, encode_timing
from tests.support.backends import Picky
from tests.support.models import Builder, noise


class Overlapping(Picky):
    def compile(self, graph):
        inner, operations = super().compile(graph), tuple(node.origin for node in graph.nodes)

        class Profiled(Workload):
            def run(self, inputs):
                return inner.run(inputs)

            def profile(self, inputs):
                return inner.run(inputs), [
                    KernelTime("long", operations, 2000, 0, 8000, 6000),
                    KernelTime("beside", operations, 500, 1000),
                ]

        return Profiled()


def two_parts():
    b = Builder()
    backends = {"first": Overlapping(refuses={"ABS"}), "second": Overlapping()}
    return LocalDevice(backends), b.document(b.op("ABS", b.op("NEG", b.input([3]))))


def test_workloads_follow_one_another_and_survive_the_wire():
    device, document = two_parts()
    prepared = device.prepare(nndriver.Model.from_dict(document))
    _, timing = prepared.execute_timed([noise((3,))], kernels=True)
    assert [each.start_ns for each in timing.kernels] == [0, 1000, 2000, 3000]
    assert decode_timing(encode_timing(timing)) == timing


def test_kernels_without_starts_or_operations_are_given_them():
    model = nndriver.Model.from_dict(two_parts()[1])

    def kernels(compute):
        prepared = nndriver.open([compute]).prepare(model)
        return prepared.execute_timed([noise((3,))], kernels=True)[1].kernels

    first, second = kernels("reference")
    assert second.start_ns == first.duration_ns
    assert [each.operations for each in kernels("litert")] == [(0, 1)]


def test_the_report_and_the_trace(tmp_path, monkeypatch):
    (device, document), app = two_parts(), typer.Typer()
    monkeypatch.setattr(common, "open_or_connect", lambda *_: device)
    model, trace = tmp_path / "model.json", tmp_path / "trace.json"
    model.write_text(json.dumps(document))
    app.command()(bench)
    arguments = [str(model), "--runs", "1", "--json", "--trace", str(trace)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    long, beside, *_ = json.loads(result.stdout)["kernels"]
    assert (long["types"], long["gb_per_s"], long["gflop_per_s"]) == (["NEG"], 4, 3)
    assert (beside["us"], beside["gb_per_s"]) == (0.5, None)
    spans = [each for each in json.loads(trace.read_text())["traceEvents"] if each["ph"] == "X"]
    assert [(each["ts"], each["tid"]) for each in spans] == [(0, 1), (1, 2), (2, 1), (3, 2)]
    assert spans[2]["args"]["operations"] == ["operation 1 (ABS)"]
