"""`nndriver run` on a folder of photos, against the speed at which all cores only decode them.

One of the photos is cut short. It must be named, and every other must get its line.

python benchmarks/photo_folder.py MODEL.tflite
"""

import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import typer
from measuring import show, timed
from PIL import Image

import nndriver
from nndriver.compiler.executable import describe_model
from nndriver.formats.metadata import Metadata
from nndriver.tools.inputs.pixels import PixelEncoder
from nndriver.tools.inputs.preprocessing import Preprocessing
from nndriver.tools.media.images import read_photo

_DISTINCT = 8
_FEW = 16  # The fewest that `run` takes in batches, as it does many.
_DAMAGED = "000001.jpg"


def made_up_photo(width, height, seed):
    """A JPEG with shapes at several scales and some grain, about 2 bits a pixel as a camera's."""
    random, pixels = np.random.default_rng(seed), np.full((height, width, 3), 128, np.float32)
    for step, strength in ((256, 90), (32, 40), (4, 16), (1, 6)):
        shape = max(height // step, 1), max(width // step, 1), 3
        noise = Image.fromarray(random.integers(0, 256, shape, np.uint8))
        smooth = np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC), np.float32)
        pixels += (smooth - 128) * (strength / 128)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        file := io.BytesIO(), "JPEG", quality=92
    )
    return file.getvalue()


def fill(folder, count, photos):
    """With hard links, which spare the disk. Every reader finds them in the page cache."""
    folder.mkdir()
    paths = [folder / f"{number:06}.jpg" for number in range(count)]
    originals = paths[2 : 2 + _DISTINCT]
    for path, photo in zip(originals, photos, strict=False):
        path.write_bytes(photo)
    content = originals[0].read_bytes()
    (folder / _DAMAGED).write_bytes(content[: len(content) // 2])
    for number, path in enumerate(paths):
        if not path.exists():
            path.hardlink_to(originals[number % len(originals)])
    return paths


def decode(path):
    with suppress(OSError), Image.open(path) as image:
        image.load()


def preprocess(encoder, path):
    with suppress(nndriver.DriverError):
        encoder.encode(read_photo(path, encoder.least_side))


def run(model, folder, count, options):
    """Seconds for the whole command, and its last line."""
    command = [sys.executable, "-m", "nndriver", "run", model, "-i", folder, "--json", *options]
    seconds, done = timed(partial(subprocess.run, command, capture_output=True, text=True))
    assert done.returncode == 0 and f"skipped {_DAMAGED}" in done.stderr, done.stderr
    assert len({json.loads(line)["file"] for line in done.stdout.splitlines()}) == count - 1
    return seconds, done.stderr.splitlines()[-1]


def main(
    model: Path,
    count: int = typer.Option(1000, min=_FEW),
    width: int = 4032,
    height: int = 3024,
    rounds: int = 1,
    compute: str = "",
):
    info = describe_model(nndriver.Model.load(model))[0][0]
    encoder, cores = PixelEncoder(info, Preprocessing(), Metadata()), len(os.sched_getaffinity(0))
    options, samples = ["--compute", compute] if compute else [], []
    with tempfile.TemporaryDirectory() as folder, Pool(cores) as pool:
        photos = pool.map(partial(made_up_photo, width, height), range(_DISTINCT))
        many, few = Path(folder, "many"), Path(folder, "few")
        paths = fill(many, count, photos)
        fill(few, _FEW, [made_up_photo(64, 48, 0)] * _DISTINCT)
        pool.map(decode, paths[: 2 * cores], 1)
        run(model, few, _FEW, options)  # Fills the cache of compiled kernels.
        print(f"{count} photos of {width}x{height}, {paths[2].stat().st_size / 1e6:.2f} MB each")
        for _ in range(rounds):
            whole = timed(pool.map, decode, paths, 4)[0]
            reduced = timed(pool.map, partial(preprocess, encoder), paths, 4)[0]
            seconds, summary = run(model, many, count, options)
            samples.append((whole, reduced, seconds, run(model, few, _FEW, options)[0]))
    names = (
        f"decode in full, {cores} processes",
        f"decode and resize as run does, {cores} processes",
        "nndriver run, with its start",
    )
    *medians, start = [statistics.median(each) for each in zip(*samples, strict=True)]
    show(
        [
            {
                "way": name,
                "seconds": seconds,
                "photos a second": count / seconds,
                "of decoding": medians[0] / seconds,
                "of decoding and resizing": medians[1] / seconds,
            }
            for name, seconds in zip(names, medians, strict=True)
        ]
    )
    print(summary)
    print(f"On {_FEW} tiny photos, run takes {start:.2f} s: that is its start and its exit.")


if __name__ == "__main__":
    typer.run(main)
