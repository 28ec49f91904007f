"""The promise under test: what was written against the released commit works unchanged."""

import os
import re
import shutil
import subprocess
import tomllib

import pytest

from tests.release.trees import PROGRAMS, ROOT, Tree, register

RELEASE = "a0819b4"


@pytest.fixture(scope="session")
def released_root(tmp_path_factory):
    command = ["git", "-C", ROOT, "archive", RELEASE]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:
        report = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        report(f"this copy of the source has no commit {RELEASE}")
    root = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", root], input=archive, check=True)
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    register(root, "nndriver", project["entry-points"]["nndriver.backends"])
    return root


@pytest.fixture(scope="session")
def plugins(released_root, tmp_path_factory):
    """A third party's backends: the released docs' example, and one with every optional hook."""
    folder = tmp_path_factory.mktemp("plugins")
    page = (released_root / "docs/architecture.md").read_text()
    (example,) = re.findall(r"```python\n(.*?class NegationBackend.*?)```", page, re.DOTALL)
    (folder / "my_package.py").write_text(example)
    shutil.copy(PROGRAMS / "hooked_backend.py", folder)
    backends = {"negation": "my_package:NegationBackend", "hooked": "hooked_backend:HookedBackend"}
    register(folder, "my_package", backends)
    return folder


@pytest.fixture(scope="session")
def released(released_root, plugins):
    return _checked(Tree(released_root, plugins))


@pytest.fixture(scope="session")
def today(plugins):
    return _checked(Tree(ROOT, plugins))


@pytest.fixture(scope="session")
def models(released, tmp_path_factory):
    """A folder of model files, which the released tree wrote."""
    folder = tmp_path_factory.mktemp("models")
    released.run("write_models.py", folder)
    return folder


def _checked(tree):
    """An installed copy of nndriver must not stand in for the tree's own."""
    found = tree.python("-c", "import importlib.util as u; print(u.find_spec('nndriver').origin)")
    assert found.strip() == str(tree.root / "driver/nndriver/__init__.py")
    return tree
