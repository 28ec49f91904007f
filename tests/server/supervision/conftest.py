import json
import os
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import nndriver
from tests.server.supervision import faulty
from tests.support.service import NNDRIVER, eventually

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Service:
    """A real one, with its log and metrics."""

    def __init__(self, process, signs):
        self.process, self.signs, self.log = process, signs, []
        self.address = json.loads(process.stderr.readline())["address"]
        threading.Thread(target=self._read_log, daemon=True).start()
        assert eventually(lambda: any("port" in each for each in self.log))
        self._port = next(each["port"] for each in self.log if "port" in each)

    def _read_log(self):
        for line in self.process.stderr:
            sys.stderr.write(line)
            if line.startswith("{"):  # A crash also leaves Python's stack there.
                self.log.append(json.loads(line))

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def connect(self, **options):
        return nndriver.connect(self.address, 60, **options)

    def outcome(self, model, first=1, **options):
        """Of one run by a new client: the negated `first`, or the error."""
        with self.connect(**options) as device:
            try:
                return device.prepare(model).execute([np.float32([first, 2, 3, 4])])[0][0]
            except nndriver.DriverError as error:
                return error

    def get(self, path):
        try:
            with _DIRECT.open(f"http://127.0.0.1:{self._port}{path}", timeout=60) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def restarts(self, **labels):
        return self.metric("nndriver_worker_restarts_total", **labels)


@pytest.fixture
def start(tmp_path):
    paths = [*faulty.install(tmp_path), *sys.path]
    faulty_environment = {"PYTHONPATH": os.pathsep.join(paths), "FAULTY_SIGNS": str(tmp_path)}
    with ExitStack() as cleanup:
        socket = f"unix:{cleanup.enter_context(tempfile.TemporaryDirectory())}/nn.sock"

        def start(*options, listen=socket, compute="faulty", **environment):
            fixed = ["--metrics", "127.0.0.1:0", "--log-format", "json", "-c", compute]
            process = subprocess.Popen(
                [*NNDRIVER, "serve", "--listen", listen, *fixed, *map(str, options)],
                stderr=subprocess.PIPE,
                text=True,
                env={**os.environ, **faulty_environment, **environment},
            )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            return Service(process, tmp_path)

        yield start
