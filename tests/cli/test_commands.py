"""The commands, as a user runs them."""

import json
import os
import re
import subprocess
import zipfile
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

import nndriver
from nndriver.cli.files import read_inputs
from nndriver.demo.digits import draw_digit
from nndriver.interface import TensorInfo
from tests.support.models import Builder, refused
from tests.support.nets import built
from tests.support.service import NNDRIVER, running_service

DIGITS = files("nndriver.demo") / "digits.tflite"
RSQRT = files("nndriver.demo") / "negated_rsqrt.json"


@pytest.fixture
def cli(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([4, 16]))

    def run(*arguments, succeeds=True, without_opencl=False):
        environment = dict(os.environ)
        if without_opencl:
            (tmp_path / "no_drivers").mkdir(exist_ok=True)
            environment.pop("OCL_ICD_FILENAMES", None)
            environment["OCL_ICD_VENDORS"] = str(tmp_path / "no_drivers")
        command = [*NNDRIVER, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (done.returncode == 0) == succeeds, done.stderr
        return done.stdout if succeeds else done.stderr

    return run


def test_demo_on_opencl(cli, opencl):
    shown = cli("demo")
    assert re.search(r"CONV_2D +opencl", shown)
    assert re.search(r"y = +-2.00 +-1.00 +-0.50 +-0.25 +-0.10", shown)


def test_without_opencl(cli):
    shown = cli("demo", without_opencl=True)
    assert "apt-get install pocl-opencl-icd" in shown
    assert re.search(r"CONV_2D +litert", shown)
    assert shown.count("drew") == 8
    (missing,) = json.loads(cli("devices", "--json", without_opencl=True))["missing"]
    assert missing["name"] == "opencl"
    message = cli("serve", "-c", "opencl", succeeds=False, without_opencl=True)
    assert re.fullmatch(r"nndriver: DEVICE_UNAVAILABLE: .*no OpenCL device.*\n", message)


def test_the_demo_model_reads_digits(device):
    random, digits = np.random.default_rng(1), np.arange(200) % 10
    images = np.stack([draw_digit(digit, random) for digit in digits])
    (probabilities,) = device.prepare(nndriver.Model.load(DIGITS)).execute([images])
    assert np.mean(probabilities.argmax(1) == digits) > 0.97


def test_run_through_a_service(cli, tmp_path):
    with running_service("-c", "reference") as (address, _):
        nndriver.connect(address, timeout=60).close()
        cli("run", RSQRT, "--input", "x.npy", "--output", "y.npy", "--server", address)
    assert np.load(tmp_path / "y.npy").tolist() == [-0.5, -0.25]


def test_run_on_an_image(cli, tmp_path):
    pixels = (draw_digit(7, np.random.default_rng(0))[..., 0] * 255).astype(np.uint8)
    Image.fromarray(pixels).resize((120, 120)).convert("RGB").save(tmp_path / "seven.jpg")
    report = json.loads(cli("run", DIGITS, "-i", "seven.jpg", "--json", "-c", "reference"))
    assert report["outputs"][0]["argmax"] == 7


def test_run_with_several_outputs_and_awkward_names(cli, tmp_path):
    b = Builder()
    x = b.input([2])
    outputs = b.op("NEG", x), b.op("RSQRT", x)
    b.operands[outputs[0]]["name"] = "[/bold]\x1b[2J"
    (tmp_path / "two.json").write_text(json.dumps(b.document(*outputs)))
    assert "[/bold]\\x1b[2J" in cli("run", "two.json", "-i", "x.npy", "-o", "all.npz")
    assert [each.tolist() for each in np.load(tmp_path / "all.npz").values()] == [
        [-4, -16],
        [0.5, 0.25],
    ]


def test_bench(cli):
    report = json.loads(cli("bench", DIGITS, "--runs", 5, "--json", "-c", "reference"))
    assert list(report["latency_ms"].values()) == sorted(report["latency_ms"].values())
    assert {position for each in report["kernels"] for position in each["operations"]} == {
        0,
        1,
        2,
        3,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "x.npy"], "neither a .tflite file nor"),
        (["run", DIGITS], "takes 1 input"),
        (["run", DIGITS, "-i", "x.npy"], r"must have shape \[\?, 15, 15, 1\], not \[2\]"),
        (["run", DIGITS, "-i", "absent.png"], "absent.png: cannot read it: No such file"),
        (["run", DIGITS, "-i", RSQRT], "not an image"),
        (["run", RSQRT, "-i", "x.npy", "-o", "x.npy"], "already reads or writes"),
        (["run", RSQRT, "-i", "x.npy", "--server", "unix:absent.sock"], "DEVICE_UNAVAILABLE"),
        (["serve", "--listen", "0.0.0.0:0"], "--allow-insecure"),
    ],
)
def test_a_failure_is_one_line(cli, arguments, message):
    assert re.fullmatch(f"nndriver: .*{message}.*\n", cli(*arguments, succeeds=False))


def read_image(path, dtype, channels=1, pixel_range=(0, 1)):
    info = TensorInfo("", np.dtype(dtype), (1, -1, -1, channels), 0.0, 0)
    return read_inputs([path], [info], pixel_range)[0][0, ..., 0].tolist()


def test_images_as_they_are_saved(tmp_path):
    path, pixels = tmp_path / "image.png", np.uint8([[0, 51, 255]])
    plain = Image.fromarray(pixels)
    deep = Image.fromarray(pixels.astype(np.uint16) * 257)
    for image in (plain, plain.convert("RGBA"), plain.convert("P"), deep):
        image.save(path)
        assert read_image(path, np.uint8, channels=3) == [[0, 51, 255]]
    assert read_image(path, np.int8) == [[-128, -77, 127]]
    assert read_image(path, np.float32, pixel_range=(-5, 5)) == [[-5, -3, 5]]
    turned = Image.Exif()
    turned[0x0112] = 6
    plain.save(path, exif=turned)
    assert read_image(path, np.uint8) == [[0], [51], [255]]


def test_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with refused("cannot read it"):
        read_image(tmp_path / "objects.npy", np.float32)


NAMES = ["zéro", "one", "two", "three", "four", "five", "six", "seven", "eight", "9 or so"]


def test_run_shows_the_top_classes(cli, tmp_path):
    np.save(tmp_path / "seven.npy", draw_digit(7, np.random.default_rng(0))[None])
    (tmp_path / "labels.txt").write_text("\n".join(NAMES))
    assert re.search(r"7 +seven", cli("run", DIGITS, "-i", "seven.npy", "--labels", "labels.txt"))
    (tmp_path / "own.tflite").write_bytes(DIGITS.read_bytes())
    with zipfile.ZipFile(tmp_path / "own.tflite", "a") as archive:
        archive.writestr("labels.txt", "\n".join(NAMES))
    report = json.loads(cli("run", "own.tflite", "-i", "seven.npy", "--top", 2, "--json"))
    ((best, _),) = report["outputs"][0]["top"]
    assert best["label"] == "seven"
    (tmp_path / "labels.txt").write_text("\n".join(NAMES[1:]))
    message = cli("run", DIGITS, "-i", "seven.npy", "--labels", "labels.txt", succeeds=False)
    assert "names 9 classes, but the model gives [1, 10]" in message


def test_run_announces_a_guessed_encoding_and_takes_the_right_one(cli, tmp_path):
    np.save(tmp_path / "seven.npy", draw_digit(7, np.random.default_rng(0))[None])
    (tmp_path / "labels.txt").write_text("\n".join("零一二三四五六七八九"), "gbk")
    arguments = ["run", DIGITS, "-i", "seven.npy", "--labels", "labels.txt", "--json"]
    guessed = subprocess.run([*NNDRIVER, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert re.search("labels.txt is not Unicode.*--labels-encoding", guessed.stderr)
    report = json.loads(cli(*arguments, "--labels-encoding", "gbk"))
    assert report["outputs"][0]["top"][0][0]["label"] == "七"


def test_inspect_gives_each_refusal(cli, tmp_path):
    content, _ = built(lambda n: n.op("custom:FlexErf", n.op("NEG", n.input((-1, 3)))))
    (tmp_path / "flex.tflite").write_bytes(content)
    report = json.loads(cli("inspect", "flex.tflite", "-c", "litert,reference", "--json"))
    assert report["inputs"][0]["shape"] == [-1, 3]
    taken, left = report["operations"]
    assert (taken["backend"], left["backend"]) == ("litert", None)
    assert "Flex delegate" in left["refusals"]["litert"]
    assert "needs the litert backend" in left["refusals"]["reference"]
    assert "1 on no backend" in cli("inspect", "flex.tflite")


def test_verify(cli, opencl):
    assert "No departure" in cli("verify", DIGITS, "-c", "litert")
    report = json.loads(cli("verify", DIGITS, "-c", "opencl", "--json"))
    assert report["passed"]
    assert [check["stage"] for check in report["checks"]] == ["operation"] * 4 + ["plan"]
