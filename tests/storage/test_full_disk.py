"""A service whose home is a small file system of its own, which really fills up."""

import errno
import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.keys import check_a_product, keys_at
from tests.support.service import eventually

ANY_PORT = ("--listen", "127.0.0.1:0")


class Disk:
    """It is mounted only for the commands that begin with `within`."""

    def __init__(self, holder, home):
        self.within = ["nsenter", "-t", str(holder.pid), "-U", "-m", "--preserve-credentials"]
        self.root = Path("/proc", str(holder.pid), "root", *home.parts[1:])

    @contextmanager
    def full(self):
        with pytest.raises(OSError) as caught:
            (self.root / "filler").write_bytes(bytes(shutil.disk_usage(self.root).total))
        assert caught.value.errno == errno.ENOSPC
        yield
        (self.root / "filler").unlink()

    def content(self):
        """Without what only counts or locks."""
        files = (x for x in self.root.rglob("*") if x.is_file() and x.stat().st_size)
        return {x: x.read_bytes() for x in files if x.name not in ("filler", ".tally")}


@pytest.fixture
def disk(home):
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this system gives users no namespaces in which to mount")
        yield Disk(holder, home)


def has_said(service, words):
    return eventually(lambda: any(words in each["event"] for each in service.log))


def stop(service):
    assert service.restarts() == 0
    service.process.terminate()
    assert service.process.wait(60) == 0


def test_a_service_goes_on_and_starts_again_on_a_full_disk(serve, disk):
    first = serve(*ANY_PORT, within=disk.within)
    with keys_at(first.address) as keys:
        stored = {0: keys.upload(0)}
        before = disk.content()
        assert {each.parent.name for each in before} == {"v1", "opencl", "dumps", "services"}
        with disk.full():
            stored[1] = keys.upload(1)
            check_a_product(first, 1)
            assert has_said(first, "cannot keep a model") and has_said(first, "cannot write")
            assert disk.content() == before
    stop(first)

    with disk.full():
        second = serve(*ANY_PORT, within=disk.within)
        assert has_said(second, "cannot take the service name")
        with keys_at(second.address) as keys:
            assert keys.known(stored) == {0}
            keys.upload(2)
    with keys_at(second.address) as keys:
        keys.upload(3)
    added = disk.content().keys() - before.keys()
    assert {each.parent.name for each in added} == {"v1", "opencl", "dumps"}
    stop(second)


def test_a_tuning_that_cannot_be_saved_spoils_no_earlier_one(serve, disk):
    service = serve(*ANY_PORT, within=disk.within, NNDRIVER_TUNE="rapid")
    check_a_product(service, 1)
    before = disk.content()
    (file,) = (each for each in before if each.name.endswith(".tuning.json"))
    with disk.full():
        check_a_product(service, 1)
        check_a_product(service, 2)
        assert has_said(service, "cannot write the tuning file")
        assert disk.content() == before
    check_a_product(service, 3)
    assert len(json.loads(file.read_text())["products"]) == 2
    stop(service)
