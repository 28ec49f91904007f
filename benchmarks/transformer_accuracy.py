"""Measures how far converted transformers are from their float originals, on us and on LiteRT.

`record` runs an original from the Hugging Face hub, and needs only torch and transformers.
`compare` runs .tflite files of that model from litert-torch, and needs only nndriver.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np

PARAGRAPH = (
    "The river leaves the mountains in early spring, when the snow begins to melt. It runs past "
    "small farms and old stone bridges before it reaches the city. For hundreds of years, people "
    "have used its water to grow wheat and to turn the wheels of their mills. Today most of the "
    "mills are museums, and the boats carry visitors instead of grain. Scientists who study the "
    "valley say that the floods now come two weeks earlier than they did a century ago. The town "
    "council has therefore decided to raise the walls along the bank. Work will start in June, "
    "and it is expected to take three years. Not everyone is happy with the plan."
)
_SENTENCE_TOKENS = 128


def record(options):
    import torch
    from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.name)
    torch.set_grad_enabled(False)
    if options.kind == "decoder":
        model = AutoModelForCausalLM.from_pretrained(options.name, dtype=torch.float32)
        tokens = tokenizer(PARAGRAPH, return_tensors="pt").input_ids
        np.savez(options.output, tokens=tokens[0].int(), logits=model(tokens).logits[0])
    else:
        model = AutoModel.from_pretrained(options.name, dtype=torch.float32)
        texts = [*PARAGRAPH.split(". "), PARAGRAPH]
        padding = {"padding": "max_length", "max_length": _SENTENCE_TOKENS, "truncation": True}
        batch = tokenizer(texts, return_tensors="pt", **padding)
        tokens, mask = batch.input_ids, batch.attention_mask
        states = model(tokens, mask).last_hidden_state
        np.savez(options.output, tokens=tokens.int(), mask=mask.int(), states=states)


def relative_error(found, wanted):
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def judge_decoder(interpreter, original):
    """One prefill, if the file has one, and then a step for each further token of the text."""
    tokens, start = original["tokens"], 0
    decode = interpreter.get_signature_runner("decode")
    caches = {
        name: np.zeros(detail["shape"], detail["dtype"])
        for name, detail in decode.get_input_details().items()
        if name in decode.get_output_details()
    }

    def step(runner, first, end):
        positions = np.arange(first, end, dtype=np.int32)
        outputs = runner(tokens=tokens[None, first:end], input_pos=positions, **caches)
        caches.update((name, outputs[name]) for name in caches)
        return outputs

    for key in sorted(interpreter.get_signature_list()):
        if key.startswith("prefill_") and int(key.removeprefix("prefill_")) < len(tokens):
            step(
                interpreter.get_signature_runner(key), 0, start := int(key.removeprefix("prefill_"))
            )
            break
    found = np.array(
        [step(decode, at, at + 1)["logits"].ravel() for at in range(start, len(tokens))]
    )
    wanted = original["logits"][start:]
    ours, theirs = log_softmax(found), log_softmax(wanted)
    return {
        "error": relative_error(found, wanted),
        "kl_divergence": float((np.exp(theirs) * (theirs - ours)).sum(-1).mean()),
        "same_top_token": f"{(found.argmax(-1) == wanted.argmax(-1)).sum()} of {len(found)}",
    }


def judge_encoder(interpreter, original):
    """An embedding is the mean of a sentence's vectors, with a length of 1."""

    def embeddings(states):
        sums = (states * original["mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    runner = interpreter.get_signature_runner()
    names = sorted(runner.get_input_details())
    states = [
        next(iter(runner(**dict(zip(names, pair, strict=True))).values()))
        for pair in zip(original["tokens"][:, None], original["mask"][:, None], strict=True)
    ]
    found, wanted = embeddings(np.concatenate(states)), embeddings(original["states"])
    return {"error": relative_error(found, wanted)}


def compare(options):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType
    from measuring import show

    import nndriver

    original, rows = dict(np.load(options.original)), []
    judge = judge_decoder if "logits" in original else judge_encoder
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    makers = {"LiteRT, XNNPACK": Interpreter}
    if options.plain:
        makers["LiteRT, built-in"] = partial(Interpreter, experimental_op_resolver_type=plain)
    for name in options.compute.split(","):
        makers[name] = partial(nndriver.Interpreter, compute=name)
    for path in options.files:
        for name, make in makers.items():
            rows.append({"file": path.stem, "on": name} | judge(make(str(path)), original))
            print(rows[-1], file=sys.stderr)
    show(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record")
    recording.add_argument("kind", choices=("decoder", "encoder"))
    recording.add_argument("name", help="on the Hugging Face hub")
    recording.add_argument("output", type=Path, help="an .npz file")
    recording.set_defaults(run=record)
    comparing = commands.add_parser("compare")
    comparing.add_argument("original", type=Path, help="what `record` wrote")
    comparing.add_argument("files", type=Path, nargs="+")
    comparing.add_argument("--compute", default="opencl,reference,litert", help="each is run alone")
    comparing.add_argument("--plain", action="store_true", help="also LiteRT's built-in kernels")
    comparing.set_defaults(run=compare)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
