"""C programs. nnapi_program.c checks its own results, and always has the sanitizers."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import pytest

from native import build
from nndriver.server.server import Server
from nndriver.transport.address import Address
from tests.support import native

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def program(server):
    sources = [Path(__file__).with_name("nnapi_program.c"), *build.SOURCES.glob("nnapi/*.c")]
    output = ROOT / "build/sanitized/nnapi_program"
    return build.compile_with_client(sources, output, build.STRICT + build.SANITIZED)


@pytest.mark.parametrize("scenario", ["threads", "fork"])
def test_it_gets_its_own_answers(program, scenario):
    done = subprocess.run([program, scenario], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_it_outlives_the_service(program, reference, tmp_path):
    address = Address.parse(f"unix:{tmp_path}/s")
    environment, requests = os.environ | {"NNDRIVER_SERVER": str(address)}, []
    with ExitStack() as service:
        service.enter_context(Server(reference, address))
        with subprocess.Popen(
            [program, "outlive"], stdin=PIPE, stdout=PIPE, env=environment
        ) as app:
            for request in app.stdout:
                requests.append(request)
                service.close() if request == b"stop\n" else service.enter_context(
                    Server(reference, address)
                )
                app.stdin.write(b"\n")
                app.stdin.flush()
    assert (app.returncode, len(requests)) == (0, 4)


def test_the_example(server, tmp_path):
    library = native.library("nnapi")
    flags = f"-I{build.SOURCES}/nnapi", library, f"-Wl,-rpath,{library.parent}"
    example = native.program(ROOT / "examples/nnapi/add.c", *flags)
    assert subprocess.check_output([example], timeout=60) == b"11 0 33 44\n"
    absent = os.environ | {"NNDRIVER_SERVER": f"unix:{tmp_path}/absent"}
    done = subprocess.run([example], capture_output=True, env=absent, timeout=60)
    assert done.returncode == 9 and b"start `nndriver serve`" in done.stderr
