"""Changes to bytes, messages, JSON documents and .tflite files. Each takes a `random.Random`."""

import copy
import math
import struct

import numpy as np

from nndriver.formats.tflite import schema
from nndriver.model.types import Lifetime, OperandType
from nndriver.operators import OPERATORS

EDGES = (
    *(0, 1, 2, 3, 4, 5, 7, 8, 16, 17, 64, 127, 128, 255, 256, 1000, 2**15, 2**16, 2**20, 2**24),
    *(2**30, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, -1, -2, -5, -128, -(2**31), -(2**63)),
)
REALS = (
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    1e-45,
    1e-30,
    1e-9,
    1e4,
    1e9,
    3e38,
    math.inf,
    -math.inf,
    math.nan,
)
WORDS = (
    [kind.name for kind in OperandType],
    [lifetime.name for lifetime in Lifetime],
    [*OPERATORS, "tflite:MODEL"],
    ["float32", "float16", "int8", "uint8", "int32", "int64", "bool", "string", "complex64"],
    ["FP32", "FP16", "BF16", "INT8", "UINT8", "INT32", "INT64", "BOOL", "BYTES"],
    ["timeout", "classification", "sequence_id", "sequence_start", "priority", "binary_data"],
)
ODD_WORDS = ("", "x", "y", "\0", "a\nb", "é" * 3000, "{0}%s", "sha256:" + "0" * 64, "1")


def integer(random, old):
    return random.choice((old + 1, old - 1, old * 2, *random.choices(EDGES, k=3)))


def real(random, old):
    return random.choice(
        (old * 2, old * 50, old * 2000, old / 1000, -old, *random.choices(REALS, k=3))
    )


def word(random, old):
    """Mostly another of its own vocabulary."""
    akin = [each for each in WORDS if old in each] or [ODD_WORDS, random.choice(WORDS)]
    return random.choice(random.choice([*akin, *akin, ODD_WORDS]))


def wrapped(number, dtype):
    return np.array(number % 2**64, np.uint64).astype(dtype).item()


def in_bytes(random, content):
    content = bytearray(content or b"\0")
    start, length = random.randrange(len(content)), random.choice((1, 2, 4, 8, 40))
    word_start = start // 4 * 4
    match random.randrange(12):
        case 0:
            del content[start:]
        case 1:
            del content[start : start + length]
        case 2:
            content[start:start] = random.randbytes(length)
        case 3:
            source = random.randrange(len(content))
            content[start : start + length] = content[source : source + length]
        case 4 | 5 | 6:
            content[start] ^= 1 << random.randrange(8)
        case 7:
            content[start] = random.randrange(256)
        case 8:
            content[word_start : word_start + 4] = struct.pack("<f", random.choice(REALS))
        case _:
            content[word_start : word_start + 4] = struct.pack("<I", random.choice(EDGES) % 2**32)
    return bytes(content)


def in_values(random, content):
    """As many bytes as before, with one number of them changed."""
    if len(content) < 4:
        return random.randbytes(len(content))
    start = 4 * random.randrange(len(content) // 4)
    number = integer(random, struct.unpack_from("<i", content, start)[0]) % 2**32
    new = (
        struct.pack("<I", number)
        if random.random() < 0.7
        else struct.pack("<f", random.choice(REALS))
    )
    return content[:start] + new + content[start + 4 :]


def in_list(random, items, filler):
    """Changes its length or order, in place."""
    position = random.randrange(len(items) + 1)
    match random.randrange(5) if items else 0:
        case 0:
            items.insert(position, copy.deepcopy(random.choice(items)) if items else filler)
        case 1:
            items.pop(position - 1)
        case 2:
            random.shuffle(items)
        case 3:
            items += copy.deepcopy(items[:8]) * random.choice((1, 1, 3, 20))
        case _:
            items.clear()


def in_message(random, message):
    """Any field at any depth, in place. Those that are set are likelier."""
    owner, field = random.choice([*_fields(message)])
    value = getattr(owner, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        in_message(random, value[random.choice(WORDS[-1])])
    elif not field.is_repeated:
        if field.message_type and not owner.HasField(field.name):
            value.SetInParent()
        elif field.message_type or random.random() < 0.1:
            owner.ClearField(field.name)
        else:
            setattr(owner, field.name, _scalar(random, field, value))
    elif value and not field.message_type and random.random() < 0.75:
        position = random.randrange(len(value))
        value[position] = _scalar(random, field, value[position])
    else:
        items = [copy.deepcopy(each) for each in value]
        filler = value.add() if field.message_type else _scalar(random, field, None)
        in_list(random, items, copy.deepcopy(filler))
        del value[:]
        value.extend(items)


def _fields(message):
    for field in message.DESCRIPTOR.fields:
        yield message, field
    for field, value in message.ListFields():
        yield from [(message, field)] * 4
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for each in value if field.is_repeated else [value]:
                yield from _fields(each)


def _scalar(random, field, old):
    integers = {
        field.CPPTYPE_ENUM: np.int32,
        field.CPPTYPE_INT32: np.int32,
        field.CPPTYPE_INT64: np.int64,
        field.CPPTYPE_UINT32: np.uint32,
        field.CPPTYPE_UINT64: np.uint64,
    }
    if field.cpp_type in integers:
        return wrapped(integer(random, old or 0), integers[field.cpp_type])
    if field.type == field.TYPE_BYTES:
        return random.choice((in_values, in_values, in_bytes))(random, old or b"")
    if field.type == field.TYPE_STRING:
        return word(random, old)
    return not old if field.type == field.TYPE_BOOL else real(random, old or 0.0)


def in_document(random, document):
    """Unlike a message, it can hold a value of the wrong type."""
    owner, key = random.choice([*_places(document)])
    old = owner[key]
    if random.random() < 0.4:
        odd = (
            None,
            True,
            [],
            {},
            [[1]],
            "7",
            1.5,
            10**400,
            "\ud800",
            {"main": old},
            [old],
            math.nan,
        )
        owner[key] = random.choice(odd)
    elif isinstance(old, list):
        in_list(random, old, 0)
    elif isinstance(old, int):
        owner[key] = integer(random, old)
    elif isinstance(old, float | str):
        owner[key] = (real if isinstance(old, float) else word)(random, old)
    else:
        del owner[key]


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def in_tflite(random, root):
    """A field of the schema's ModelT, in place. The result may not fit the schema's types."""
    table = random.choice([*_tables(root)])
    names = [name for name, value in vars(table).items() for _ in range(1 + 5 * _is_set(value))]
    if not names:
        return
    old = getattr(table, name := random.choice(names))
    if name in ("builtinCode", "deprecatedBuiltinCode"):
        table.builtinCode = random.randrange(165)
        table.deprecatedBuiltinCode = min(table.builtinCode, 127)
    elif name == "type":
        table.type = random.randrange(21)
    elif name == "quantization" and old is None:
        table.quantization = schema.QuantizationParametersT(scale=[0.5], zeroPoint=[1])
    else:
        setattr(table, name, _changed(random, name, old))


def _is_set(value):
    return value is not None and (not np.isscalar(value) or bool(value))


def _tables(value):
    if isinstance(value, list):
        for each in value:
            yield from _tables(each)
    elif hasattr(value, "__dict__"):
        is_weighty = isinstance(value, schema.TensorT | schema.OperatorT)
        yield from [value] * (3 if is_weighty or "Options" in type(value).__name__ else 1)
        yield from _tables([*vars(value).values()])


def _changed(random, name, old):
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return wrapped(integer(random, old), np.int32)
    if isinstance(old, float):
        return real(random, old)
    if isinstance(old, bytes):
        return word(random, "")
    if old is None and name in ("shapeSignature", "intermediates", "newShape"):
        return [wrapped(each, np.int32) for each in random.choices(EDGES, k=random.randrange(4))]
    if isinstance(old, list):
        in_list(random, old, 0)
        return old
    if not isinstance(old, np.ndarray) or random.random() < 0.05:
        return None
    if old.dtype == np.uint8:
        change = random.choice((in_values, in_values, in_values, in_bytes))
        return np.frombuffer(change(random, old.tobytes()), np.uint8)
    items = old.tolist()
    if items and random.random() < 0.75:
        position = random.randrange(len(items))
        if old.dtype.kind == "f":
            items[position] = real(random, items[position])
        else:
            items[position] = wrapped(integer(random, items[position]), old.dtype)
    else:
        in_list(random, items, 1)
    with np.errstate(over="ignore"):
        return np.array(items, old.dtype)
