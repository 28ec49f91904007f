"""Continues a prompt with a decoder from litert-torch. Its caches stay on the device.

    pip install transformers
    python generate_text.py smollm2.tflite HuggingFaceTB/SmolLM2-135M-Instruct "Paris is"

The file needs the signature `decode`, and may have `prefill_N`. Both take `tokens`, `input_pos`
and the caches, and return the caches under the same names.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

import numpy as np

import nndriver


def generate(device: nndriver.Device, path: str, prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest next token, again and again, until the caches are full."""
    model = nndriver.Model.load(path, signature="decode")
    decode = device.prepare(model, feedback=True, outputs=["logits"]).stream()
    tokens, position = list(prompt), 0

    def inputs(count: int) -> list[np.ndarray]:
        positions = np.arange(position, position + count, dtype=np.int32)
        return [np.array([tokens[position : position + count]], np.int32), positions]

    # A prefill takes many tokens at once but gives no logits, so the last token is left to decode.
    lengths = [
        int(x.removeprefix("prefill_")) for x in model.signatures if x.startswith("prefill_")
    ]
    if length := max((each for each in lengths if each < len(tokens)), default=0):
        model = nndriver.Model.load(path, signature=f"prefill_{length}")
        prefill = device.prepare(model, feedback=True, outputs=[]).stream(sharing=decode)
        while position + length < len(tokens):
            prefill.execute(inputs(length))
            position += length

    while True:
        (logits,) = decode.execute(inputs(1))
        position += 1
        if np.isnan(logits).any():  # The converter's mask is NaN past the end of the caches.
            return
        if position == len(tokens):
            tokens.append(int(logits.argmax()))
            yield tokens[-1]


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Continues a prompt with a .tflite decoder.")
    parser.add_argument("model", help="the .tflite file")
    parser.add_argument("tokenizer", help="the original model's name or folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--server", help="a service's address; by default it runs in this process")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    if not (prompt := tokenizer.encode(options.prompt)):
        parser.error("the prompt is empty")
    end = tokenizer.eos_token_id
    with nndriver.connect(options.server) if options.server else nndriver.open() as device:
        tokens = islice(generate(device, options.model, prompt), options.tokens)
        print(tokenizer.decode([*prompt, *takewhile(lambda token: token != end, tokens)]))


if __name__ == "__main__":
    main()
