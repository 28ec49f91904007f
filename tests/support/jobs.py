"""Runs commands in this process, and makes the models and media that they read."""

import json
import struct
import wave
import zipfile
from dataclasses import dataclass
from importlib.resources import files

import flatbuffers
import numpy as np
import pytest
from PIL import Image

from nndriver.cli import app
from nndriver.demo.digits import draw_digit
from nndriver.formats.tflite import schema
from tests.support.nets import FLOAT, Net

DIGITS = files("nndriver.demo") / "digits.tflite"


@dataclass
class Printed:
    out: str
    err: str

    def json(self):
        return json.loads(self.out)

    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """In `tmp_path`, on LiteRT unless a backend is named. A failure raises its DriverError."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        backend = [] if {"-c", "--server"} & {*arguments} else ["-c", "litert"]
        assert not app([*map(str, arguments), *backend], standalone_mode=False)
        return Printed(*capsys.readouterr())

    return run


def digit_image(digit, seed=0):
    pixels = draw_digit(digit, np.random.default_rng(seed))[..., 0] * 255
    return Image.fromarray(pixels.astype(np.uint8)).resize((60, 60))


def write_wav(path, samples, rate=16000, width=2):
    """`samples` are [time] or [time, channels], from -1 to 1. A width of None writes floats."""
    samples = np.reshape(samples, (len(samples), -1))
    if width is None:
        data = samples.astype("<f4").tobytes()
    elif width == 1:
        data = np.rint(samples * 128 + 128).astype(np.uint8).tobytes()
    else:
        whole = np.rint(samples * 2 ** (8 * width - 1)).astype("<i4")
        data = whole.reshape(-1, 1).view(np.uint8)[:, :width].tobytes()
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], width or 4, rate, 0, "NONE", ""))
        file.writeframes(data)
    if width is None:
        content = path.read_bytes()
        path.write_bytes(content[:20] + struct.pack("<H", 3) + content[22:])


def flatbuffer(fields):
    """A table is a dict by position, and a list holds tables. Scalars and vectors are NumPy's."""
    builder = flatbuffers.Builder()

    def pack(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            tables = [*map(pack, value)]
            builder.StartVector(4, len(tables), 4)
            for each in reversed(tables):
                builder.PrependUOffsetTRelative(each)
            return builder.EndVector()
        offsets = {at: pack(x) for at, x in value.items() if not isinstance(x, np.generic)}
        builder.StartObject(max(value, default=0) + 1)
        for at, each in value.items():
            if at in offsets:
                builder.PrependUOffsetTRelativeSlot(at, offsets[at], 0)
            else:
                getattr(builder, f"Prepend{each.dtype.name.title()}Slot")(at, each.item(), None)
        return builder.EndObject()

    builder.Finish(pack(fields))
    return np.frombuffer(builder.Output(), np.uint8)


def normalized(mean, deviation):
    """A subgraph's metadata, as `sampled_at` is."""
    return {2: [{4: [{0: np.uint8(1), 1: {0: np.float32(mean), 1: np.float32(deviation)}}]}]}


def sampled_at(rate, channels=1):
    return {2: [{3: {0: np.uint8(4), 1: {0: np.uint32(rate), 1: np.uint32(channels)}}}]}


def write_model(path, build, metadata=None, packed=()):
    """`metadata` is that of the subgraph, or raw bytes. `packed` has files' names and contents."""
    net = Net()
    outputs = build(net)
    net.writer.set_boundary(net.inputs, outputs if isinstance(outputs, list) else [outputs])
    if metadata is not None:
        root, buffer = net.writer.root, schema.BufferT()
        buffer.data = flatbuffer({3: [metadata]}) if isinstance(metadata, dict) else metadata
        root.metadata = [schema.MetadataT("TFLITE_METADATA", len(root.buffers))]
        root.buffers.append(buffer)
    path.write_bytes(net.writer.to_content()[:])
    if packed:
        with zipfile.ZipFile(path, "a") as archive:
            for name, content in packed.items():
                archive.writestr(name, content)
    return path


def echo(shape, kind=FLOAT):
    """Builds a model that gives its input back."""
    return lambda n: n.op("RESHAPE", n.input(shape, kind), list(shape))
