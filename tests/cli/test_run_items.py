"""`run` on folders, and the files that it writes."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nndriver.backend.contract import DeviceType
from nndriver_reference import ReferenceBackend
from tests.support.jobs import DIGITS, digit_image, echo, write_model
from tests.support.models import refused

NAMES = ["2.png", "10.jpg", "=1+1.png", "inner/é.bmp"]
SHOWN = [7, 1, 4, 0]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in" / "inner").mkdir(parents=True)
    for name, digit in zip(NAMES, SHOWN, strict=True):
        digit_image(digit).save(tmp_path / "in" / name)
    return Path("in")


def best(line):
    return line["classes"][0]["index"]


def test_every_file_gets_a_line_or_is_named_as_skipped(command, folder):
    (folder / "3.jpg").write_bytes((folder / "10.jpg").read_bytes()[:-300])
    for name in ("empty.png", "notes.txt", ".hidden.png", "sound.wav", "film.mp4"):
        (folder / name).touch()
    os.mkfifo(folder / "pipe.png")
    (folder / "loop").symlink_to(".")
    printed = command("run", DIGITS, "-i", folder, "--json")
    assert [(x["file"], best(x)) for x in printed.lines()] == [*zip(NAMES, SHOWN, strict=True)]
    skipped = {x.split()[1][:-1] for x in printed.err.splitlines() if x.startswith("skipped")}
    assert skipped == {each.name for each in folder.iterdir()} - {*NAMES, "inner"}
    assert "8 skipped" in printed.err and "Preprocessing: " in printed.err
    assert len(command("run", DIGITS, "-i", folder).out.splitlines()) == 4


def test_the_files_of_a_shell_s_pattern_need_no_option_each(command, folder):
    files = [folder / name for name in NAMES]
    for option in ([], ["-i"]):
        assert [*map(best, command("run", DIGITS, *option, *files, "--json").lines())] == SHOWN
    two = write_model(Path("two.tflite"), lambda n: n.binary("SUB", n.input((1,)), n.input((1,))))
    with refused("before every file"):
        command("run", two, "a.npy", "-i", "b.npy")


def test_classes_with_no_names_point_to_labels(command, folder):
    assert "--labels" in command("run", DIGITS, folder / "2.png").out
    Path("labels.txt").write_text("```\n" + "\n".join("abcdefghij") + "\n```")
    printed = command("run", DIGITS, folder / "2.png", "--labels", "labels.txt", "--top", 1).out
    assert "--labels" not in printed and " h " in printed


def test_a_batch_gives_each_item_its_own_result(command, folder):
    command("run", DIGITS, "-i", folder, "-o", "single.npy")
    printed = command("run", DIGITS, "-i", folder, "-o", "batched.npz", "--batch", 3)
    assert "in batches of 3" in printed.err and np.load("single.npy").shape == (4, 10)
    with np.load("batched.npz") as batched:
        np.testing.assert_allclose(batched["arr_0"], np.load("single.npy"), atol=1e-6)
        assert batched["files"].tolist() == NAMES


def test_a_gpu_gets_batches_by_itself(command, folder, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "device_type", DeviceType.GPU)
    for number in range(14):
        digit_image(7).save(folder / f"z{number}.png")
    printed = command("run", DIGITS, "-i", folder, "--json", "-c", "reference")
    assert [*map(best, printed.lines())] == SHOWN + [7] * 14 and "batches of 16" in printed.err


def test_the_extension_decides_the_format(command, folder):
    Path("labels.txt").write_text("\n".join(["@SUM(A1)", "-2+3", *"abcde", '=cmd|"x",1', "h", "i"]))
    outputs = [word for x in ("a.csv", "a.json", "a.jsonl", "a.txt", "drawn") for word in ("-o", x)]
    assert not command("run", DIGITS, "-i", folder, "--labels", "labels.txt", *outputs).out
    rows = [*csv.DictReader(Path("a.csv").read_text().splitlines())]
    assert [each["file"] for each in rows] == ["2.png", "10.jpg", "'=1+1.png", "inner/é.bmp"]
    assert [each["label"] for each in rows] == ['\'=cmd|"x",1', "'-2+3", "c", "'@SUM(A1)"]
    lines = [*map(json.loads, Path("a.jsonl").read_text().splitlines())]
    assert json.loads(Path("a.json").read_text()) == lines and [*map(best, lines)] == SHOWN
    assert Path("a.txt").read_text().startswith('2.png        =cmd|"x",1: ')
    formats = [Image.open(Path("drawn", name)).format for name in NAMES]
    assert formats == ["PNG", "JPEG", "PNG", "BMP"]


def test_one_run_keeps_its_output_s_shape_in_every_format(command, tmp_path):
    np.save("x.npy", x := np.float32([[[1, 2, 3], [4, 5, np.nan]]]))
    model = write_model(tmp_path / "echo.tflite", echo(x.shape))
    command("run", model, "-i", "x.npy", "-o", "y.json", "-o", "y.csv", "-o", "y")
    assert json.loads(Path("y.json").read_text())["values"] == [[[[1, 2, 3], [4, 5, None]]]]
    (row,) = csv.DictReader(Path("y.csv").read_text().splitlines())
    assert row["output_0[0, 1, 0]"] == "4.0"
    np.testing.assert_array_equal(np.load("y"), x)
    with pytest.warns(match="NumPy's .npy format"):
        command("run", model, "-i", "x.npy", "-o", "y.bin")
    assert np.load("y.bin").shape == x.shape


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-i", "in", "-o", "out.png"], "name a folder"),
        (["-i", "in", "-o", "out.mp4"], "only of one video"),
        (["-i", "in", "-o", "in"], "already reads|holds inputs"),
        (["-i", "in/inner", "-o", "."], "holds inputs"),
        (["-i", "in/2.png", "-o", "in/2.png"], "already reads"),
        (["-i", "in/2.png", "-o", "out.wav"], ".wav cannot be written"),
        (["-i", "in/2.png", "-o", "out.png", "--kind", "ssd"], "as --kind ssd: SSD needs"),
        (["-i", "in/2.png", "-o", "out.png", "--font", "in/10.jpg"], "10.jpg: cannot read"),
        (["-i", "absent.mp4"], "absent.mp4: cannot read it: No such file"),
        (["-i", "bad", "-o", "kept.csv"], "none of the files could be read"),
    ],
)
def test_a_refused_run_changes_no_file(command, folder, arguments, cause):
    Path("kept.csv").write_text("earlier results")
    Path("bad").mkdir()
    Path("bad/a.jpg").touch()

    def contents():
        return {each: each.read_bytes() for each in Path().rglob("*") if each.is_file()}

    before = contents()
    with refused(cause):
        command("run", DIGITS, *arguments)
    assert contents() == before


def test_an_output_among_the_inputs_is_neither_read_nor_replaced(command, folder):
    before = (folder / "2.png").read_bytes()
    command("run", DIGITS, "-i", folder, "-o", "in/results.csv", "-o", "in/drawn")
    with refused("holds inputs"):
        command("run", DIGITS, "-i", folder, "-o", "in/inner")
    assert (
        "results.csv: this run writes it"
        in command("run", DIGITS, "-i", folder, "-o", "in/results.csv").err
    )
    assert (folder / "2.png").read_bytes() == before


def test_ambiguous_outputs_stay_numbers_until_a_kind_is_named(command, folder, tmp_path):
    arguments = "run", write_model(tmp_path / "echo.tflite", echo((1, 8, 8, 3))), "-i", "in/2.png"
    with pytest.warns(match="choose --kind mask or --kind image"):
        assert command(*arguments, "--json").json()["kind"] == "raw"
    with refused("choose --kind mask or --kind image"):
        command(*arguments, "-o", "out.png")
    command(*arguments, "-o", "out.png", "--kind", "image")
    expected = digit_image(7).convert("RGB").resize((8, 8), Image.Resampling.BILINEAR)
    assert np.array_equal(Image.open("out.png"), expected)
