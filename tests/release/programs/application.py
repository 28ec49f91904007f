"""application.py MODELS: a user's program, of released public names. It prints what it saw."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import hooked_backend
import numpy as np

import nndriver
from nndriver import limits
from nndriver.hal import OperandType, OperationType, ndk

MODELS = Path(sys.argv[1])
X = np.float32([1, 4, 16, 64])


def load(name, **options):
    return nndriver.Model.load(MODELS / name, **options)


def status_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except nndriver.DriverError as error:
        return [type(error) is nndriver.ShortOutputError, error.status.name]


def with_backend(name):
    with nndriver.open([name, "reference"]) as device:
        model = load("negated_rsqrt.json")
        prepared, x = device.prepare(model), device.host_array(4, np.float32)
        x[:] = X
        timed, timing = prepared.execute_timed([x], kernels=True)
        with (
            prepared.burst() as burst,
            device.prepare(load("large_state.tflite")).stream() as stream,
        ):
            return {
                "backends": [asdict(each) for each in device.get_capabilities().backends[:1]],
                "support": [asdict(each) for each in device.explain_support(model)],
                "placement": prepared.placement,
                "tensors": [asdict(each) for each in (*prepared.inputs, *prepared.outputs)],
                "runs": [prepared.execute([x]), burst.execute([x]), timed],
                "future": prepared.execute_async([x]).result(),
                "kernels": [
                    (each.operations, each.duration_ns, each.bytes_moved, each.arithmetic)
                    for each in timing.kernels
                    if each.name == "negate"
                ],
                "state": [stream.execute([X[:2]])[0] for _ in range(3)],
                "short": status_of(prepared.execute, [x], output_sizes=[1]),
                "float64": status_of(prepared.execute, [np.float64(X)]),
            }


def with_interpreter():
    interpreter = nndriver.Interpreter(str(MODELS / "two_signatures.tflite"), compute="reference")
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(source["index"], X[:2])
    interpreter.invoke()
    return [
        source,
        interpreter.get_tensor(result["index"]),
        interpreter.get_signature_list(),
        interpreter.get_signature_runner("add_and_negate")(amount=X[:2]),
    ]


def with_ndk():
    model = ndk.Model()
    x, y = (model.addOperand(OperandType.TENSOR_FLOAT32, [4]) for _ in range(2))
    model.addOperation(OperationType.NEG, [x], [y])
    model.identifyInputsAndOutputs([x], [y])
    model.finish()
    compilation = ndk.Compilation(model)
    compilation.finish()
    execution, result = ndk.Execution(compilation), np.empty(4, np.float32)
    execution.setInput(0, X)
    execution.setOutput(0, result)
    execution.compute()
    return compilation.placement, result


def with_limits():
    with limits.applied(limits.Limits(operations=1)):
        return status_of(lambda: nndriver.open("reference").prepare(load("negated_rsqrt.json")))


def with_batches():
    prepared = nndriver.open("reference").prepare(nndriver.with_batch(load("free.tflite"), 2))
    return prepared.execute([np.stack([X, X + 1])])


seen = {name: with_backend(name) for name in ("negation", "hooked")}
seen |= {each.__name__: each() for each in (with_interpreter, with_ndk, with_limits, with_batches)}
seen["hooks"] = sorted(hooked_backend.calls)
print(json.dumps(seen, default=lambda x: x.tolist() if isinstance(x, np.ndarray) else str(x)))
