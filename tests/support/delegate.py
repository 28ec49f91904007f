"""Drives stock LiteRT with the delegate. It imports nothing of nndriver's, and so also runs under
tflite-runtime:  python delegate.py LIBRARY ADDRESS FOLDER
"""

import sys
from pathlib import Path

import numpy as np

try:
    from ai_edge_litert import interpreter as litert
except ImportError:
    from tflite_runtime import interpreter as litert

WITHOUT_XNNPACK = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def delegated(content, delegate, kernels=WITHOUT_XNNPACK):
    interpreter = litert.Interpreter(
        model_content=content,
        experimental_delegates=[delegate],
        experimental_op_resolver_type=kernels,
    )
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, inputs):
    details = list(zip(interpreter.get_input_details(), inputs, strict=True))
    if any(tuple(each["shape"]) != array.shape for each, array in details):
        for each, array in details:
            interpreter.resize_tensor_input(each["index"], array.shape)
        interpreter.allocate_tensors()
    for each, array in details:
        interpreter.set_tensor(each["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def partitions(interpreter):
    return [each for each in interpreter._get_ops_details() if each["op_name"] == "DELEGATE"]


def left_to_litert(interpreter):
    """The names of the first subgraph's operators that lie inside no partition."""
    left = [each for each in interpreter._get_ops_details() if each["op_name"] != "DELEGATE"]
    for partition in partitions(interpreter):
        inside = set(partition["outputs"])
        for node in left[::-1]:
            if inside.intersection(node["outputs"]):
                inside.update(set(node["inputs"]).difference(partition["inputs"]))
                left = [each for each in left if each is not node]
    return [each["op_name"] for each in left]


def main(library, address, folder):
    """Runs each N.tflite on N.in.npz. Writes N.out.npz if all of it ran on the service."""
    delegate = litert.load_delegate(library, {"server": address})
    for path in Path(folder).glob("*.tflite"):
        try:
            litert.Interpreter(model_content=path.read_bytes())
        except ValueError:  # The operator is newer than this LiteRT.
            continue
        interpreter = delegated(path.read_bytes(), delegate)
        outputs = invoke(interpreter, [*np.load(path.with_suffix(".in.npz")).values()])
        if not left_to_litert(interpreter):
            np.savez(path.with_suffix(".out.npz"), *outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
