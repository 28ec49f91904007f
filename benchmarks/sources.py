"""Models by name: `net.tflite`, `net.tflite:32`, `resnet50:32` or `resnet50:1:half`.

    python benchmarks/sources.py SOURCE... --level normal

tunes them, as `nndriver tune` does for files.
"""

import typer

import nndriver
from nndriver.backend.contract import TuningLevel
from nndriver.backend.discovery import start_backends
from nndriver.tools.tuning import tune_model


def load_source(source):
    """The model, and whether it is to run in half precision."""
    name, *options = source.split(":")
    batch, half = int(options[0]) if options else 1, "half" in options
    if name.endswith(".tflite"):
        model = nndriver.Model.load(name)
        return nndriver.with_batch(model, batch) if batch > 1 else model, half
    import topologies  # Here, so that files need no torch.

    return topologies.build(name, batch).model, half


def tune(sources: list[str], level: str = "normal"):
    backends = start_backends("opencl,litert")
    for source in sources:
        model, half = load_source(source)
        print(source, *tune_model(model, backends, half, TuningLevel[level.upper()], lambda *_: 0))


if __name__ == "__main__":
    typer.run(tune)
