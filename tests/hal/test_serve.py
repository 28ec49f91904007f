"""android-nn-driver's options on `nndriver serve`."""

import json
import os
import stat
import subprocess
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import nndriver
from nndriver import hal
from nndriver.cli.serve import arm_options
from nndriver_litert import session
from tests.hal import cases
from tests.hal.cases import floats, request_of
from tests.hal.driving import PATHS, PATIENCE, prepare, private_names, run, serving
from tests.support.models import Builder, negation
from tests.support.service import NNDRIVER

X = np.float32([1, 2, 3, 4])


@contextmanager
def logged_driver(log, *options):
    """It is stopped gently, and then `log` has the lines of its standard error."""
    with private_names(), serving("npu", *options, stderr=subprocess.PIPE, text=True) as process:
        with hal.getService("npu", PATIENCE) as device:
            yield device
        process.terminate()
        log += process.communicate(timeout=PATIENCE)[1].splitlines()
        assert process.returncode == 0, log


def serve(*options):
    command = [*NNDRIVER, "serve", *options]
    environment = {**os.environ, "COLUMNS": "200"}
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=PATIENCE
    )


def test_a_command_line_from_android(tmp_path):
    log, dumps = [], tmp_path / "dumps"
    options = [
        "-c",
        "CpuAcc,CpuRef",
        "-f",
        "-u",
        "one,1",
        "-u",
        "7",
        "-d",
        dumps,
        "-p",
        "-v",
        "-T",
        2,
    ]
    idle = ["-a", "-g", "absent.mlgo", "-A", "-I", "-E"]
    with logged_driver(log, *options, *idle, "-o", "normal", "-s") as device:
        assert device.getSupportedOperations(cases.sum_and_product()) == [True, False]
        prepared = prepare(device, cases.sum_and_product())
        for path in PATHS:
            run(path, prepared, request_of([X, X], [16, 16]))
        clash = serve("-c", "CpuRef", "-n", "npu", "--listen", "127.0.0.1:0")
        assert clash.returncode == 1 and "another service has it" in clash.stderr
        assert hal.listServices() == ["npu"]

    assert log[0].startswith("nndriver listens on unix:") and "litert" in log[0]
    warned = {line.split()[1] for line in log if line.startswith("warning: ")}
    others = {"--unsupported-operations", "--cl-tuning-level", "--save-cached-network"}
    assert warned == {*arm_options.WITHOUT_EFFECT, *others}
    assert any(" DEBUG " in line for line in log)
    for pattern, values in (("*input_0.npy", X), ("*output_1.npy", X * X)):
        assert [np.load(f).tolist() for f in dumps.glob(pattern)] == [values.tolist()] * len(PATHS)
    assert [bool(json.loads(f.read_text())) for f in dumps.glob("*.json")] == [True] * len(PATHS)
    assert {stat.S_IMODE(each.stat().st_mode) for each in dumps.iterdir()} == {0o600}


def test_tuning_and_cached_networks(tmp_path, opencl):
    b = Builder()
    product = b.op("FULLY_CONNECTED", b.input([1, 4]), b.constant(np.eye(4)), b.constant(X), 0)
    model = cases.hal_model(cases.finished(b, (product, [1, 4])))
    tunings, networks, written = tmp_path / "tuned.json", tmp_path / "networks.bin", []
    for more in (["-m", "UpdateTunedParameters", "-o", "rapid", "-s"], []):
        with logged_driver(
            log := [], "-c", "GpuAcc", "-t", tunings, "-q", networks, *more
        ) as device:
            prepare(device, model).executeSynchronously(request := request_of([X[None]], [16]))
            assert floats(request) == [2, 4, 6, 8]
        assert not [line for line in log if "warning: --" in line]
        written.append([each.stat().st_mtime_ns for each in (tunings, networks)])
    assert written[0] == written[1]
    assert {each["level"] for each in json.loads(tunings.read_text())["products"]} == {"RAPID"}
    assert any(name.endswith(".entry") for name in zipfile.ZipFile(networks).namelist())


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


def test_a_cached_network_file_is_what_the_backend_finds(tmp_path, environment):
    file, notes = tmp_path / "networks", []
    with arm_options.cached_networks(file, True, notes):
        Path(environment["NNDRIVER_CACHE_DIR"], "plan").write_text("compiled")
    with arm_options.cached_networks(file, False, notes):
        assert Path(environment["NNDRIVER_CACHE_DIR"], "plan").read_text() == "compiled"
    assert notes == []
    file.write_text("damaged")
    with arm_options.cached_networks(file, False, notes):
        assert len(notes) == 1


@pytest.mark.parametrize(
    ("file", "mode", "level", "tunes", "warnings"),
    [
        ("/t", None, "normal", None, 0),
        ("/t", "UpdateTunedParameters", None, "rapid", 0),
        ("/t", "UpdateTunedParameters", "exhaustive", "exhaustive", 0),
        ("/t", "UpdateTunedParameters", "thorough", "rapid", 1),
        ("/t", "Update", "normal", None, 1),
        (None, "UpdateTunedParameters", "normal", None, 2),
    ],
)
def test_tuning_options(environment, file, mode, level, tunes, warnings):
    arm_options.set_tuning(file and Path(file), mode, level, notes := [])
    assert environment.get("NNDRIVER_TUNING_FILE") == file
    assert (environment.get("NNDRIVER_TUNE"), len(notes)) == (tunes, warnings)


def test_the_number_of_cpu_threads(environment, monkeypatch):
    counts, real = [], session.Interpreter

    def interpreter(**settings):
        counts.append(settings["num_threads"])
        return real(**settings)

    monkeypatch.setattr(session, "Interpreter", interpreter)
    arm_options.set_cpu_threads(7)
    (result,) = nndriver.open(["CpuAcc"]).prepare(negation()).execute([X])
    assert (result.tolist(), counts[-1]) == ((-X).tolist(), 7)


def test_services_without_a_name_share_no_default():
    command = [*NNDRIVER, "serve", "-c", "CpuRef", "--listen", "127.0.0.1:0"]
    with private_names():
        both = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in "12"]
        try:
            assert all(each.stderr.readline().startswith("nndriver listens") for each in both)
            hal.getService("armnn", PATIENCE).close()
        finally:
            for each in both:
                each.terminate()
        assert sum("another service has it" in each.stderr.read() for each in both) == 1
        assert [each.wait() for each in both] == [0, 0]


def test_help_version_and_a_parse_error():
    shown = serve("-h")
    assert shown.returncode == 0 and "--unsupported-operations" in shown.stdout
    assert serve("-V").stdout.startswith("nndriver ")
    wrong = serve("-T", "0")
    assert wrong.returncode != 0 and "Usage" in wrong.stderr
