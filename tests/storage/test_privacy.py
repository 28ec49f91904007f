"""What a service leaves on the disk is its owner's alone, and none of it is a pickle."""

import ast
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import nndriver
import nndriver_litert
import nndriver_opencl
import nndriver_reference
from nndriver_opencl.building.cache import Cache
from tests.support.keys import check_a_product

SPY = """
import os, sys

def spy(event, arguments):
    if event == "pickle.find_class" or event == "import" and arguments[0] == "pyopencl":
        with open(os.environ["SPY_NOTES"], "a") as notes:
            print(event, arguments[0], file=notes)

sys.addaudithook(spy)
"""


def test_a_service_keeps_private_files_and_unpickles_nothing(serve, home, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    notes, kept = tmp_path / "notes", set()
    for _ in ("cold", "warm"):
        service = serve(
            *("-n", "npu"), umask=0, modules=[tmp_path], NNDRIVER_TUNE="rapid", SPY_NOTES=notes
        )
        check_a_product(service, 1)
        for path in home.rglob("*"):
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
            kept.add(path.suffix or path.parent.name)
        service.process.terminate()
        assert service.process.wait(60) == 0
    assert kept >= {".sock", ".shm", ".service", ".entry", "v1", ".json", ".lock", ".npy"}
    assert {*notes.read_text().splitlines()} == {"import pyopencl"}
    dumped = [np.load(path) for path in home.glob("dumps/*input_0.npy")]
    assert len(dumped) == 2, "the second worker overwrote the first one's"


def test_no_source_can_load_a_pickle():
    """An audit hook does not see one that holds only plain data."""
    for package in (nndriver, nndriver_litert, nndriver_opencl, nndriver_reference):
        for path in Path(package.__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                where = f"{path}:{getattr(node, 'lineno', '')}"
                if isinstance(node, ast.Import):
                    assert not {x.name for x in node.names} & {"marshal", "shelve"}, where
                elif isinstance(node, ast.ImportFrom):
                    assert node.module not in ("pickle", "marshal", "shelve"), where
                    # The conformance runner's own children answer it in pickles, through pipes.
                    pools = {x.name for x in node.names} & {"ProcessPoolExecutor", "Pool", "Queue"}
                    is_python = node.module.startswith(("multiprocessing", "concurrent"))
                    assert not (pools and is_python) or path.parent.name == "conformance", where
                elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pickle":
                    assert node.attr in ("dumps", "Pickler"), where  # These only write.
                elif isinstance(node, ast.keyword) and node.arg == "allow_pickle":
                    assert ast.unparse(node.value) == "False", where
                elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "recv":
                    assert node.args, where  # A socket's. That of multiprocessing unpickles.


@pytest.mark.parametrize("umask", [0, 0o777])
def test_a_program_s_own_umask_makes_no_difference(tmp_path, umask):
    before = os.umask(umask)
    try:
        Cache(tmp_path / "outer" / "inner").put(b"key", b"content")
    finally:
        os.umask(before)
    modes = sorted(stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*"))
    assert modes == [0o600, 0o600, 0o700, 0o700]


def test_a_folder_that_was_open_is_closed(tmp_path):
    tmp_path.chmod(0o777)
    Cache(tmp_path).put(b"key", b"content")
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_binary_of_another_user_is_not_loaded(tmp_path):
    cache = Cache(tmp_path)
    cache.put(b"key", b"content")
    assert cache.get(b"key") == b"content"
    os.chown(*tmp_path.glob("*.entry"), 12345, 12345)
    assert cache.get(b"key") is None
