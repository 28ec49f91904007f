"""perf_analyzer against this service and against Triton, on the CPU and in alternating rounds.

    python -m venv peer && peer/bin/pip install nvidia-pytriton perf-analyzer ai-edge-litert
    python benchmarks/against_triton.py peer MODEL.tflite

The model needs one input, one output and a batch axis. Triton runs it through LiteRT in its Python
backend, in two ways: one instance with a thread for each core, and one instance for each core. The
ratio is to the better of them. The second table has the servers' CPU time, which depends less on
the machine's other work. perf-analyzer needs glibc 2.38, or pip installs an empty package.
"""

import csv
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
import typer
from google.protobuf import text_format
from large_weights import descendants
from measuring import error_of, show
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

_CORES = len(os.sched_getaffinity(0))
_PEERS = {"triton_threads": (1, _CORES), "triton_instances": (_CORES, 1)}
"""Each one's instances, and the threads of an instance."""
_CASES = {
    "1 in flight": ["--concurrency-range", "1"],
    "8 in flight": ["--concurrency-range", "8"],
    "8 in flight, shared memory": ["--concurrency-range", "8", "--shared-memory", "system"],
    "2 in flight, batch 8": ["--concurrency-range", "2", "-b", "8"],
}
_START_SECONDS = 120
_PATHS = "import json, site, sys; print(json.dumps([site.getsitepackages()[0], sys.base_prefix]))"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, address, log, environment=None):
    """Gives a client, once the server is ready."""
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process,
        triton.InferenceServerClient(address) as client,
    ):
        try:
            end = time.monotonic() + _START_SECONDS
            while not is_ready(client):
                if process.poll() is not None or time.monotonic() > end:
                    sys.exit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


def is_ready(client):
    with suppress(InferenceServerException):
        return client.is_server_ready()
    return False


def serving_triton(peer, file, config, port, folder):
    """`config` is ours, so that both servers describe the same tensors."""
    packages, prefix = json.loads(subprocess.check_output([peer / "bin/python", "-c", _PATHS]))
    root, version = Path(packages, "pytriton/tritonserver"), Path(packages).parent.name
    stub = root / "python_backend_stubs" / version.removeprefix("python")
    shutil.copytree(root / "backends", folder / "backends")
    shutil.copy(stub / "triton_python_backend_stub", folder / "backends/python")
    for name, (instances, threads) in _PEERS.items():
        (model := folder / "models" / name / "1").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("triton_peer.py"), model / "model.py")
        theirs = model_config_pb2.ModelConfig(
            backend="python",
            max_batch_size=config.max_batch_size,
            input=config.input,
            output=config.output,
            instance_group=[{"kind": "KIND_CPU", "count": instances}],
        )
        theirs.parameters["file"].string_value = str(file.absolute())
        theirs.parameters["threads"].string_value = str(threads)
        (model.parent / "config.pbtxt").write_text(text_format.MessageToString(theirs))
    command = [
        root / "bin/tritonserver",
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={folder / 'backends'}",
        "--backend-config=python,shm-default-byte-size=8388608",
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}"),
        *("--allow-http=false", "--allow-metrics=false"),
    ]
    environment = os.environ | {
        "LD_LIBRARY_PATH": f"{prefix}/lib:{packages}/nvidia_pytriton.libs",
        # The backend takes its packages from the first Python on the path.
        "PATH": f"{peer.absolute()}/bin:{os.environ['PATH']}",
    }
    return serving(command, f"127.0.0.1:{port}", folder / "triton.log", environment)


def answer_of(client, model):
    """To two rows of noise, which are the same each time."""
    metadata = client.get_model_metadata(model)
    ((given,), (output,)) = metadata.inputs, metadata.outputs
    shape, dtype = [2, *given.shape[1:]], triton_to_np_dtype(given.datatype)
    rows = np.random.default_rng(0).uniform(0, 127, shape).astype(dtype)
    tensor = triton.InferInput(given.name, shape, given.datatype).set_data_from_numpy(rows)
    return client.infer(model, [tensor]).as_numpy(output.name)


def rows_per_second(peer, port, model, options, window_ms, report):
    """Over three windows. The rounds, and not perf_analyzer, deal with variation."""
    command = [peer / "bin/perf_analyzer", "-i", "grpc", "-u", f"127.0.0.1:{port}", "-m", model]
    command += ["-p", str(window_ms), "--stability-percentage", "999", "-f", report, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"perf_analyzer failed on {model}:\n{result.stdout}{result.stderr}")
    (row,) = csv.DictReader(report.read_text().splitlines())
    return float(row["Inferences/Second"])


def totals(client, model):
    """The CPU milliseconds of both servers, of which one is idle, and the model's rows so far."""
    ticks = 0
    for pid in descendants(os.getpid())[1:]:
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12])
    (counts,) = client.get_inference_statistics(model).model_stats
    return np.array([1e3 * ticks / os.sysconf("SC_CLK_TCK"), counts.inference_count])


def main(peer: Path, model: Path, rounds: int = 3, window_ms: int = 400):
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        address = f"127.0.0.1:{(our_port := free_port())}"
        command = [sys.executable, "-m", "nndriver", "serve", "--listen", address]
        command += ["--compute", "litert", "--model", f"nndriver={model}", "--allow-shared-memory"]
        ours = cleanup.enter_context(serving(command, address, folder / "nndriver.log"))
        config, their_port = ours.get_model_config("nndriver").config, free_port()
        theirs = cleanup.enter_context(serving_triton(peer, model, config, their_port, folder))
        for name in _PEERS:
            error = error_of([answer_of(ours, "nndriver")], [answer_of(theirs, name)])
            print(f"The error of our answer against that of {name}: {error:g}")
        servers = {"nndriver": (ours, our_port)} | dict.fromkeys(_PEERS, (theirs, their_port))
        rate_rows, cost_rows = [], []
        for case, options in _CASES.items():
            samples, spent = {name: [] for name in servers}, dict.fromkeys(servers, 0)
            for _ in range(rounds):
                for name, (client, port) in servers.items():
                    before = totals(client, name)
                    rate = rows_per_second(peer, port, name, options, window_ms, folder / "out.csv")
                    samples[name].append(rate)
                    spent[name] += totals(client, name) - before
            rates = {name: statistics.median(each) for name, each in samples.items()}
            ratio = rates["nndriver"] / max(rates[name] for name in _PEERS)
            rate_rows.append({"rows a second": case, **rates, "ratio": ratio})
            costs = {name: milliseconds / rows for name, (milliseconds, rows) in spent.items()}
            cost_rows.append({"CPU ms a row": case, **costs})
        show(rate_rows)
        show(cost_rows)


if __name__ == "__main__":
    typer.run(main)
