"""Hashing, against LiteRT's, and sampling."""

import numpy as np
import pytest

from tests.operators.single import FLOAT, HALF, INT, Given, run, single
from tests.support.litert import run_litert
from tests.support.models import QU8, noise, refused
from tests.support.nets import INT32, UINT8, built, check_against_litert

OLD_SPARSE, DENSE, SPARSE = 1, 2, 3
SEEDS = noise((4, 8)).astype(np.float16).astype(np.float32)


def project(device, rows, kind, seeds=SEEDS, weights=None, real=FLOAT):
    operands = Given(seeds, real), Given(rows, (QU8, 1.0)), weights, kind
    return run(device, "LSH_PROJECTION", *operands, to=[INT])[0]


@pytest.mark.parametrize("length", [1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 125, 300])
def test_the_hash_is_litert_s_on_each_side_of_every_change_of_method(reference, length):
    options = {"to": INT32, "table": "LSHProjection", "type": DENSE}
    content, inputs = built(
        lambda n: n.op("LSH_PROJECTION", SEEDS, n.input((3, length), UINT8), **options)
    )
    assert project(reference, inputs[0], DENSE).tolist() == run_litert(content, inputs)[0].tolist()


@pytest.mark.parametrize(("weighted", "kind"), [(True, 1), (False, 1), (True, 2)])
def test_the_builtin_is_imported(reference, weighted, kind):
    def build(n):
        inputs = [n.input((6, 2), INT32), n.input((6,))] if weighted else [n.input((3,))]
        return n.op("LSH_PROJECTION", SEEDS, *inputs, to=INT32, table="LSHProjection", type=kind)

    check_against_litert(reference, build)


@pytest.mark.parametrize(("length", "kind"), [(3, DENSE), (8, SPARSE), (29, DENSE), (130, DENSE)])
def test_opencl_hashes_as_the_reference_does(opencl, reference, length, kind):
    rows, weights = noise((3, length), np.uint8), Given(noise((3,)))
    ours, wanted = (project(each, rows, kind, weights=weights) for each in (opencl, reference))
    assert ours.tolist() == wanted.tolist()


def test_a_signature_is_the_bits_of_its_function(reference):
    rows = noise((5, 2), np.uint8)
    bits = project(reference, rows, DENSE)
    assert project(reference, rows, OLD_SPARSE, real=HALF).tolist() == np.packbits(bits).tolist()
    assert np.all(project(reference, rows, SPARSE) == np.packbits(bits) + np.arange(4) * 256)
    assert np.all(project(reference, rows, DENSE, weights=Given([-2] * 5)) == 1 - bits)


def draw(logits, seeds, samples=20_000):
    return single("RANDOM_MULTINOMIAL", logits, samples, Given(seeds, INT), to=[INT])


@pytest.mark.parametrize("kind", [FLOAT, HALF])
def test_samples_follow_the_softmax_of_their_own_row(reference, kind):
    logits = [[0, np.log(3), -np.inf, np.nan], [1000, 1000, 900, 1000]]
    model, arrays = draw(Given(logits, kind), [-1, 2])
    (samples,) = reference.prepare(model).execute(arrays)
    shares = np.array([np.bincount(row, minlength=4) / len(row) for row in samples])
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0, 0], [1 / 3, 1 / 3, 0, 1 / 3]], rtol=0.05)


def test_seeds_repeat_a_draw_unless_both_are_zero(exact, reference):
    model, (logits, _) = draw(Given([[*noise((8,)), np.nan]]), [0, 0], samples=50)
    prepared = exact.prepare(model)
    pairs = [0, 1], [0, 1], [1, 0], [0, 0], [0, 0]
    draws = [prepared.execute([logits, np.int32(seeds)])[0].tobytes() for seeds in pairs]
    assert draws[0] == draws[1]
    assert draws[2] == reference.prepare(model).execute([logits, np.int32([1, 0])])[0].tobytes()
    assert len(set(draws)) == 4


def test_refused(reference):
    with refused("do not fit 32 bits"):
        project(reference, [1], SPARSE, seeds=np.ones((3, 31)))
    with refused("one weight for each row"):
        project(reference, [1], DENSE, weights=Given([1, 2]))
    with refused("must be one of"):
        project(reference, [1], 0)
    with refused("two seeds"):
        reference.prepare(draw(Given([[0]]), [1])[0])
    model, arrays = draw(Given([[0, 0], [-np.inf, np.nan]]), [1, 1])
    with refused("no finite logit"):
        reference.prepare(model).execute(arrays)
