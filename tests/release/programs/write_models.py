"""write_models.py FOLDER. It runs under the released tree only, and `tests` is that tree's."""

import json
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np

from tests.support.models import NONE, Builder, noise
from tests.support.nets import built
from tests.tflite import stateful


def negation():
    b = Builder()
    return b.document(b.op("NEG", b.input([0], name="x")))


def large_negation():
    b = Builder()
    return b.document(b.op("NEG", b.input([2**18])))


def dense():
    b = Builder()
    weights, bias = b.constant(noise((8, 16))), b.constant(noise((8,)))
    return b.document(b.op("NEG", b.op("FULLY_CONNECTED", b.input([1, 16]), weights, bias, NONE)))


def large(n):
    """4 MiB of weights."""
    x = n.input((1, 1024))
    return n.op("FULLY_CONNECTED", x, *n.weights(x, (1024, 1024)), table="FullyConnected")


def large_state(n):
    """Its variable has 128 KiB, so it stays on the device. Each run negates it."""
    size = 2**15

    def initialise(net):
        net.op("ASSIGN_VARIABLE", stateful.handle(net), np.arange(size, dtype=np.float32), count=0)
        return []

    n.op("CALL_ONCE", table="CallOnce", count=0, to=[], initSubgraphIndex=n.subgraph(initialise))
    value = n.op("READ_VARIABLE", stateful.handle(n), to=(np.float32, 0, 0))
    n.writer.operator("NEG", [value], [negated := n.tensor((size,))])
    n.op("ASSIGN_VARIABLE", stateful.handle(n), negated, count=0)
    return n.binary("ADD", n.op("SLICE", value, [size - 2], [2]), n.input((2,)))


folder = Path(sys.argv[1])
for name in ("digits.tflite", "negated_rsqrt.json"):
    shutil.copy(files("nndriver.demo") / name, folder)
for write in (negation, large_negation, dense):
    (folder / f"{write.__name__}.json").write_text(json.dumps(write()))
for build in (large, large_state, stateful.accumulator, stateful.two_signatures):
    (folder / f"{build.__name__}.tflite").write_bytes(built(build)[0])
(folder / "free.tflite").write_bytes(built(lambda n: n.op("NEG", n.input((1, -4))))[0])
