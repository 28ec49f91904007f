"""Loads, prepares, runs and releases a model with large weights, while a small one keeps running.

It reports memory as a multiple of the file, and the longest that the small model had to wait.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import nndriver
from nndriver import budget
from nndriver.formats.tflite.writer import TfliteWriter


def write_model(path: Path, layers: int, mebibytes: float, free_batch: bool) -> None:
    """Each layer averages its inputs, so ones come out where ones go in."""
    width = round((mebibytes * 2**20 / 4 / layers) ** 0.5)
    shape, writer = (-1 if free_batch else 1, width), TfliteWriter()
    weights = np.full((width, width), 1 / width, np.float32)
    first = last = writer.tensor(shape)
    for _ in range(layers):
        operands, last = [last, writer.constant(weights), -1], writer.tensor(shape)
        writer.operator("FULLY_CONNECTED", operands, [last], "FullyConnected")
    writer.set_boundary([first], [last])
    path.write_bytes(writer.to_content())


def descendants(pid: int) -> list[int]:
    children = []
    for each in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += map(int, each.read_text().split())
    return [pid, *(each for child in children for each in descendants(child))]


def used_bytes() -> int:
    """The private memory of this process and its service, and their memfds, each counted once."""
    private, sizes = 0, {}
    for pid in descendants(os.getpid()):
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{pid}/status").read_text()
            private += int(status.split("RssAnon:")[1].split()[0]) * 1024
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if str(link.readlink()).startswith("/memfd:"):
                        sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return private + sum(sizes.values())


@dataclass
class Extremes:
    peak_bytes: int = 0
    longest_seconds: float = 0


@contextmanager
def watching(small: nndriver.PreparedModel) -> Iterator[Extremes]:
    extremes, done = Extremes(), threading.Event()

    def watch() -> None:
        inputs, last = [np.ones(small.inputs[0].shape or (), np.float32)], time.perf_counter()
        while not done.wait(0.001):
            small.execute(inputs)
            extremes.longest_seconds = max(extremes.longest_seconds, time.perf_counter() - last)
            extremes.peak_bytes = max(extremes.peak_bytes, used_bytes())
            last = time.perf_counter()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield extremes
    finally:
        done.set()
        thread.join()


@contextmanager
def devices(way: str, folder: Path) -> Iterator[tuple[nndriver.Device, nndriver.Device]]:
    """One for the large model, and one for the small."""
    if way == "in-process":
        yield (device := nndriver.open("litert")), device
        return
    address, is_shared = f"unix:{folder}/nn.sock", way == "shared-memory"
    command = [sys.executable, "-m", "nndriver", "serve", "-c", "litert", "--listen", address]
    with subprocess.Popen([*command, "--store", f"{folder}/store", "-n", folder.name]) as service:
        try:
            yield (*(nndriver.connect(address, 60, shared_memory=is_shared) for _ in range(2)),)
        finally:
            service.terminate()


def measure(
    device: nndriver.Device, other: nndriver.Device, path: Path, batches: int, taken_apart: bool
) -> None:
    size = path.stat().st_size
    write_model(small_path := path.with_name("small.tflite"), 1, 0.001, False)
    small = other.prepare(nndriver.Model.load(small_path))
    before, start = used_bytes(), time.perf_counter()
    with watching(small) as extremes:
        model = nndriver.Model.load(path)
        prepared = device.prepare(replace(model, whole_file=None) if taken_apart else model)
        seconds = time.perf_counter() - start
        for batch in range(1, batches + 1):
            ones = np.ones((batch, (prepared.inputs[0].shape or ())[1]), np.float32)
            np.testing.assert_allclose(prepared.execute([ones])[0], ones, 1e-2)
        held, charged = used_bytes() - before, budget.bytes_in_use()
        prepared.release()
        del model, prepared
    time.sleep(1)  # A service frees in the background.
    print(
        f"prepare {seconds:.2f} s, peak {(extremes.peak_bytes - before) / size:.2f}x, "
        f"held {held / size:.2f}x, charged here {charged / size:.2f}x, "
        f"left {(used_bytes() - before) / size:.2f}x, "
        f"longest wait {extremes.longest_seconds * 1e3:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=float, default=256)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--batches", type=int, default=1, help="how many batch sizes to run")
    parser.add_argument("--taken-apart", action="store_true", help="as behind another backend")
    ways = ["in-process", "shared-memory", "grpc"]
    parser.add_argument("--way", choices=ways, default=ways[0])
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.file:
        with devices(options.way, options.file.parent) as both:
            return measure(*both, options.file, options.batches, options.taken_apart)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.tflite")
        write_model(path, options.layers, options.mebibytes, options.batches > 1)
        subprocess.run([sys.executable, *sys.argv, "--file", path], check=True)


if __name__ == "__main__":
    main()
