"""The speed models in stock LiteRT with the delegate, beside the same backend in process.

python benchmarks/delegate.py FOLDER --compute opencl,litert
"""

import json
import runpy
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import typer
from ai_edge_litert.interpreter import Interpreter, load_delegate
from measuring import error_of, median_milliseconds
from suite import SPEED_MODELS, random_inputs, read_manifest

import nndriver

_BUILD = Path(__file__).parents[1] / "native" / "build.py"
_ALLOWED_RATIO, _ALLOWED_US = 1.2, 30
_COLUMNS = ("in_process_us", "delegate_us", "invoke_us", "allowed_us", "partitions", "error")


@contextmanager
def serving(compute):
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/nn.sock"
        command = ["serve", "--listen", address, "--compute", compute, "--store", ""]
        with subprocess.Popen([sys.executable, "-m", "nndriver", *command]) as service:
            try:
                nndriver.connect(address, timeout=120).close()
                yield address
            finally:
                service.terminate()


def compare(path, inputs, device, delegate):
    """`delegate_us` has Python's set_tensor and get_tensor around `invoke_us`."""
    prepared = device.prepare(nndriver.Model.load(path))
    interpreter = Interpreter(str(path), experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    sources = [each["index"] for each in interpreter.get_input_details()]
    results = [each["index"] for each in interpreter.get_output_details()]

    def through_delegate(arrays):
        for index, array in zip(sources, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    runs = {"in_process_us": prepared.execute, "delegate_us": through_delegate}
    runs["invoke_us"] = lambda _: interpreter.invoke()
    row = {name: 1e3 * ms for name, ms in median_milliseconds(runs, inputs).items()}
    return row | {
        "allowed_us": _ALLOWED_RATIO * row["in_process_us"] + _ALLOWED_US,
        "partitions": sum(x["op_name"] == "DELEGATE" for x in interpreter._get_ops_details()),
        "error": error_of(through_delegate(inputs), prepared.execute(inputs)),
    }


def main(folder: Path, compute: str = "opencl,litert", only: str = "", output: Path | None = None):
    """FOLDER has the models and manifest.json. --only keeps those with that in their names."""
    library = runpy.run_path(str(_BUILD))["build_library"]("delegate")
    manifest, rows = read_manifest(folder), {}
    with serving(compute) as address, nndriver.open(compute) as device:
        delegate = load_delegate(str(library), {"server": address})
        print(f"{'model':34}", *(f"{each:>13}" for each in _COLUMNS), " within")
        for name in (each for each in SPEED_MODELS if only in each):
            inputs = random_inputs(manifest[name], 0)
            row = rows[name] = compare(folder / f"{name}.tflite", inputs, device, delegate)
            cells = (f"{row[each]:13.{2 if each == 'error' else 5}g}" for each in _COLUMNS)
            print(f"{name:34}", *cells, f" {row['delegate_us'] <= row['allowed_us']}", flush=True)
            if output:
                output.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    typer.run(main)
