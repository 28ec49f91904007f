"""Devices, models and compilations: each call that the NDK refuses is refused by that call."""

import ctypes
import subprocess
from ctypes import byref, c_bool, c_char_p, c_float, c_int32, c_int64, c_uint32, c_void_p
from dataclasses import replace

import pytest

from nndriver import budget, hal, limits
from nndriver.hal import ndk
from nndriver.model.operation_types import HAL_OPERATION_CODES
from tests.hal.cases import finished
from tests.native.nnapi.documents import X, counting, negation, room
from tests.support import native, nnapi
from tests.support.models import F32, I32, PER_CHANNEL, QU8, Builder
from tests.support.nnapi import CODES, ChannelScales, call, counted, get, operand_type, refused


def operands(*indexes):
    return counted(c_uint32, indexes)


def with_operands(app, *types):
    model = app.make("Model_create")
    for each in types:
        call("Model_addOperand", model, operand_type(*each))
    return model


def test_the_library_exports_its_header_and_nothing_else(server):
    listed = subprocess.check_output(["nm", "-D", "--defined-only", native.library("nnapi")])
    exported = {line.split()[-1].decode() for line in listed.splitlines()}
    assert exported == {f"ANeuralNetworks{suffix}" for suffix, *_ in nnapi.FUNCTIONS.values()}
    assert len(exported) == 75
    assert CODES.items() >= HAL_OPERATION_CODES.items()
    assert all(CODES[x.name.replace("SUBGRAPH", "MODEL")] == x for x in hal.OperandType)
    assert all(CODES[each.name] == each for each in ndk.ResultCode)


def test_the_device_and_the_runtime(app):
    (device,) = nnapi.devices()
    assert (get(c_uint32, "getDeviceCount"), nnapi.devices()[0]) == (1, device)
    assert get(c_char_p, "Device_getName", device) == b"nndriver"
    assert get(c_char_p, "Device_getVersion", device).startswith(b"0.")
    assert get(c_int32, "Device_getType", device) == CODES["DEVICE_CPU"]
    level = nnapi.function("getRuntimeFeatureLevel")()
    assert get(c_int64, "Device_getFeatureLevel", device) == level == CODES["FEATURE_LEVEL_8"]
    for name in ("Default", "Maximum"):
        stated = getattr(hal.IPreparedModel, f"{name.upper()}_LOOP_TIMEOUT_DURATION_NS")
        assert nnapi.function(f"get{name}LoopTimeout")() == stated
    call("Device_wait", device)
    with refused("BAD_DATA"):
        get(c_void_p, "getDevice", 1)


@pytest.mark.parametrize(
    "name", [x for x, (_, kind, _) in nnapi.FUNCTIONS.items() if kind == "int"]
)
def test_each_null_pointer(app, name):
    """The others point to zeros, which no function may get as far as using."""
    _, _, parameters = nnapi.FUNCTIONS[name]
    pointers = [at for at, each in enumerate(parameters) if "*" in each]
    for null in pointers:
        if name.startswith("Execution_set") and parameters[null].endswith("*type"):
            continue
        arguments = [ctypes.create_string_buffer(4096) if "*" in x else 1 for x in parameters]
        arguments[null] = None
        with refused("UNEXPECTED_NULL"):
            call(name, *arguments)
    assert pointers


def test_freeing_null_does_nothing(server):
    names = [name for name in nnapi.FUNCTIONS if name.endswith("_free")]
    assert [nnapi.function(name)(None) for name in names] == [None] * 7


def test_there_are_no_extensions_or_hardware_buffers(app):
    compilation, model, name = (
        app.compilation(negation()),
        with_operands(app, [F32]),
        b"com.example",
    )
    assert not get(c_bool, "Device_getExtensionSupport", nnapi.devices()[0], name)
    for arguments in (
        ("Model_getExtensionOperandType", model, name, 0, byref(c_int32())),
        ("Model_getExtensionOperationType", model, name, 0, byref(c_int32())),
        ("Model_setOperandExtensionData", model, 0, b"x", 1),
        ("Compilation_addExtensionAttribute", compilation, name, 0, None, 0),
        ("Execution_addExtensionAttribute", app.execution(compilation), name, 0, None, 0),
    ):
        with refused("BAD_DATA"):
            call(*arguments)
    with refused("OP_FAILED"):
        app.make("Memory_createFromAHardwareBuffer", b"anything")


@pytest.mark.parametrize(
    "described",
    [
        (-1,),
        (16,),
        (1 << 16, [1]),
        ("INT32", [1]),
        (F32, [1], 1.0),
        (F32, [1], 0.0, 1),
        (QU8, [1], 0.0),
        (QU8, [1], 1.0, 256),
        (I32, [1], -1.0),
        (F32, [2**16, 2**16]),
        (F32, [1] * 17),
    ],
)
def test_a_wrong_operand(app, described):
    with refused("BAD_DATA"):
        with_operands(app, described)


def test_wrong_calls_leave_a_model_as_it_was(app, capfd):
    types = (F32, [4]), (F32, [4]), ("INT32",), (F32, [0]), (PER_CHANNEL, [2, 1]), (F32, [1] * 5)
    model, (memory, _) = with_operands(app, *types[:3]), app.memory(bytes(16))
    other = with_operands(app, *types)
    call("Model_setOperandValue", model, 2, bytes(4), 4)

    def scales(axis, *values):
        return byref(ChannelScales(axis, *counted(c_float, values)))

    for name, *arguments in (
        ("addOperand", model, byref(nnapi.OperandType(CODES[F32], 1, None))),
        ("setOperandValue", model, -1, X, 16),
        ("setOperandValue", model, 3, X, 16),
        ("setOperandValue", model, 0, X, 15),
        ("setOperandValue", model, 0, X, 0),
        ("setOperandValue", model, 0, X, 2**40),
        ("setOperandValue", other, 3, X, 16),
        ("setOperandValueFromMemory", model, 0, memory, 1, 16),
        ("setOperandValueFromMemory", model, 0, memory, 2**64 - 8, 16),
        ("setOperandValueFromMemory", model, 0, memory, 0, 8),
        ("setOperandSymmPerChannelQuantParams", model, 0, scales(0, 1, 1, 1, 1)),
        ("setOperandSymmPerChannelQuantParams", other, 4, scales(1, 1, 1)),
        ("setOperandSymmPerChannelQuantParams", other, 4, scales(2, 1, 1)),
        ("setOperandSymmPerChannelQuantParams", other, 4, scales(0, 1, -1)),
        ("addOperation", model, -1, *operands(0), *operands(1)),
        ("addOperation", model, len(HAL_OPERATION_CODES), *operands(0), *operands(1)),
        ("addOperation", model, CODES["NEG"], *operands(0), *operands(3)),
        ("addOperation", model, CODES["NEG"], *operands(0, 0), *operands(1)),
        ("addOperation", model, CODES["NEG"], *operands(0), *operands(1, 1)),
        ("addOperation", model, CODES["NEG"], *operands(2), *operands(1)),
        ("addOperation", model, CODES["ADD"], *operands(0, 0, 0), *operands(1)),
        ("addOperation", other, CODES["RELU"], *operands(5), *operands(3)),
        ("identifyInputsAndOutputs", model, *operands(0), *operands(3)),
        ("identifyInputsAndOutputs", model, *operands(0), *operands(0)),
        ("identifyInputsAndOutputs", model, *operands(2), *operands(1)),
    ):
        with refused("BAD_DATA"):
            call(f"Model_{name}", *arguments)
    assert "nndriver: operand 0: it takes 16 bytes, not 15\n" in capfd.readouterr().err

    call("Model_addOperation", model, CODES["ADD"], *operands(0, 0, 2), *operands(1))
    call("Model_identifyInputsAndOutputs", model, *operands(0), *operands(1))
    call("Model_finish", model)
    call("Compilation_finish", compilation := app.make("Compilation_create", model))
    call("Execution_compute", app.execution(compilation, [X], [y := room()]))
    assert y.tolist() == (2 * X).tolist()


def test_a_loop_whose_subgraphs_do_not_fit(app):
    document = counting()
    document["referenced"].reverse()
    with pytest.raises(nnapi.Refused) as caught:
        app.unfinished_model(document)
    assert caught.value.args == ("BAD_DATA", "Model_addOperation")


def test_the_states_of_a_model(app):
    model, failed = app.unfinished_model(negation()), with_operands(app, [F32, [4]])
    done, supported = app.model(negation()), (c_bool * 1)()
    with refused("BAD_DATA"):
        call("Model_finish", failed)
    for unfinished in (model, failed):
        for arguments in (
            ("Compilation_create", unfinished, byref(c_void_p())),
            ("Model_getSupportedOperationsForDevices", unfinished, nnapi.devices(), 1, supported),
            ("Model_setOperandValueFromModel", model, 0, unfinished),
        ):
            with refused("BAD_STATE"):
                call(*arguments)
    for closed in (done, failed):
        for name, *arguments in (
            ("addOperand", operand_type(F32)),
            ("setOperandValue", 0, X, 16),
            ("setOperandValue", 0, None, 0),
            ("setOperandValueFromMemory", 0, app.memory(X)[0], 0, 16),
            ("setOperandValueFromModel", 0, done),
            ("addOperation", CODES["NEG"], *operands(0), *operands(1)),
            ("identifyInputsAndOutputs", *operands(0), *operands(1)),
            ("relaxComputationFloat32toFloat16", True),
            ("finish",),
        ):
            with refused("BAD_STATE"):
                call(f"Model_{name}", closed, *arguments)


def test_support_is_in_the_order_of_adding(app):
    """The service is told to refuse the second in the order of running."""
    b = Builder()
    last = b.op("NEG", b.op("NEG", b.op("NEG", b.op("NEG", b.input([4])))))
    model, supported = app.model(finished(b, (last, [4]))), (c_bool * 4)()
    call("Model_getSupportedOperationsForDevices", model, nnapi.devices(), 1, supported)
    assert [*supported] == [True, True, False, True]


def test_wrong_lists_of_devices(app):
    model, (device,) = app.model(negation()), nnapi.devices()
    for code, count, *listed in (
        ("BAD_DATA", 0, device),
        ("BAD_DATA", 2, device, device),
        ("BAD_DATA", 1, model),
        ("UNEXPECTED_NULL", 2, device, None),
    ):
        _, array = counted(c_void_p, listed)
        with refused(code):
            call("Model_getSupportedOperationsForDevices", model, array, count, (c_bool * 1)())
        with refused(code):
            app.make("Compilation_createForDevices", model, array, count)


def test_the_settings_and_states_of_a_compilation(app, server, tmp_path):
    model = app.model(negation())
    compilation = app.make("Compilation_createForDevices", model, nnapi.devices(), 1)
    settings = (
        ("setPreference", CODES["PREFER_LOW_POWER"]),
        ("setPriority", CODES["PRIORITY_HIGH"]),
        ("setTimeout", 2**64 - 1),
        ("setCaching", bytes(tmp_path), bytes(32)),
        ("finish",),
    )
    preferences = [
        f"Compilation_getPreferredMemory{what}For{side}"
        for what in ("Alignment", "Padding")
        for side in ("Input", "Output")
    ]
    for arguments in (
        ("Compilation_setPreference", compilation, 3),
        ("Compilation_setPriority", compilation, 1),
        ("Compilation_setTimeout", app.make("Compilation_create", model), 1),
    ):
        with refused("BAD_DATA"):
            call(*arguments)
    for name, *index in (["Execution_create"], ["Burst_create"], *((x, 0) for x in preferences)):
        with refused("BAD_STATE"):
            get(c_void_p, name, compilation, *index)
    for name, *arguments in settings:
        call(f"Compilation_{name}", compilation, *arguments)
    for name, *arguments in settings:
        with refused("BAD_STATE"):
            call(f"Compilation_{name}", compilation, *arguments)
    for name in preferences:
        assert get(c_uint32, name, compilation, 0) == 64
        with refused("BAD_DATA"):
            get(c_uint32, name, compilation, 1)
    (session,) = server.service.sessions._sessions.values()
    (prepared,) = (session.owned[each] for each in session.models)
    assert (prepared.preference.name, prepared.priority.name) == ("LOW_POWER", "HIGH")


def test_a_compilation_that_misses_its_deadline_stays_unusable(app):
    compilation = app.make(
        "Compilation_createForDevices", app.model(negation()), nnapi.devices(), 1
    )
    call("Compilation_setTimeout", compilation, 1)
    with refused("MISSED_DEADLINE_TRANSIENT"):
        call("Compilation_finish", compilation)
    with refused("BAD_STATE"):
        app.execution(compilation)
    with refused("BAD_STATE"):
        call("Compilation_finish", compilation)


def limited(**changes):
    return limits.applied(replace(limits.active, **changes))


def test_objects_count_against_the_limits(app, no_garbage):
    model, megabyte = with_operands(app, [F32, [2**18]], [F32, [2**18]]), bytes(2**20)
    with limited(operands=2), refused("RESOURCE_EXHAUSTED_PERSISTENT"):
        call("Model_addOperand", model, operand_type(F32))
    with limited(operations=0), refused("RESOURCE_EXHAUSTED_PERSISTENT"):
        call("Model_addOperation", model, CODES["NEG"], *operands(0), *operands(1))
    with limited(handles=1), refused("RESOURCE_EXHAUSTED_TRANSIENT"):
        app.make("MemoryDesc_create")
    with limited(nesting=0), refused("RESOURCE_EXHAUSTED_PERSISTENT"):
        app.unfinished_model(counting())
    before = budget.bytes_in_use()
    with limited(memory_bytes=before + 3 * 2**19, client_memory_percent=100):
        for _ in range(3):  # A new value takes the place of the old.
            call("Model_setOperandValue", model, 0, megabyte, 2**20)
        with pytest.raises(nnapi.Refused, match="RESOURCE_EXHAUSTED"):
            call("Model_setOperandValue", model, 1, megabyte, 2**20)
    app.close()
    assert budget.bytes_in_use() < before


def test_freeing_leaves_nothing_in_the_service(app, server):
    compilation = app.compilation(counting())
    app.device_memory(inputs=[(compilation, 0)])
    call("Execution_compute", app.execution(compilation, [X[2:3]], [room(1)]))
    app.close()
    (session,) = server.service.sessions._sessions.values()
    assert session.owned == {}
