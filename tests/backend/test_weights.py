"""The weight store, on a device that is plain host memory."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nndriver import budget
from nndriver.backend import weights
from nndriver.backend.weights import Verbatim, WeightStore, content_digest
from nndriver.model.content import LEAST_SEALED_BYTES, content_of
from nndriver.model.subgraph import bytes_of
from tests.support.models import noise


@pytest.fixture
def written():
    return []


@pytest.fixture
def store(written):
    def write(buffer, offset, array):
        written.append(array.nbytes)
        buffer[offset : offset + array.nbytes] = array.tobytes()

    return WeightStore(bytearray, write, 128)


def load(store, *arrays):
    stored = store.load([(each, Verbatim(each.nbytes)) for each in arrays])
    for array, (block, offset) in zip(arrays, stored, strict=True):
        assert offset % 128 == 0
        assert block.buffer[offset : offset + array.nbytes] == array.tobytes()
    return stored


def test_equal_content_is_written_once_by_many_threads(store, written):
    first, second = noise((1000,)), noise((1000,), seed=1)
    with ThreadPoolExecutor(4) as threads:
        loads = list(threads.map(lambda _: load(store, first.copy(), second, first), range(8)))
    assert written == [4000, 4000]
    assert all(each == loads[0] for each in loads)


@pytest.mark.usefixtures("no_garbage")
def test_small_weights_share_bounded_blocks_and_a_large_one_is_alone(store, monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK_BYTES", 4096)
    start = budget.bytes_in_use()
    stored = load(store, noise((256,)), *(noise((200,), seed=seed) for seed in range(5)))
    assert [each.block.size for each in stored] == [1024, *[4 * 896] * 4, 896]
    del stored[1:]
    assert budget.bytes_in_use() - start == 1024


def test_a_weight_whose_upload_fails_is_not_kept(store, monkeypatch):
    array = noise((1000,))
    with monkeypatch.context() as patch:
        patch.setattr(store, "_write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError) as failure:
            load(store, array)
    assert failure.traceback  # It keeps the unfinished block alive.
    load(store, array)


def test_views_of_one_array_have_their_own_digests(monkeypatch):
    monkeypatch.setattr(weights, "PIECE_BYTES", 64)
    array = noise((40, 40))
    views = [array, array.T, array[1:], array[::-1, 3], np.broadcast_to(array[0], (3, 40))]
    for view in (*views, array[0, 0, ...], array[:0], array > 0):
        assert content_digest(view) == hashlib.sha256(view.tobytes()).digest()


def test_digests_that_threads_work_out_stay_in_order(monkeypatch):
    monkeypatch.setattr(weights, "_HASHED_BYTES_PER_THREAD", 1)
    arrays = [np.arange(size) for size in (10, 2**14, 2**16, 3, 2**15)]
    arrays.append(arrays[1][:])
    assert weights.content_digests(arrays) == [hashlib.sha256(each).digest() for each in arrays]


def test_a_models_constant_is_hashed_once_and_forgotten_with_it(monkeypatch):
    content, known = content_of(bytearray(LEAST_SEALED_BYTES)), len(weights._digests)
    first = content_digest(np.frombuffer(content, np.float32, 100))
    monkeypatch.delattr(weights, "hashlib")
    assert content_digest(np.frombuffer(memoryview(content)[:400], np.float32)) == first
    operand = bytes_of(np.frombuffer(content, np.float32, 100))  # As a narrow layer's weights are.
    assert content_digest(np.frombuffer(operand, np.float32)) == first
    del operand
    del content
    assert len(weights._digests) <= known
