"""Embeds sentences with a text encoder, and shows how close each is to the first.

    pip install transformers
    python embed_sentences.py minilm.tflite sentence-transformers/all-MiniLM-L6-v2 Cat Kitten Tax

The file takes tokens and a mask, both [1, LENGTH], and gives a vector for each token.
"""

import argparse
from collections.abc import Sequence

import numpy as np

import nndriver


def embed(encoder: nndriver.PreparedModel, sentence: Sequence[int]) -> np.ndarray:
    """The mean of the tokens' vectors, with a length of 1. The tokens must fit the model."""
    tokens, mask = (np.zeros(each.shape, each.dtype) for each in encoder.inputs)
    tokens[0, : len(sentence)], mask[0, : len(sentence)] = sentence, 1
    mean = encoder.execute([tokens, mask])[0][0, : len(sentence)].mean(axis=0)
    return mean / np.linalg.norm(mean)


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Compares sentences with a .tflite text encoder.")
    parser.add_argument("model", help="the .tflite file")
    parser.add_argument("tokenizer", help="the original model's name or folder")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--server", help="a service's address; by default it runs in this process")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    with nndriver.connect(options.server) if options.server else nndriver.open() as device:
        encoder = device.prepare(nndriver.Model.load(options.model))
        tokens = tokenizer(
            options.sentences, truncation=True, max_length=encoder.inputs[0].shape[1]
        )
        vectors = [embed(encoder, each) for each in tokens["input_ids"]]
    for sentence, vector in zip(options.sentences, vectors, strict=True):
        print(f"{vector @ vectors[0]:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
