"""Each script runs on LiteRT's CompiledModel and on ours, and must see the same things."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from ai_edge_litert import compiled_model as litert
from ai_edge_litert.compiled_model import HardwareAccelerator
from ai_edge_litert.interpreter import Interpreter

import nndriver
from nndriver.client.hal_calls import RemoteBuffer
from nndriver.formats.tflite import schema
from nndriver.interpreter import CompiledModel, TensorBuffer
from nndriver_opencl.runtime.tensors import OpenCLTensor
from tests.formats.tflite.stateful import sequence_lstm
from tests.interpreter.scripts import DIGITS, assert_same, contents, failure, invoke, run_compiled
from tests.support.decoders import summing_file
from tests.support.models import noise
from tests.support.nets import INT32, built
from tests.support.service import running_service, worker_of

WIDTH = 2**14
"""Of a float tensor that is large enough to stay on the device."""


def describe(model):
    yield model.get_signature_list(), model.get_signature_index("absent")
    for index in range(model.get_num_signatures()):
        yield (signature := model.get_signature_by_index(index))
        key = signature["key"]
        yield model.get_signature_index(key), model.get_signature_index("")
        yield model.get_input_tensor_details(key), model.get_output_tensor_details(key)
        yield model.get_input_buffer_requirements(0, index)
        yield model.get_output_buffer_requirements(0, index)


def classify(api):
    with api.from_file(DIGITS, hardware_accel=HardwareAccelerator.CPU) as model:
        yield from describe(model)
        yield run_compiled(model, noise((1, 15, 15, 1))), model.is_fully_accelerated()
        model.resize_input_tensor(0, [3, 15, 15, 1])
        yield from describe(model)
        yield run_compiled(model, noise((3, 15, 15, 1)))


def order_of_a_signature(api):
    def build(n):
        x, y = n.input((2,)), n.input((3,))
        n.end_subgraph(outputs := [n.op("NEG", x), n.op("ABS", y)])
        ports = [
            [schema.TensorMapT("a", second), schema.TensorMapT("b", first)]
            for first, second in ((x, y), outputs)
        ]
        n.writer.root.signatureDefs = [schema.SignatureDefT(*ports, "reversed", 0)]
        return outputs

    content, inputs = built(build)
    model = api.from_buffer(
        content, options=litert.Options(), environment=litert.Environment.create()
    )
    yield from describe(model)
    yield run_compiled(model, *inputs)


def carry_a_total(api, steps=4, width=WIDTH):
    """Two buffers take turns as a step's input and output, and another model reads one."""
    model, other = (api.from_buffer(summing_file(width)) for _ in range(2))
    names = model.get_signature_list()["step"]
    inputs = {x: model.create_input_buffer_by_name("step", x) for x in names["inputs"]}
    outputs = {x: model.create_output_buffer_by_name("step", x) for x in names["outputs"]}
    for seed, buffer in enumerate(inputs.values()):
        buffer.write(noise((1, width), seed=seed))
    for _ in range(steps):
        model.run_by_name("step", inputs, outputs)
        inputs["total"], outputs["total"] = outputs["total"], inputs["total"]
    filled = other.create_output_buffers(1)
    other.run_by_index(1, [inputs["x"], inputs["total"]], filled)
    yield contents([*filled, *outputs.values(), *inputs.values()])
    inputs["total"].write(np.float32([5, 6]))
    inputs["x"].write(noise((1, width), seed=9))
    model.run_by_name("step", inputs, outputs)
    yield contents([*outputs.values()]), outputs["y"].read(2, np.float32)


def small_total(api):
    return carry_a_total(api, width=3)


def host_memory(api):
    model = api.from_buffer(built(lambda n: n.op("NEG", n.input((4,))))[0])
    memory = np.zeros(64, np.float32)
    memory = memory[-memory.ctypes.data % 64 // 4 :]  # LiteRT copies what is not aligned.
    source, target = memory[:4], memory[16:22]
    buffers = [[api.from_host(each)] for each in (source, target)]
    source[:] = 1, 2, 3, 4
    model.run_by_index(0, *buffers)
    yield target.copy(), buffers[1][0].get_tensor_details()


def mistakes(api):
    yield failure(api.from_file, "absent.tflite"), failure(api.from_buffer, b"not a model")
    yield failure(api.from_file, DIGITS, HardwareAccelerator.CPU, options=litert.Options())
    model = api.from_file(DIGITS)
    (source,), (target,) = model.create_input_buffers(0), model.create_output_buffers(0)
    for wrong in ([1.0], np.zeros(3), np.zeros(999, np.float32)):
        yield failure(source.write, wrong)
    yield failure(target.read, 11, np.float32), failure(target.read, 1, np.float64)
    yield failure(model.run_by_index, 0, [], [target]), failure(model.run_by_index, 0, [source], [])
    yield failure(model.run_by_index, 0, [target], [target])
    yield failure(model.run_by_index, 0, [source], [api.from_host(np.zeros(2, np.float32))])
    yield failure(model.run_by_name, "absent", {}, {}), failure(model.run_by_name, "", {}, {})
    yield failure(model.get_input_buffer_requirements, 3)
    yield failure(model.create_input_buffer_by_name, "", "absent")
    yield failure(model.resize_input_tensor, 0, [1, 16, 15, 1])
    yield failure(model.resize_input_tensor_by_name, "", "absent", [1])
    source.destroy()
    yield failure(model.run_by_index, 0, [source], [target])


def interface(model=CompiledModel, buffer=TensorBuffer, **where):
    return SimpleNamespace(
        from_file=partial(model.from_file, **where),
        from_buffer=partial(model.from_buffer, **where),
        from_host=buffer.create_from_host_memory,
    )


LITERT = interface(litert.CompiledModel, litert.TensorBuffer)


@pytest.fixture
def api(request):
    if request.param == "service":
        return interface(server=request.getfixturevalue("service"))
    if request.param == "opencl":
        request.getfixturevalue("opencl_backend")
    return interface(compute=request.param)


@pytest.mark.parametrize("api", ["litert", "service"], indirect=True)
@pytest.mark.parametrize(
    "script",
    [classify, order_of_a_signature, carry_a_total, small_total, host_memory, mistakes],
)
def test_the_same_script(api, script):
    assert_same(list(script(api)), list(script(LITERT)))


@pytest.mark.parametrize("api", ["opencl", "service"], indirect=True)
def test_more_runs_move_no_more_tensors(api, monkeypatch):
    moves = []

    def count(kind, name):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given: moves.append(name) or method(*given))

    for kind, names in ((OpenCLTensor, "read write"), (RemoteBuffer, "copy_to copy_from")):
        for name in names.split():
            count(kind, name)
    totals = []
    for steps in (6, 10):
        moves.clear()
        assert_same(list(carry_a_total(api, steps)), list(carry_a_total(LITERT, steps)))
        totals.append(len(moves))
    assert totals[0] == totals[1] > 0


def test_variables_carry_from_run_to_run_as_in_an_interpreter():
    content, inputs = built(sequence_lstm)
    model, peer = CompiledModel.from_buffer(content), Interpreter(model_content=content)
    peer.allocate_tensors()
    for _ in range(2):
        assert_same(run_compiled(model, *inputs), invoke(peer, *inputs))


def test_a_buffer_may_be_both_input_and_output():
    model = CompiledModel.from_buffer(summing_file(WIDTH))
    x, total = model.create_input_buffers(1)
    x.write(np.ones(WIDTH, np.float32))
    for _ in range(3):
        model.run_by_index(1, [x, total], [total])
    assert (total.read(WIDTH, np.float32) == 30).all()


def test_a_failed_run_leaves_no_stale_result_on_the_device():
    content, _ = built(lambda n: n.op("GATHER", noise((2, WIDTH)), n.input((1,), INT32)))
    model = CompiledModel.from_buffer(content, compute="reference")
    (row,), (result,) = model.create_input_buffers(0), model.create_output_buffers(0)
    model.run_by_index(0, [row], [result])
    row.write(np.int32([7]))
    with pytest.raises(RuntimeError, match="GATHER"):
        model.run_by_index(0, [row], [result])
    with pytest.raises(RuntimeError, match="last run failed"):
        result.read(1, np.float32)
    row.write(np.int32([1]))
    model.run_by_index(0, [row], [result])
    np.testing.assert_array_equal(result.read(WIDTH, np.float32), noise((2, WIDTH))[1])


def test_bytes_of_another_type_are_announced():
    buffer = TensorBuffer.create_from_host_memory(np.zeros(1, np.float32))
    with pytest.warns(UserWarning, match="holds float32, so int32"):
        buffer.write(np.int32([0x3F800000]))
    assert buffer.read(1, np.float32) == 1


def test_a_cpu_does_not_pass_for_the_gpu_that_was_asked_for():
    with pytest.warns(UserWarning, match="rules out the CPU"):
        model = CompiledModel.from_file(DIGITS, HardwareAccelerator.GPU, compute="litert")
    assert not model.is_fully_accelerated()


def test_a_restart_loses_only_what_the_service_held():
    with running_service("-c", "reference") as (address, process):
        nndriver.connect(address, timeout=60).close()
        model = CompiledModel.from_buffer(summing_file(WIDTH), server=address)
        (x, total), (held,) = model.create_input_buffers(1), model.create_output_buffers(1)
        x.write(np.ones(WIDTH, np.float32))
        for _ in range(2):
            model.run_by_index(1, [x, total], [held])
        (worker := worker_of(process)).kill()
        worker.wait(60)
        with pytest.raises(RuntimeError):
            model.run_by_index(1, [x, held], [total])
        with pytest.raises(RuntimeError, match="buffer"):
            held.read(1, np.float32)
        held.write(np.full(WIDTH, 2, np.float32))
        for _ in range(3):
            model.run_by_index(1, [x, held], [total])
        assert (total.read(WIDTH, np.float32) == 12).all()
