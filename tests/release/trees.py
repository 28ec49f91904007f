"""Runs programs and services from a source tree: the released one, or this one."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"


def register(folder, package, backends):
    """Gives a package in `folder` its backends' entry points, as installing it would."""
    info = folder / f"{package}-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 0.1.0\n")
    lines = (f"{name} = {target}\n" for name, target in backends.items())
    (info / "entry_points.txt").write_text("".join(["[nndriver.backends]\n", *lines]))


class Tree:
    def __init__(self, root, plugins):
        self.root = root
        self._paths = [root / "driver", root / "backends", root, plugins]

    def python(self, *arguments, **variables):
        """Gives the standard output of a run that succeeds."""
        ended = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env=self._environment(variables),
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def run(self, program, *arguments, **variables):
        """Gives the JSON that one of `programs/` prints, if any."""
        return json.loads(self.python(PROGRAMS / program, *arguments, **variables) or "null")

    @contextmanager
    def serving(self, *options, listen=None, **variables):
        """Gives a `Service` that is ready."""
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
            command = [sys.executable, "-P", "-m", "nndriver", "serve", "--log-format", "json"]
            command += ["--listen", listen or f"unix:{folder}/nn.sock", *map(str, options)]
            environment = self._environment({"NNDRIVER_SERVICE_DIR": folder} | variables)
            with subprocess.Popen(command, env=environment, stderr=log) as process:
                try:
                    yield Service(process, log)
                finally:
                    process.kill()
                    sys.stderr.write(_content(log))

    def _environment(self, variables):
        variables = {"PYTHONPATH": os.pathsep.join(map(str, self._paths))} | variables
        return os.environ | {name: str(value) for name, value in variables.items()}


class Service:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.address = self.logged("address")

    def logged(self, field):
        """Waits for the first line of the log that has this field."""
        for _ in range(2400):
            for line in _content(self._log).split("\n")[:-1]:
                if line.startswith("{") and field in (record := json.loads(line)):
                    return record[field]
            try:
                self.process.wait(0.05)
                break
            except subprocess.TimeoutExpired:
                continue
        raise AssertionError(f"the service logged no {field}: {_content(self._log)}")


def _content(file):
    """Without moving the offset, which the service shares."""
    return os.pread(file.fileno(), 2**24, 0).decode(errors="replace")
