"""What the driver gives a backend to tune."""

import json

import typer
from typer.testing import CliRunner

import nndriver
from nndriver.backend import discovery
from nndriver.backend.contract import TuningLevel
from nndriver.cli.tune import tune
from nndriver.engine.device import LocalDevice
from nndriver.tools.tuning import tune_model
from tests.support.backends import Picky
from tests.support.models import NONE, Builder


class Tunable(Picky):
    def __init__(self):
        super().__init__(refuses={"RSQRT"})
        self.tuned, self.settings = [], set()

    def tune(self, graph, level, progress):
        self.tuned.append([node.op for node in graph.nodes])
        self.settings.add((level, graph.allows_half, graph.inputs[0].shape))
        progress(0, 2)
        progress(2, 2)
        return "a file"


def split_document():
    b = Builder()
    root = b.op("RSQRT", b.op("NEG", b.input([1, 3])))
    return b.document(b.op("ADD", root, b.op("ABS", b.constant([1, 2, 3])), NONE))


def test_it_tunes_what_runs_and_compiles_only_what_folds():
    backends, steps = {"first": Tunable(), "second": Picky()}, []
    model, first = nndriver.Model.from_dict(split_document()), backends["first"]
    places = tune_model(model, backends, False, TuningLevel.RAPID, lambda *s: steps.append(s))
    assert (places, steps) == (["a file"], [(0, 2), (2, 2), (2, 4), (4, 4)])
    assert (first.compiled, first.tuned) == ([["ABS"]], [["NEG"], ["ADD"]])
    first.compiled.clear()
    LocalDevice(backends).prepare(model)
    assert first.compiled == [["ABS"], *first.tuned]


def test_the_command(tmp_path, monkeypatch):
    first, path, app = Tunable(), tmp_path / "split.json", typer.Typer()
    monkeypatch.setattr(discovery, "start_backends", lambda _: {"first": first, "second": Picky()})
    path.write_text(json.dumps(split_document()))
    app.command()(tune)
    options = ["--level", "exhaustive", "--half", "--batch", "4", "--json"]
    result = CliRunner().invoke(app, [str(path), *options], catch_exceptions=False)
    assert json.loads(result.stdout)["models"][0]["kept_in"] == ["a file"]
    assert first.settings == {(TuningLevel.EXHAUSTIVE, True, (4, 3))}
    assert "kept in a file" in CliRunner().invoke(app, [str(path)]).stdout
