"""Every command of the tutorial, as written and in one shell."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

from PIL import Image

from nndriver.tools.results.canvas import colour_of
from tests.shared.data import DATA

ROOT = Path(__file__).parents[2]


def offline_curl():
    """A shell function that knows only the addresses which the shared files came from."""
    manifest = json.loads((DATA / "models" / "manifest.json").read_text())
    cases = (
        "https://raw.githubusercontent.com/{github}/{commit}/{path}) ".format(**each["source"])
        + f'cp {shlex.quote(str((DATA / "models" / each["file"]).resolve()))} "$3";;'
        for each in manifest["models"] + manifest["assets"]
        if "github" in each["source"]
    )
    return f'curl() {{ [ "$1 $2" = "-fsSL -o" ]; case "$4" in {" ".join(cases)} *) false;; esac; }}'


def clone(folder):
    unwanted = shutil.ignore_patterns("lib")  # A checkout's own build.
    for name in ("driver", "backends", "native"):
        shutil.copytree(ROOT / name, folder / name, ignore=unwanted)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)


def installed_dependencies(folder):
    """On the path, they spare pip its downloads. It still builds and installs nndriver itself."""
    folder.mkdir()
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.match(r"_*(nndriver|pip\b|setuptools\b)", each.name):
            (folder / each.name).symlink_to(each)
    return str(folder)


def test_the_tutorial(tmp_path_factory):
    start = tmp_path_factory.mktemp("t")  # A socket's path must be short.
    clone(start / "nndriver")
    text = (ROOT / "docs" / "tutorial.md").read_text()
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    assert {language for language, _ in blocks} == {"sh", ""}  # The latter shows output.
    script = "\n".join([offline_curl(), *(code for language, code in blocks if language)])
    environment = os.environ | {
        "PYTHONPATH": installed_dependencies(start / "dependencies"),
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
    }
    with (log := start / "log").open("w") as file:
        streams = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL}
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=start, env=environment, start_new_session=True, **streams
        )
        try:
            assert shell.wait(500) == 0, log.read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    said, folder = log.read_text(), start / "tutorial"
    assert (start / "env" / "bin" / "nndriver").exists()
    assert re.search(r"46 +cup +0\.[78]\d+ ", said) and said.count("class 16 scores ") == 2
    assert re.search(r"coffee.png +cup: 0\.\d+; dining table", said)
    for name in ("found.png", "drawn/coffee.png"):
        colours = {colour for _, colour in Image.open(folder / name).getcolors(2**24)}
        assert {colour_of(46), colour_of(66)} <= colours
    rows = csv.DictReader((folder / "found.csv").read_text().splitlines())
    assert [(x["file"], x["label"]) for x in rows] == [("cat.png", "cat"), ("coffee.png", "cup")]
