"""A model's bytes are held once, and nothing that happens to its file afterwards matters."""

import copy
import gc
import os
import pickle
import struct
import threading
import tracemalloc

import numpy as np
import pytest

import nndriver
from nndriver import budget, limits
from nndriver.formats.files import read_model_file
from nndriver.formats.tflite import writer
from nndriver.graph.lowering import Lowering
from nndriver.graph.validation import validate_subgraphs
from nndriver.model.content import CHUNK_BYTES, SealedBytes, content_of
from tests.support.litert import run_litert
from tests.support.models import noise, refused
from tests.support.nets import INT32, Net, built

TABLE = noise((1024, 1024))
PERSISTENT = "RESOURCE_EXHAUSTED_PERSISTENT"
ROWS = np.int32([1023, 5])


def lookup(n):
    return n.op("GATHER", TABLE, n.input((2,), INT32), table="Gather")


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "lookup.tflite").write_bytes(built(lookup)[0])
    return path


def assert_looks_up(device, model):
    np.testing.assert_array_equal(device.prepare(model).execute([ROWS])[0], TABLE[ROWS])


def test_constants_are_read_only_views(path):
    content = read_model_file(path)
    tracemalloc.start()
    try:
        model = nndriver.Model.from_tflite(content)
        assert_looks_up(nndriver.open("litert"), model)
        assert tracemalloc.get_traced_memory()[1] < TABLE.nbytes
    finally:
        tracemalloc.stop()
    table = model.main.operands[model.main.operations[0].inputs[0]].value()
    assert isinstance(content, SealedBytes) and model.source.content is content
    assert np.shares_memory(table, np.frombuffer(content, np.uint8)) and not table.flags.writeable


@pytest.mark.parametrize("compute", ["litert", "reference"])
def test_a_file_that_is_truncated_later(path, compute):
    model = nndriver.Model.load(path)
    path.write_bytes(b"")
    assert_looks_up(nndriver.open(compute), model)


def test_a_buffer_that_is_rewritten_later(path, reference):
    model = nndriver.Model.from_tflite(given := bytearray(path.read_bytes()))
    given[:] = bytes(len(given))
    assert_looks_up(reference, model)


def test_a_pipe(path, reference):
    os.mkfifo(pipe := path.with_name("pipe"))
    (feeder := threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()])).start()
    assert_looks_up(reference, nndriver.Model.load(pipe))
    feeder.join()


@pytest.mark.parametrize("chunks", [1, 2, 2.5, 3, 3.5])
@pytest.mark.parametrize("changed", [False, True])
def test_only_an_equal_file_shares_content(tmp_path, chunks, changed):
    data = noise((4 * CHUNK_BYTES,), np.uint8).tobytes()
    (path := tmp_path / "file").write_bytes(data[: 3 * CHUNK_BYTES])
    first = read_model_file(path)
    other = bytearray(data[: int(chunks * CHUNK_BYTES)])
    other[-1] ^= changed
    path.write_bytes(other)
    second = read_model_file(path)
    assert second[:] == other and (second is first) == (chunks == 3 and not changed)


def test_shared_content_is_charged_once(path):
    content = content_of(path.read_bytes())
    gc.collect()
    before = budget.bytes_in_use()
    models = [nndriver.Model.from_tflite(content) for _ in range(3)]
    assert len(content) < budget.bytes_in_use() - before < 1.1 * len(content)
    models.clear()
    assert budget.bytes_in_use() == before


def test_only_memory_limits_a_file_in_process(path, reference):
    gc.collect()
    with limits.applied(limits.Limits(memory_bytes=2**20)), refused("memory_bytes", PERSISTENT):
        read_model_file(path)
    with limits.applied(limits.Limits(model_bytes=1)):
        assert_looks_up(reference, nndriver.Model.load(path))


def test_copies_of_a_model(path, reference):
    model = nndriver.Model.from_tflite(read_model_file(path))
    assert_looks_up(reference, copy.deepcopy(model))
    assert pickle.loads(pickle.dumps(model.main.operands)) == model.main.operands
    assert pickle.loads(pickle.dumps(model.source)).content[:] == path.read_bytes()


def test_an_opaque_file_is_still_bytes_to_a_backend(path):
    model = nndriver.Model.from_tflite(content := read_model_file(path))
    valid = validate_subgraphs(model.whole_file, (), extended=True)
    facts, (resolved,) = valid.likely()
    for (node,) in (Lowering(valid, facts).nodes(0, each) for each in (resolved, None)):
        assert node.attributes.shared_content is content
        assert type(node.attributes.content) is bytes and node.attributes.content == content[:]


@pytest.fixture
def appended(monkeypatch):
    monkeypatch.setattr(writer, "LARGE_FILE_BYTES", TABLE.nbytes)
    net = Net()
    net.end_subgraph(lookup(net))
    return net.writer.to_content()


def test_weights_that_are_written_after_the_flatbuffer(appended, device):
    assert isinstance(appended, SealedBytes)
    np.testing.assert_array_equal(run_litert(appended[:], [ROWS])[0], TABLE[ROWS])
    assert_looks_up(device, nndriver.Model.from_tflite(appended))


def test_weights_that_are_not_aligned(appended, reference):
    start = appended.find(TABLE.tobytes()[:64], 0)
    head = appended[:start].replace(struct.pack("<Q", start), struct.pack("<Q", start + 1))
    model = nndriver.Model.from_tflite(head + b"\0" + appended[start:])
    assert all(each.value().flags.aligned for each in model.main.operands if each.data)
    assert_looks_up(reference, model)
