"""A model travels inline, in chunks or as a descriptor, and is the same model each way."""

import hashlib
import io

import numpy as np
import pytest

import nndriver
from nndriver import budget, limits
from nndriver.client.transports import rpc
from nndriver.model.content import SealedBytes, chunks_of
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from nndriver.transport.uploads import Upload
from nndriver.v1 import driver_pb2 as pb
from tests.support.messages import encode_model
from tests.support.models import I32, Builder, negation, noise, refused
from tests.support.nets import INT32, built
from tests.support.service import eventually, record_grpc_calls

MIB = 2**20
TABLE = noise((3 * MIB // 4 + 5,))
INDEXES = np.int32([0, MIB // 4, -1 % len(TABLE)])


def large_list():
    b = Builder()
    return b.model(b.op("GATHER", b.constant(TABLE), 0, b.input([3], I32)))


def large_file(**options):
    content, _ = built(lambda n: n.op("GATHER", TABLE, n.input((3,), INT32), table="Gather"))
    return nndriver.Model.from_tflite(content, **options)


@pytest.mark.parametrize("make", [large_list, large_file])
def test_a_large_model_is_never_one_message(remote, monkeypatch, make):
    sent, model = record_grpc_calls(monkeypatch, "Prepare"), make()
    assert remote.get_supported_operations(model) == [True]
    prepared = remote.prepare(model)
    np.testing.assert_array_equal(prepared.execute([INDEXES])[0], TABLE[INDEXES])
    inline = pb.Upload(model=encode_model(model)).SerializeToString(deterministic=True)
    assert (sent, prepared.model.binding.key) == (
        [],
        f"sha256:{hashlib.sha256(inline).hexdigest()}",
    )


@pytest.mark.parametrize("model", [negation(), large_list(), large_file(input_shapes=[[2]])])
@pytest.mark.parametrize("half", [False, True])
def test_its_pieces_are_the_message_upload(model, half):
    upload = Upload.of(model, half)
    stored = b"".join(upload.pieces())
    assert pb.Upload.FromString(stored) == pb.Upload(model=encode_model(model), half=half)
    assert Upload.read(io.BytesIO(stored)).digest == upload.digest
    for damaged in (b"", stored[:3], stored[: len(stored) // 2], b"\x12" + stored[1:]):
        with pytest.raises(ValueError):
            Upload.read(io.BytesIO(damaged))


def test_a_large_model_comes_back_from_the_store(reference, tmp_path):
    settings, port = Settings(store_folder=tmp_path), Address.parse("127.0.0.1:0")
    with (
        Server(reference, port, settings) as server,
        nndriver.connect(str(server.address)) as device,
    ):
        key = device.prepare(large_file()).model.binding.key
    with (
        Server(reference, port, settings) as server,
        nndriver.connect(str(server.address)) as device,
    ):
        request = rpc.inline_request({"handle": key}, [INDEXES])
        _, (output,) = rpc.outcome_of(device._connection.session().call("Execute", request))
    np.testing.assert_array_equal(output, TABLE[INDEXES])


def test_the_variants_of_a_file_share_its_bytes(far, server):
    _held = [far.prepare(large_file(input_shapes=[[size]])) for size in (1, 2)]
    first, second = (x.executable.model.source.content for x in server.models._models.values())
    assert first is second and isinstance(first, SealedBytes)


@pytest.mark.parametrize("limit", ["model_bytes", "memory_bytes"])
def test_one_that_is_too_large_is_refused_by_its_size(remote, limit):
    model = large_file()
    with (
        limits.applied(limits.Limits(**{limit: MIB})),
        refused(f"the model.*{limit}=", "RESOURCE_EXHAUSTED_PERSISTENT"),
    ):
        remote.prepare(model)


@pytest.mark.parametrize(("change", "cause"), [(-1, "bytes are missing"), (1, "more bytes")])
@pytest.mark.usefixtures("no_garbage")
def test_chunks_must_add_up_and_leave_nothing_behind(far, monkeypatch, change, cause):
    def uneven(content):
        *chunks, last = chunks_of(content)
        return [*chunks, last + b"." if change > 0 else last[:-1]]

    model, before = large_file(), budget.bytes_in_use()
    monkeypatch.setattr(rpc, "chunks_of", uneven)
    with refused(cause):
        far.prepare(model)
    assert eventually(lambda: budget.bytes_in_use() <= before + model.charge.size)
