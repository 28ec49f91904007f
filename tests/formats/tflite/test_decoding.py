"""The quick flatbuffer reader, against LiteRT's generated one."""

from pathlib import Path

import numpy as np

import nndriver
from nndriver.budget import Charge
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.decoding import decode
from nndriver.formats.tflite.writer import TfliteWriter

DIGITS = Path(nndriver.__file__).parent / "demo/digits.tflite"


def plain(value):
    if isinstance(value, list):
        return [*map(plain, value)]
    if isinstance(value, tuple):
        return plain(np.int32(value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.tobytes()
    return (type(value), plain([*vars(value).values()])) if hasattr(value, "__dict__") else value


def assert_decoded_alike(content):
    assert plain(decode(content, Charge())) == plain(schema.ModelT.InitFromPackedBuf(content, 0))


def test_common_fields():
    assert_decoded_alike(DIGITS.read_bytes())


def test_common_options():
    writer = TfliteWriter()
    for name in ("Add", "Sub", "Mul"):
        writer.operator(name.upper(), [], [], name, fusedActivationFunction=3)
    for options in ({"keepNumDims": True}, {"weightsFormat": 1, "asymmetricQuantizeInputs": True}):
        operator = writer.operator("FULLY_CONNECTED", [], [], "FullyConnected", **options)
    operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    operator.builtinOptions2 = schema.StableHLOCompositeOptionsT("name", 2, [1, 2])
    assert_decoded_alike(writer.to_bytes())


def test_rare_fields():
    writer = TfliteWriter()
    x = writer.tensor([-1, 2], np.int8, scales=[0.5, 2], axis=1, variable=True)
    y = writer.tensor([])
    writer.subgraph.tensors[y].externalBuffer = 7
    writer.root.buffers[0].offset = 2**40
    for offset in (0, 9):
        operator = writer.operator("SQUEEZE", [x], [y], "Squeeze", squeezeDims=[1])
        operator.largeCustomOptionsOffset, operator.intermediates = offset, [x]
    assert_decoded_alike(writer.to_bytes())


def test_signatures():
    writer, names = TfliteWriter(), [schema.TensorMapT("x", 2), schema.TensorMapT("y", 0)]
    writer.root.signatureDefs = [
        schema.SignatureDefT(names, [], "first", 0),
        schema.SignatureDefT(None, names, "second", 5),
    ]
    assert_decoded_alike(writer.to_bytes())
