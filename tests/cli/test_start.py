"""What is loaded at the start, and what help shows."""

import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import nndriver
from nndriver.cli import app

HELP = "from nndriver.cli import main; sys.argv[1:] = ['--help']; main()"


def modules_after(statements):
    listing = "atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"import atexit, sys; {listing}; {statements}"]
    return set(subprocess.run(command, check=True, capture_output=True, text=True).stderr.split())


def test_importing_the_package_loads_little():
    assert len(modules_after("import nndriver")) < 300


def test_the_list_of_commands_loads_no_command():
    assert not modules_after(HELP) & {"numpy", "grpc", "nndriver.cli.common"}


def test_no_command_s_help_loads_the_engine():
    declared = "import nndriver.cli, typer; typer.main.get_command(nndriver.cli.app)"
    assert not modules_after(declared) & {"numpy", "grpc", "PIL"}


def test_running_in_process_loads_no_grpc():
    assert "grpc" not in modules_after("import nndriver; nndriver.open('reference')")


def test_every_public_name_and_module_is_an_attribute():
    assert all(callable(getattr(nndriver, name)) for name in nndriver.__all__)
    assert {*nndriver.__all__} <= {*dir(nndriver)}
    assert "nndriver.limits" in modules_after("import nndriver; nndriver.limits.Limits()")
    assert not hasattr(nndriver, "conect")


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_shows_no_python_types(name):
    text = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "200"}).output
    assert "--help" in text
    assert not re.findall(r"<[\w ]+>|\w\[\w+[],]|nndriver\.\w+\.\w+", text)
