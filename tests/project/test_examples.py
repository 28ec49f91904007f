"""The Python examples, on small models and with numbers in place of a tokenizer's tokens."""

import numpy as np
import pytest

import nndriver
from examples.embed_sentences import embed
from examples.generate_text import generate
from tests.support.decoders import CACHE, decoder, decoder_file, token_at
from tests.support.models import noise
from tests.support.nets import FLOAT, INT32, built


@pytest.mark.parametrize("prompt", [[3], [3, 1], [3, 1, 4], [3, 1, 4, 1, 0, 2]])
def test_generation_equals_carrying_the_cache_by_hand(reference, tmp_path, prompt):
    (path := tmp_path / "decoder.tflite").write_bytes(decoder_file())
    plain, cache = reference.prepare(decoder()), np.zeros((1, CACHE, 4), np.float32)
    tokens, generated = [*prompt], generate(reference, path, prompt)
    for position in range(CACHE):
        logits, cache = plain.execute([*token_at(tokens[position], position), cache])
        if position + 1 == len(tokens):
            tokens.append(logits.argmax())
            assert next(generated) == tokens[-1]
    assert len(tokens) == CACHE + 1


def test_an_embedding_is_the_normalized_mean_of_the_real_tokens(reference):
    table = noise((5, 4))

    def encoder(n):
        tokens, mask = n.input((1, 6), INT32), n.input((1, 6), INT32)
        return n.op("GATHER", table, n.binary("MUL", tokens, mask), to=FLOAT, table="Gather")

    prepared = reference.prepare(nndriver.Model.from_tflite(built(encoder)[0]))
    total = table[2] + table[4]
    np.testing.assert_allclose(embed(prepared, [2, 4]), total / np.linalg.norm(total), 1e-6)
