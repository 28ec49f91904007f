"""haproxy on loopback, in front of a test's replicas."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

SHIPPED = (Path(__file__).parents[2] / "deploy/haproxy.cfg").read_text()


def plain(algorithm, replicas=3, rules=""):
    """No affinity, and no retries of its own, so that every failure reaches the client."""
    servers = (f'server r{n} "$NNDRIVER_REPLICA_{n + 1}"' for n in range(replicas))
    return "\n".join(
        [
            "global\nmaxconn 500\nlisten all\nmode http\nretries 0",
            "timeout connect 5s\ntimeout client 1h\ntimeout server 1h",
            'bind "$NNDRIVER_BALANCER" proto h2',
            f"balance {algorithm}",
            rules,
            "default-server proto h2 check inter 500ms rise 1",
            *servers,
            "",
        ]
    )


class Balancer:
    """Its address outlives its processes, as it does across a reload."""

    def __init__(self, listener, folder, replicas):
        self.address = "{}:{}".format(*listener.getsockname())
        self.processes = []
        self._listener, self._folder = listener, Path(folder)
        self._variables = {f"NNDRIVER_REPLICA_{n + 1}": str(x) for n, x in enumerate(replicas)}

    def start(self, config):
        search = f"{os.environ['PATH']}:/usr/sbin"
        if not (haproxy := shutil.which("haproxy", path=search)):
            assert not os.environ.get("NNDRIVER_REQUIRE_HAPROXY"), "haproxy is not installed"
            pytest.skip("haproxy is not installed")
        path, descriptor = self._folder / f"{len(self.processes)}.cfg", self._listener.fileno()
        path.write_text(config)
        variables = os.environ | self._variables | {"NNDRIVER_BALANCER": f"fd@{descriptor}"}
        self.processes.append(
            subprocess.Popen([haproxy, "-db", "-f", path], env=variables, pass_fds=[descriptor])
        )


@contextmanager
def balancing(config, replicas):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        tempfile.TemporaryDirectory() as folder,
    ):
        balancer = Balancer(listener, folder, replicas)
        try:
            balancer.start(config)
            yield balancer
        finally:
            for process in balancer.processes:
                process.kill()
                process.wait()
