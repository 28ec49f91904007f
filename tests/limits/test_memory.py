"""`memory_bytes`: what is charged, that it comes back, and that a refusal allocates nothing."""

import copy
import gc
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import flatbuffers
import numpy as np
import pytest

import nndriver
from nndriver import budget, limits
from nndriver.client.device import Role as RemoteRole
from nndriver.engine.buffers import Buffer, Role
from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.v1 import driver_pb2 as pb
from tests.formats.tflite import stateful
from tests.fuzz.seeds import sparse_weights
from tests.support.graphs import from_net
from tests.support.messages import decode_model
from tests.support.models import I32, Builder, negation, noise, refused
from tests.support.nets import FLOAT, INT32, built
from tests.support.service import eventually

MIB = 2**20


@pytest.fixture(autouse=True)
def books(monkeypatch):
    """Other tests' models must not count."""
    monkeypatch.setattr(budget, "_totals", budget._Totals())


def short(status):
    return refused("the limit memory_bytes=", f"RESOURCE_EXHAUSTED_{status}")


@contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 100 * MIB
    finally:
        tracemalloc.stop()


def weighty(mebibytes, value=1):
    b, size = Builder(), mebibytes * MIB // 4
    return b.model(b.op("GATHER", b.constant(np.full(size, value)), 0, b.input([1], I32)))


def variable(n, size):
    """It keeps its input, repeated."""
    n.op("ASSIGN_VARIABLE", stateful.handle(n), n.op("TILE", x := n.input((1,)), [size]), count=0)
    return n.op("NEG", x)


@pytest.mark.parametrize(("spare", "percent"), [(0, 100), (-1, 100), (0, 50), (-1, 50)])
@pytest.mark.usefixtures("no_garbage")
def test_just_within_and_just_past(serve, monkeypatch, spare, percent):
    model, peaks, enter = weighty(1), [], budget._Totals.enter
    client_side = budget.bytes_in_use()
    with monkeypatch.context() as patch:
        patch.setattr(budget._Totals, "enter", lambda x, *a: enter(x, *a) or peaks.append(x.total))
        serve()().prepare(model).release()
    needed = max(peaks) - client_side
    monkeypatch.setattr(budget, "_totals", budget._Totals())
    device = serve(memory_bytes=(needed + spare) * 100 // percent, client_memory_percent=percent)()
    if spare == 0:
        assert device.prepare(model).execute([np.int32([7])])[0] == 1
    else:
        with short("PERSISTENT"):
            device.prepare(model)


@pytest.mark.usefixtures("no_garbage")
def test_one_client_leaves_room_for_another_and_can_make_room_for_itself(serve, monkeypatch):
    models = [weighty(1, value) for value in range(20)]
    monkeypatch.setattr(budget, "_totals", budget._Totals())
    connect, held = serve(memory_bytes=20 * MIB), []
    greedy = connect()
    with short("TRANSIENT"):
        held.extend(map(greedy.prepare, models))
    assert 10 * MIB < budget.bytes_in_use() <= 15 * MIB
    assert connect().prepare(models[-1]).execute([np.int32([7])])[0] == 19
    held.pop().release()
    assert greedy.prepare(models[-2]).execute([np.int32([7])])[0] == 18


@pytest.mark.parametrize("compute", ["reference", "litert"])
@pytest.mark.usefixtures("no_garbage")
def test_all_comes_back_when_a_client_goes(serve, monkeypatch, compute):
    models = weighty(1), negation([0]), from_net(lambda n: variable(n, MIB))
    models += (from_net(lambda n: n.op("RANGE", 0, n.input((), INT32), 1)),) * (compute == "litert")
    monkeypatch.setattr(budget, "_totals", budget._Totals())
    device = serve(compute)()
    gc.disable()  # Counting references must be enough.
    try:
        prepared = [*map(device.prepare, models)]
        prepared[1].execute([noise((1000,))])
        (stream := prepared[2].stream()).execute([noise((1,))])
        _buffer = device.allocate([MIB], [RemoteRole(prepared[1], 0)], [])
        assert budget.bytes_in_use() > 10 * MIB
        device.close()
        assert eventually(lambda: budget.bytes_in_use() == 0), stream
    finally:
        gc.enable()


@pytest.mark.usefixtures("no_garbage")
def test_opencl_gives_back_what_it_takes(opencl):
    model = weighty(1)
    loaded = budget.bytes_in_use()
    prepared = opencl.prepare(model)
    assert budget.bytes_in_use() > loaded
    prepared.release()
    assert budget.bytes_in_use() == loaded


@pytest.mark.usefixtures("no_garbage")
def test_buffers(serve):
    device = serve(memory_bytes=10 * MIB, client_memory_percent=100)()
    roles = [RemoteRole(prepared := device.prepare(negation([0])), 0)]
    room = (10 * MIB - budget.bytes_in_use()) // 4
    with short("PERSISTENT"):
        device.allocate([10 * MIB // 4 + 1], roles, [])
    with short("TRANSIENT"):
        device.allocate([room + 1], roles, [])
    device.allocate([room], roles, []).release()
    assert prepared.execute([np.float32([1])])[0] == -1


def test_a_buffer_counts_towards_its_client(reference):
    roles = [Role("handle", reference.compile(negation([0])), True, 0)]
    with limits.applied(limits.Limits(memory_bytes=8 * MIB, client_memory_percent=50)):
        _held = Buffer([MIB], roles, "a"), Buffer([MIB // 2], roles, "b")
        with short("TRANSIENT"):
            Buffer([1], roles, "a")


@pytest.mark.usefixtures("no_garbage")
def test_the_variables_of_streams(serve):
    model = from_net(lambda n: variable(n, MIB // 4))
    prepared, streams = serve(memory_bytes=16 * MIB)().prepare(model), []
    with short("TRANSIENT"):
        for _ in range(16):
            streams.append(prepared.stream())
            streams[-1].execute([np.float32([1])])
    assert len(streams) > 8
    streams[0].execute([np.float32([1])])
    before = budget.bytes_in_use()
    streams[0].close()
    assert eventually(lambda: budget.bytes_in_use() == before - MIB)
    assert streams[-1].execute([np.float32([1])])[0] == -1


@pytest.mark.parametrize("compute", ["reference", "litert"])
def test_plans_for_other_shapes_give_way(serve, compute):
    b = Builder()
    model = b.model(b.op("TILE", b.input([1]), b.input([1], I32)))
    prepared = serve(f"{compute},reference", memory_bytes=8 * MIB)().prepare(model)
    for size in range(MIB // 4, MIB // 4 + 8):
        assert prepared.execute([np.float32([1]), np.int32([size])])[0].sum() == size
    with short("PERSISTENT"), allocating_little():
        prepared.execute([np.float32([1]), np.int32([2**29])])
    assert prepared.placement == [compute]


def shared_buffer(n):
    """Each of many layers has the same megabyte of weights, and needs them in another order."""
    x, weights = n.input((1, 1, 512)), n.constant(np.ones((512, 512), "f"))
    for _ in range(300):
        tensor = n.writer.adopt_tensor(copy.copy(n.writer.subgraph.tensors[weights]), b"")
        n.writer.subgraph.tensors[tensor].buffer = n.writer.subgraph.tensors[weights].buffer
        x = n.op("BATCH_MATMUL", x, type(weights)(tensor), table="BatchMatMul")
    return x


def stateful_giant(n):
    return n.binary("ADD", n.input((1,)), n.tensor((2**14, 2**14), variable=True))


def strided(n):
    options = {"table": "TransposeConv", "strideW": 2**14, "strideH": 2**14, "to": FLOAT}
    return n.op(
        "TRANSPOSE_CONV", [1, 2, 2, 1], noise((1, 2, 2, 1)), n.input((1, 1, 1, 1)), **options
    )


def summed(n, x):
    return n.op("SUM", x, [0], table="Reducer")


SMALL_GIANTS = {
    "sparse weights": lambda n: sparse_weights(n, (4, 2**26)),
    "shared weights": shared_buffer,
    "a variable": stateful_giant,
    "a folded constant": lambda n: n.binary(
        "ADD", n.input((1,)), summed(n, n.op("TILE", [1.0], [2**28]))
    ),
    "an intermediate tensor": lambda n: summed(n, n.op("TILE", n.input((1,)), [2**28])),
    "indexes": lambda n: n.op(
        "RESIZE_NEAREST_NEIGHBOR", n.input((1, 1, 1, 1)), [1, 2**28], table="ResizeNearestNeighbor"
    ),
    "a stride": strided,
}


@pytest.mark.parametrize("compute", ["reference", "litert", "opencl"])
@pytest.mark.parametrize("name", SMALL_GIANTS)
def test_a_small_file_that_asks_for_a_gigabyte(request, name, compute):
    """`litert` takes files apart here. On OpenCL, only a CPU's memory is the host's."""
    device, (content, _) = request.getfixturevalue(compute), built(SMALL_GIANTS[name])
    if compute == "opencl" and name in ("an intermediate tensor", "a folded constant"):
        content, _ = built(lambda n: n.op("TILE", n.input((1,)), [2**28]))
    assert len(content) < 2 * MIB
    with (
        limits.applied(limits.Limits(memory_bytes=64 * MIB)),
        short("PERSISTENT"),
        allocating_little(),
    ):
        device.prepare(nndriver.Model.from_tflite(content))


def test_a_file_that_litert_would_run_whole(serve):
    model = from_net(SMALL_GIANTS["an intermediate tensor"])
    with short("PERSISTENT"):
        serve("litert", memory_bytes=64 * MIB)().prepare(model)


@pytest.mark.parametrize(
    ("batch", "limit", "status"),
    [(2**31, "tensor_bytes", "INVALID_ARGUMENT"), (2**26, "memory_bytes", None)],
)
def test_a_huge_batch(reference, batch, limit, status):
    b = Builder()
    model = b.model(b.op("CONCATENATION", b.input([1, 1]), b.constant([[1, 2, 3]]), 1))
    message = pb.Model(operation_list=model.source, batch=batch)
    with (
        limits.applied(limits.Limits(memory_bytes=64 * MIB)),
        refused(f"the limit {limit}=", status or "RESOURCE_EXHAUSTED_PERSISTENT"),
        allocating_little(),
    ):
        reference.prepare(decode_model(message))


def test_a_file_whose_tensors_all_have_one_long_name(monkeypatch):
    monkeypatch.setattr(
        flatbuffers.Builder, "CreateString", cache(flatbuffers.Builder.CreateString)
    )
    writer, name = TfliteWriter(), "n" * MIB
    for _ in range(2000):
        writer.tensor([1], name=name)
    content = writer.to_bytes()
    with refused("far more than it holds"), allocating_little():
        nndriver.Model.from_tflite(content)


@pytest.mark.usefixtures("no_garbage")
def test_a_copy_of_a_model_gives_nothing_back_twice():
    model = weighty(1)
    loaded = budget.bytes_in_use()
    twins = copy.deepcopy(model), replace(model)
    del twins
    assert budget.bytes_in_use() == loaded > 0


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/a/b", {"a/memory.max": "5000\n", "a/b/memory.max": "max\n"}, 5000),
        ("0::/", {"memory.max": "7000\n"}, 7000),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "9000\n"}, 9000),
    ],
)
def test_the_default_heeds_control_groups(tmp_path, line, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert limits.machine_memory(tmp_path) > 2**28
    for name, text in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.machine_memory(tmp_path) == expected
