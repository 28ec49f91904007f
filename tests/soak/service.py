"""The service under the soak. Its log is shown when it ends."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.soak import cases
from tests.soak.client import MODEL_NAME
from tests.soak.growth import DESCRIPTORS, footprint

_STORE_BYTES = 2**20  # So that it is swept all the time.
_MOST_LINES_SHOWN = 20


class Service:
    def __init__(self, process, log):
        self.process, fields = process, {}
        while not {"address", "port"} <= fields.keys():
            if process.poll() is not None:
                sys.exit("the service did not start")
            time.sleep(0.1)
            for line in log.read_text().splitlines():
                fields |= json.loads(line) if line.startswith("{") and line.endswith("}") else {}
        self.address, self._metrics_port = fields["address"], fields["port"]

    def workers(self):
        lists = Path("/proc", str(self.process.pid), "task").glob("*/children")
        return [int(child) for each in lists for child in each.read_text().split()]

    def metric(self, name):
        with closing(HTTPConnection("127.0.0.1", self._metrics_port)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return sum(x.value for family in families for x in family.samples if x.name == name)

    def descriptors_at_rest(self):
        """When they have stood still for a second."""
        seen = []
        while len(seen) < 10 or len({*seen[-10:]}) > 1:
            seen.append(footprint([self.process.pid, *self.workers()])[DESCRIPTORS])
            time.sleep(0.1)
        return seen[-1]


@contextmanager
def started(compute):
    with tempfile.TemporaryDirectory() as folder:
        model, log = Path(folder, "dense.tflite"), Path(folder, "log")
        model.write_bytes(cases.named().file)
        command = [
            *(sys.executable, "-m", "nndriver", "serve", "--log-format", "json"),
            *("--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--max-batch", "8"),
            *("--model", f"{MODEL_NAME}={model}", "--store", f"{folder}/store"),
            *("--limit", f"store_bytes={_STORE_BYTES}", *(["-c", compute] if compute else [])),
        ]
        private = {"NNDRIVER_CACHE_DIR": folder, "NNDRIVER_SERVICE_DIR": folder}
        with log.open("w") as errors:
            process = subprocess.Popen(command, stderr=errors, env=os.environ | private)
        try:
            yield Service(process, log)
        finally:
            process.terminate()
            process.wait()
            print(*log.read_text().splitlines()[:_MOST_LINES_SHOWN], sep="\n")
