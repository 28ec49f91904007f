"""Large weights are packed through LiteRT's C API, once for all the sessions that use them."""

import gc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import nndriver
from nndriver import budget, limits
from nndriver.backend import messages
from nndriver.formats.tflite import schema
from nndriver.model.content import content_of
from nndriver_litert import compiled_session, loading, sandbox, weight_cache
from nndriver_litert.session import InterpreterSession
from tests.support.litert import run_litert
from tests.support.models import assert_agree, noise, refused
from tests.support.nets import INT8, INT32, built

WIDTH = 1024
LAYER_BYTES = 4 * WIDTH**2


def dense(n, x, weights, **details):
    return n.op("FULLY_CONNECTED", x, weights, None, table="FullyConnected", **details)


def layers(n, batch=-1):
    x = n.input((batch, WIDTH))
    for seed in range(4):
        x = dense(n, x, noise((WIDTH, WIDTH), seed=seed) / 32)
    return x


@pytest.fixture(scope="module")
def large():
    return built(layers)[0]


@pytest.fixture
def device():
    return nndriver.open("litert")


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(loading, "LARGE_WEIGHTS_BYTES", 0)


def memfd_sizes(name):
    gc.collect()
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if str(link.readlink()).startswith(f"/memfd:{name} "):
                sizes[link.stat().st_ino] = link.stat().st_size
    return [*sizes.values()]


def assert_runs(prepared, content, batch=1):
    inputs = [noise((batch, WIDTH))]
    assert_agree(prepared.execute(inputs), run_litert(content, inputs, OpResolverType.AUTO))


def test_plans_and_models_share_one_packed_copy(device, large, monkeypatch, capfd):
    def refusing_to_pack(self, file, inputs, threads=1, xnnpack=True):
        assert not xnnpack or len(file.content) < LAYER_BYTES
        start(self, file, inputs, threads, xnnpack)

    start, contents = InterpreterSession.__init__, memfd_sizes("model")
    monkeypatch.setattr(InterpreterSession, "__init__", refusing_to_pack)
    monkeypatch.setattr(sandbox, "_Process", None)
    content, before = content_of(large), budget.bytes_in_use()
    prepared = [device.prepare(nndriver.Model.from_tflite(content)) for _ in range(2)]
    for batch in (1, 3, 2):
        for each in prepared:
            assert_runs(each, large, batch)
    assert memfd_sizes("weights") == [pytest.approx(len(large), 0.01)]
    assert budget.bytes_in_use() - before == pytest.approx(2 * len(large), 0.05)
    del prepared, each, content
    assert (memfd_sizes("weights"), memfd_sizes("model")) == ([], contents)
    assert budget.bytes_in_use() == before and not capfd.readouterr().err


def test_one_dominant_layer_is_packed_with_no_cache(device):
    content, inputs = built(lambda n: dense(n, n.input((1, 2048)), noise((2048, 2048))))
    gc.collect()
    before = budget.bytes_in_use()
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    assert_agree(prepared.execute(inputs), run_litert(content, inputs, OpResolverType.AUTO))
    assert not memfd_sizes("weights")
    assert budget.bytes_in_use() - before == pytest.approx(2 * len(content), 0.05)


def test_packing_is_refused_before_it_starts(device, monkeypatch):
    monkeypatch.setattr(weight_cache, "compile_model", None)
    model = nndriver.Model.from_tflite(built(lambda n: layers(n, 1))[0])
    gc.collect()
    with (
        budget.Charge(16 * LAYER_BYTES, "another model"),
        limits.applied(limits.Limits(memory_bytes=budget.bytes_in_use() + LAYER_BYTES)),
        refused("memory_bytes", "RESOURCE_EXHAUSTED_TRANSIENT"),
    ):
        device.prepare(model)


def test_a_graph_that_is_taken_apart(litert, large):
    assert_runs(litert.prepare(nndriver.Model.from_tflite(large)), large, 2)


def test_an_unknown_release_maps_the_file_in_a_sandbox(device, large, monkeypatch):
    monkeypatch.setattr(compiled_session, "library_path", lambda: None)
    sent, send = [], messages.send
    monkeypatch.setattr(
        messages,
        "send",
        lambda *given: sent.append(sum(each.nbytes for each in given[2])) or send(*given),
    )
    assert_runs(device.prepare(nndriver.Model.from_tflite(content_of(large))), large)
    assert sent == [0, 4 * WIDTH]


def test_layers_that_pack_one_buffer_in_different_ways(device, all_large):
    def build(n):
        weights = n.constant(noise((8, 16), np.int8) // 2, (np.int8, 0.004, 0))
        inputs = [n.input((-1, 16), (np.int8, 0.03, zero_point)) for zero_point in (-50, 60)]
        return [dense(n, x, weights, to=INT8) for x in inputs]

    content, inputs = built(build)
    outputs = device.prepare(nndriver.Model.from_tflite(content)).execute(inputs)
    np.testing.assert_array_equal(outputs, run_litert(content, inputs, OpResolverType.AUTO))


def test_an_output_that_is_sized_during_the_run(device, all_large):
    def build(n):
        x = dense(n, n.input((-1, 4)), noise((6, 4)))
        shape = n.op("SHAPE", x, to=INT32, table="Shape", outType=schema.TensorType.INT32)
        return [n.op("RESHAPE", x, n.op("REVERSE_V2", shape, [0])), shape]

    content, _ = built(build)
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    for batch in (1, 5, 5):
        inputs = [noise((batch, 4))]
        assert_agree(prepared.execute(inputs), run_litert(content, inputs))


def test_an_output_that_is_first_sized_in_a_caller_s_run(device, all_large, monkeypatch):
    monkeypatch.setenv("NNDRIVER_CPU_THREADS", "1")  # So there is no trial run.
    test_an_output_that_is_sized_during_the_run(device, all_large)


def test_a_signature_that_names_tensors_in_another_order(device, all_large, monkeypatch):
    def names(tensors):
        return [
            schema.TensorMapT(name, each) for name, each in zip("ab", tensors[::-1], strict=True)
        ]

    def build(n):
        first, second = (dense(n, n.input((1, 4)), noise((4, 4), seed=seed)) for seed in (1, 2))
        outputs = [first, n.binary("SUB", first, second)]
        n.writer.root.signatureDefs = [schema.SignatureDefT(names(n.inputs), names(outputs), "s")]
        return outputs

    monkeypatch.setattr(sandbox, "_Process", None)
    content, inputs = built(build)
    outputs = device.prepare(nndriver.Model.from_tflite(content)).execute(inputs)
    assert_agree(outputs, run_litert(content, inputs))


def test_a_run_that_fails_says_why_and_the_next_works(device, all_large, monkeypatch):
    monkeypatch.setenv("NNDRIVER_CPU_THREADS", "1")  # The failure is then a session's first run.
    monkeypatch.setattr(sandbox, "_Process", None)
    content, _ = built(lambda n: n.op("GATHER", [1.0, 2], n.input((1,), INT32), table="Gather"))
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    with refused("GATHER"):
        prepared.execute([np.int32([2])])
    assert prepared.execute([np.int32([1])])[0] == 2
