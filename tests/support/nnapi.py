"""libneuralnetworks.so through ctypes, with the types and constants of its own header."""

import ctypes
import os
import re
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_float, c_int32, c_uint32, c_void_p
from functools import cache
from mmap import PROT_READ, PROT_WRITE
from unittest.mock import patch

import numpy as np
import pytest

from native.build import SOURCES
from nndriver.server.server import Server
from nndriver.transport.address import Address
from tests.hal.cases import data_of
from tests.support import native

HEADER = (SOURCES / "nnapi/NeuralNetworks.h").read_text()
CODES = {name: int(code) for name, code in re.findall(r"ANEURALNETWORKS_(\w+) = (\d+)", HEADER)}
RESULTS = re.findall(r"ANEURALNETWORKS_(\w+)", HEADER.partition("} ResultCode")[0])
FUNCTIONS = {
    name.lstrip("_"): (name, result, [] if listed == "void" else listed.split(","))
    for result, name, listed in re.findall(r"(\w+)\s+ANeuralNetworks(\w+)\((.*?)\);", HEADER, re.S)
}
"""By a short name, such as "Model_create": the symbol's suffix, its result and its parameters."""
_SCALARS = {
    **{
        f"{sign}int{n}_t": getattr(ctypes, f"c_{sign}int{n}")
        for sign in ("", "u")
        for n in (16, 32, 64)
    },
    **{name: getattr(ctypes, f"c_{name}") for name in ("int", "bool", "float", "size_t")},
    "ANeuralNetworksOperationType": c_int32,
    "void": None,
}


class OperandType(ctypes.Structure):
    _fields_ = (
        ("type", c_int32),
        ("count", c_uint32),
        ("dimensions", POINTER(c_uint32)),
        ("scale", c_float),
        ("zero_point", c_int32),
    )


class ChannelScales(ctypes.Structure):
    _fields_ = (("axis", c_uint32), ("count", c_uint32), ("scales", POINTER(c_float)))


class Refused(Exception):
    """Its argument is the name of the result code."""


@cache
def _library():
    return ctypes.CDLL(native.library("nnapi"))


@cache
def function(name):
    suffix, result, parameters = FUNCTIONS[name]
    found = _library()[f"ANeuralNetworks{suffix}"]
    found.restype = _SCALARS[result]
    found.argtypes = [c_void_p if "*" in x else _SCALARS[x.split()[0]] for x in parameters]
    return found


def call(name, *arguments):
    plain = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments)
    if result := function(name)(*plain):
        raise Refused(RESULTS[result], name)


def get(kind, name, *arguments):
    """For a function whose last parameter takes its result."""
    call(name, *arguments, byref(result := kind()))
    return result.value


@contextmanager
def refused(code):
    with pytest.raises(Refused) as caught:
        yield
    assert caught.value.args[0] == code


@contextmanager
def serving(device, *settings):
    """A service in this process, which the library uses until it ends."""
    with (
        Server(device, Address.parse("127.0.0.1:0"), *settings) as server,
        patch.dict(os.environ, NNDRIVER_SERVER=str(server.address)),
    ):
        yield server


def counted(kind, values):
    """A count and an array, as the API takes them."""
    return len(values), (kind * len(values))(*values) if len(values) else None


def operand_type(kind, dimensions=(), scale=0.0, zero_point=0):
    code = CODES.get(kind.replace("SUBGRAPH", "MODEL")) if isinstance(kind, str) else kind
    return byref(OperandType(code, *counted(c_uint32, dimensions), scale, zero_point))


def devices():
    return (c_void_p * 1)(get(c_void_p, "getDevice", 0))


def output_shape(execution, index=0):
    rank = get(c_uint32, "Execution_getOutputOperandRank", execution, index)
    if rank:
        extents = (c_uint32 * rank)()
        call("Execution_getOutputOperandDimensions", execution, index, extents)
    return tuple(extents) if rank else ()


class App(ExitStack):
    """Makes the API's objects, and frees them when it ends."""

    def make(self, name, *arguments, kind=None):
        made = get(c_void_p, name, *arguments)
        self.callback(call, f"{kind or name.partition('_')[0]}_free", made)
        return made

    def memory(self, content, protection=PROT_READ | PROT_WRITE):
        """Gives the memory, and a function that reads it."""
        content = bytes(content)
        self.callback(os.close, file := os.memfd_create("test"))
        os.write(file, content)
        memory = self.make("Memory_createFromFd", len(content), protection, file, 0)
        return memory, lambda: os.pread(file, len(content), 0)

    def unfinished_model(self, document, graph=None):
        """From an operation list. Operations are added last first, which must be put right."""
        graph, model = graph or document["main"], self.make("Model_create")
        for index, each in enumerate(graph["operands"]):
            described = (each[key] for key in ("type", "dimensions", "scale", "zero_point"))
            call("Model_addOperand", model, operand_type(*described))
            data = data_of(each)
            if channels := each.get("channel_quant"):
                given = ChannelScales(
                    channels["channel_dim"], *counted(c_float, channels["scales"])
                )
                call("Model_setOperandSymmPerChannelQuantParams", model, index, byref(given))
            match each["lifetime"]:
                case "CONSTANT_COPY" | "NO_VALUE":
                    call("Model_setOperandValue", model, index, data or None, len(data))
                case "CONSTANT_POOL":
                    memory, _ = self.memory(b"\0" + data, PROT_READ)
                    call("Model_setOperandValueFromMemory", model, index, memory, 1, len(data))
                case "SUBGRAPH":
                    callee = document["referenced"][int.from_bytes(data, "little")]
                    call(
                        "Model_setOperandValueFromModel", model, index, self.model(document, callee)
                    )
        for each in reversed(graph["operations"]):
            call("Model_addOperation", model, CODES[each["type"]], *lists(each))
        call("Model_identifyInputsAndOutputs", model, *lists(graph))
        call("Model_relaxComputationFloat32toFloat16", model, bool(document.get("relaxed")))
        return model

    def model(self, document, graph=None):
        call("Model_finish", model := self.unfinished_model(document, graph))
        return model

    def compilation(self, document, for_device=True):
        model = self.model(document)
        if for_device:
            compilation = self.make("Compilation_createForDevices", model, devices(), 1)
        else:
            compilation = self.make("Compilation_create", model)
        call("Compilation_finish", compilation)
        return compilation

    def execution(self, compilation, inputs=(), outputs=(), **settings):
        """Arguments are arrays, or None to omit one."""
        execution = self.make("Execution_create", compilation)
        self.callback(lambda *kept: None, inputs, outputs)
        for setter, value in settings.items():
            call(f"Execution_{setter}", execution, value)
        for name, arrays in (("Execution_setInput", inputs), ("Execution_setOutput", outputs)):
            for index, array in enumerate(arrays):
                call(name, execution, index, None, array, 0 if array is None else array.nbytes)
        return execution

    def started(self, execution, *dependencies, duration=0):
        count, listed = counted(c_void_p, dependencies)
        name = "Execution_startComputeWithDependencies"
        return self.make(name, execution, listed, count, duration, kind="Event")

    def device_memory(self, inputs=(), outputs=(), dimensions=()):
        """The roles are pairs of a compilation and an index."""
        descriptor = self.make("MemoryDesc_create")
        for name, roles in (("addInputRole", inputs), ("addOutputRole", outputs)):
            for role in roles:
                call(f"MemoryDesc_{name}", descriptor, *role, 1.0)
        call("MemoryDesc_setDimensions", descriptor, *counted(c_uint32, dimensions))
        call("MemoryDesc_finish", descriptor)
        return self.make("Memory_createFromDesc", descriptor)


def lists(owner):
    return *counted(c_uint32, owner["inputs"]), *counted(c_uint32, owner["outputs"])
