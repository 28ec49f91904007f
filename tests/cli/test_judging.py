"""`eval`, `compare`, and the graph from `inspect`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from nndriver.tools.accuracy import classes_of_folders
from tests.support.jobs import DIGITS, digit_image, echo, write_model
from tests.support.models import Builder, refused

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def test_eval_counts_what_is_right_and_names_what_is_not(command):
    for name, digit in {"Seven/a": 7, "Seven/more/b": 7, "Seven/c": 1, "one/d": 1, "e": 0}.items():
        (path := Path("set", f"{name}.png")).parent.mkdir(parents=True, exist_ok=True)
        digit_image(digit).save(path)
    Path("set/one/damaged.png").touch()
    Path("labels.txt").write_text("\n".join(WORDS))
    arguments = "eval", DIGITS, "-i", "set", "--labels", "labels.txt"
    report = command(*arguments, "--json", "--top", 10).json()
    assert (report["items"], report["accuracy"], report["top_accuracy"]) == (4, 0.75, 1)
    assert {x["folder"]: x["accuracy"] for x in report["classes"]} == {"one": 1, "Seven": 2 / 3}
    mistake = {"file": "Seven/c.png", "folder": "Seven", "index": 1, "label": "one"}
    assert report["mistakes"] == [mistake]
    assert [each["file"] for each in report["skipped"]] == ["e.png", "one/damaged.png"]
    assert "Accuracy: 75.0% (3 of 4)" in command(*arguments).out
    with refused("no labels, so the folder.* cannot be matched"):
        command(*arguments[:4])
    with refused("no subfolders"):
        command("eval", DIGITS, "-i", "set/one")


def test_folders_are_matched_by_label_then_number_then_order():
    labels = {0: "n01440764 tench, Tinca tinca", 1: "crane", 2: "crane", 3: "great white shark"}
    found, _ = classes_of_folders(["n01440764", "crane", "Great_White-shark", "tench"], labels, 4)
    assert [*found.values()] == [{0}, {1, 2}, {3}, {0}]
    assert classes_of_folders(["3", "01"], labels, 4)[0] == {"3": {3}, "01": {1}}
    assert classes_of_folders(["1", "0"], {0: "1", 1: "0"}, 2)[0] == {"1": {0}, "0": {1}}
    found, how = classes_of_folders(["dog", "cat"], {}, 2)
    assert found == {"cat": {0}, "dog": {1}} and "assumed" in how
    with refused("no label matches the folder.s. 'heron'"):
        classes_of_folders(["crane", "heron"], labels, 4)


def chain(factors, kind=None):
    def build(n):
        x = n.input((1, 4), kind) if kind else n.input((1, 4))
        x = n.op("DEQUANTIZE", x, to=(np.float32, 0, 0)) if kind else x
        for factor in factors:
            x = n.binary("MUL", x, np.float32(factor))
        return n.op("SOFTMAX", x, table="Softmax", beta=1.0)

    return build


def test_compare_finds_the_layer_that_went_wrong(command, tmp_path):
    a = write_model(tmp_path / "a.tflite", chain([[1], [1] * 4, [1]]))
    b = write_model(tmp_path / "$b$.tflite", chain([[1], [1, 1, 1, 0], [1]], (np.int8, 0.5, 3)))
    np.save("x.npy", x := np.float32([[1, 2, 0, 4], [3, 1, 0, 0.5]]))
    report = command("compare", a, b, "-i", "x.npy", "--json", "-o", "plot.png").json()
    assert (report["items"], report["agreement"]) == (2, {"same_top_class": 0.5})
    assert [each["row"] for each in report["disagreements"]] == [0]
    error = np.linalg.norm(x[:, 3]) / np.linalg.norm(x)
    assert [(each["a"], each["b"]) for each in report["layers"]] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert [each["growth"] for each in report["layers"][:3]] == pytest.approx([0, error, 0])
    right, wrong = (np.exp(v) / np.exp(v).sum(1, keepdims=True) for v in (x, x * [1, 1, 1, 0]))
    (output,) = report["outputs"]
    assert output["largest_difference"] == pytest.approx(np.abs(right - wrong).max(), 1e-5)
    assert output["relative_error"] == pytest.approx(
        np.linalg.norm(right - wrong) / np.linalg.norm(right), 1e-5
    )
    assert report["a"]["bytes"] == a.stat().st_size and report["b"]["ms"] > 0
    assert Image.open("plot.png").format == "PNG"
    assert "same top class: 50.0%" in command("compare", a, b, "-i", "x.npy").out


def test_a_float_model_takes_its_pixel_range_from_its_quantized_form(command, tmp_path):
    a = write_model(tmp_path / "a.tflite", echo((1, 4, 4, 3)))
    b = write_model(tmp_path / "b.tflite", echo((1, 4, 4, 3), (np.int8, 0.25, -8)))
    digit_image(3).save("3.png")
    report = command("compare", a, b, "-i", "3.png", "--json", "--kind", "raw").json()
    assert report["outputs"][0]["largest_difference"] == 0
    assert "-30 to 33.75 (from the other model's quantization)" in report["a"]["preprocessing"]
    with refused("no outputs of the same shape"):
        command("compare", a, DIGITS, "-i", "3.png")


def test_compare_takes_a_file_for_each_input_and_reports_values_that_are_not_finite(command):
    for name, operation in (("a.json", "MAXIMUM"), ("b.json", "POW")):
        b = Builder()
        document = b.document(b.op(operation, b.input([2]), b.input([2])))
        Path(name).write_text(json.dumps(document))
    np.save("x.npy", np.float32([-1, 2]))
    np.save("y.npy", np.float32([0.5, 1]))
    arguments = "compare", "a.json", "b.json", "-i", "x.npy", "-i", "y.npy"
    report = command(*arguments, "--json").json()
    assert report["outputs"][0]["relative_error"] is None and ".tflite" in report["no_layers"]
    assert "not finite" in command(*arguments).out


def test_the_graph_shows_backends_and_kernels_and_escapes_names(command, opencl):
    b = Builder()
    x = b.input([4])
    b.operands[x]["name"] = name = '<script>"]\\N&\x00'
    Path("m.json").write_text(json.dumps(b.document(b.op("NEG", b.op("EXP", x)), b.op("ABS", x))))
    command("inspect", "m.json", "-o", "g.svg", "-c", "opencl")
    boxes = ElementTree.parse("g.svg").findall("{*}g")
    titles = [each.find("{*}title").text.split("\n") for each in boxes]
    colours = [each.find("{*}rect").get("fill") for each in boxes]
    assert titles[0][1] == name.replace("\0", "\\x00")
    assert titles[1][2] == titles[2][2] != titles[3][2] and titles[1][2].startswith(
        "opencl, kernel"
    )
    assert colours[1] == colours[2] != colours[3]
    command("inspect", "m.json", "-o", "g.dot", "-c", "reference")
    dot = Path("g.dot").read_text()
    assert r"\n&lt;script&gt;\"]\\N&amp;\\x00\n" in dot and "n1 -> n2;" in dot


def test_inspect_gives_an_output_s_shape_under_a_free_batch(command):
    assert command("inspect", DIGITS, "--json").json()["outputs"][0]["shape"] == [-1, 10]
