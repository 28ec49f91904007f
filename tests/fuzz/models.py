"""Takes mutated models through load, support query, prepare and execute."""

import copy
import json
import math
import struct
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import DecodeError

import nndriver
from nndriver.formats.tflite import schema
from nndriver.graph.validation import validate
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import model_pb2
from tests.fuzz import mutations, seeds
from tests.support.messages import decode_model
from tests.support.models import noise

MOST_ELEMENTS = 2**22
LOOP_SECONDS = 0.3
WALK_STEPS = 12
OPENCL_SHARE = 0.02

device_of = cache(nndriver.open)


def _times(random):
    return range(random.choice((1, 1, 1, 2, 2, 4)))


def _file_seed(random, case):
    case.seed = random.choice(random.choice(seeds.FAMILIES))
    return random.choice((seeds.tflite, seeds.with_stated_shapes))(case.seed)


def _list_seed(random, case):
    case.seed = random.choice(random.choice(seeds.LIST_FAMILIES))
    message, inputs = seeds.operation_list(case.seed)
    return copy.deepcopy(message), inputs


def _in_bytes(random, content):
    for _ in _times(random):
        content = mutations.in_bytes(random, content)
    return content


def tflite_bytes(random, case):
    content, inputs = _file_seed(random, case)
    _use(random, case, _loading(case, _in_bytes(random, content)), inputs)


def tflite_fields(random, case):
    content, inputs = _file_seed(random, case)
    changed = unchanged = seeds.packed(schema.ModelT.InitFromPackedBuf(content, 0))
    while changed == unchanged:
        root = schema.ModelT.InitFromPackedBuf(content, 0)
        for _ in _times(random):
            mutations.in_tflite(random, root)
        changed = _packed(root) or unchanged
    if random.random() < 0.8:
        return _use(random, case, _loading(case, changed), inputs)
    message = pb.Model(tflite=changed, batch=random.choice((1, 2, 3, 2**16, 2**31)))
    _use(random, case, lambda: decode_model(message), inputs)


def tflite_walk(random, case):
    """Keeps only the changes that the validator passes, so that they all reach the backends."""
    content, inputs = _file_seed(random, case)
    for _ in range(WALK_STEPS):
        case.stage, root = "mutation", schema.ModelT.InitFromPackedBuf(content, 0)
        mutations.in_tflite(random, root)
        if changed := _packed(root):
            case.stage = "load"
            content = (
                changed if _is_valid(partial(nndriver.Model.from_tflite, changed)) else content
            )
    _use(random, case, _loading(case, content), inputs)


def _packed(root):
    """None where the schema's types cannot hold it."""
    with suppress(TypeError, AttributeError, OverflowError, struct.error):
        return seeds.packed(root)


def _is_valid(load):
    """Nor may it have become opaque."""
    try:
        validate(model := load())
    except nndriver.DriverError:
        return False
    return not any(each.type.startswith("tflite:") for each in model.main.operations)


def json_text(random, case):
    message, inputs = _list_seed(random, case)
    text = bytearray(json.dumps(_as_document(message), separators=",:").encode())
    digits = [position for position, each in enumerate(text) if chr(each).isdigit()]
    if random.random() < 0.5:
        text = _in_bytes(random, text)
    else:
        position = random.choice(digits)
        text[position : position + 1] = str(random.choice(mutations.EDGES)).encode()
    _use(random, case, _loading(case, text), inputs)


def json_fields(random, case):
    message, inputs = _list_seed(random, case)
    document = _as_document(message)
    for _ in _times(random):
        if document:
            mutations.in_document(random, document)
    _use(random, case, _loading(case, json.dumps(document).encode()), inputs)


def wire_bytes(random, case):
    message, inputs = _list_seed(random, case)
    content, changed = message.SerializeToString(), None
    while changed is None:  # What does not parse never reaches the driver.
        with suppress(DecodeError):
            changed = model_pb2.OperationList.FromString(_in_bytes(random, content))
    _use(random, case, lambda: nndriver.Model.from_operation_list(changed), inputs)


def wire_fields(random, case):
    message, inputs = _list_seed(random, case)
    for _ in _times(random):
        _in_list(random, message)
    model = pb.Model(operation_list=message, batch=random.choice((1,) * 9 + (2, 2**31)))
    _use(random, case, lambda: decode_model(model), inputs)


def wire_walk(random, case):
    message, inputs = _list_seed(random, case)
    case.stage = "load"
    for _ in range(WALK_STEPS):
        _in_list(random, changed := copy.deepcopy(message))
        if _is_valid(partial(nndriver.Model.from_operation_list, changed)):
            message = changed
    _use(random, case, partial(nndriver.Model.from_operation_list, message), inputs)


def _in_list(random, message):
    """The values of parameters matter most."""
    constants = [each for each in message.main.operands if 0 < len(each.data) <= 64]
    if constants and random.random() < 0.5:
        operand = random.choice(constants)
        operand.data = mutations.in_values(random, operand.data)
    else:
        mutations.in_message(random, message)


def _as_document(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _loading(case, content):
    (path := case.folder / "model").write_bytes(content)
    return lambda: nndriver.Model.load(path)


def _use(random, case, load, inputs):
    case.stage = "load"
    model, device = load(), device_of("litert,reference")
    if (draw := random.random()) < OPENCL_SHARE:
        device = device_of("opencl,litert,reference")
    elif draw < 0.2:
        device = device_of("reference,litert")
    elif draw < 0.4:  # As behind a GPU.
        model = replace(model, whole_file=None)
    case.stage = "support"
    device.explain_support(model)
    case.stage = "prepare"
    prepared = device.prepare(model)
    case.stage = "execute"
    for is_odd in (False, True):
        given = zip(prepared.inputs, [*inputs, *[None] * len(prepared.inputs)], strict=False)
        arrays = [_input(random, info, usual, is_odd) for info, usual in given]
        outputs = prepared.execute_async(arrays, loop_timeout=LOOP_SECONDS).result()
        assert [each.dtype for each in outputs] == [each.dtype for each in prepared.outputs]
        case.stage = "execute with odd values"
    with prepared.stream() as stream:
        case.stage = "stream"
        if model.variables.written and not model.referenced:
            stream.execute(arrays)
            stream.execute(arrays)


def _input(random, info, usual, is_odd):
    """The seed's own where that still fits."""
    likely = (2,) if usual is None else usual.shape
    shape = likely if info.shape is None else info.shape
    free = (random.choice((0, 1, 3, 300)) if is_odd else n for n in (*likely, *[2] * 16))
    shape = tuple(
        other if extent < 0 else extent for extent, other in zip(shape, free, strict=False)
    )
    if math.prod(max(extent, 1) for extent in shape) > MOST_ELEMENTS:
        return None
    if info.dtype.kind in "Oc":
        return np.full(shape, b"cat" if info.dtype.kind == "O" else 1, info.dtype)
    fits = usual is not None and (usual.dtype, usual.shape) == (info.dtype, shape)
    array = usual if fits else noise(shape, info.dtype)
    if is_odd and array.size and info.dtype.kind != "b" and random.random() < 0.7:
        array = array.copy()
        with np.errstate(over="ignore"):
            array.reshape(-1)[random.randrange(array.size)] = (
                random.choice(mutations.REALS)
                if info.dtype.kind == "f"
                else mutations.wrapped(random.choice(mutations.EDGES), info.dtype)
            )
    return array
