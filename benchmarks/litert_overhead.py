"""Times .tflite files on the CPU, through nndriver and through LiteRT's signature runners.

The first table has a call of each signature. The second has loading, in a new process: until each
signature has answered once, and until the last one has answered 16 more times.
"""

import argparse
import math
import os
import resource
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from large_weights import descendants, used_bytes
from measuring import show
from worker import Worker

import nndriver

_FURTHER_CALLS = 16
_ROUNDS, _ROUND_SECONDS, _LOADS = 7, 0.1, 3
_LIMIT_SECONDS = 600
_COMPUTE = "litert,reference"  # The default where there is no GPU.


def cpu_seconds():
    """Of this process and its children, such as sandboxes."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    nanoseconds = 0
    for pid in descendants(os.getpid())[1:]:
        with suppress(OSError):
            nanoseconds += int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])
    return time.process_time() + ended.ru_utime + ended.ru_stime + nanoseconds / 1e9


def describe(path):
    """For each signature: its inputs, its outputs' names, and the kernels that LiteRT can use."""
    random, signatures = np.random.default_rng(0), {}
    for key in Interpreter(str(path)).get_signature_list():
        runner, inputs = Interpreter(str(path)).get_signature_runner(key), {}
        for name, detail in runner.get_input_details().items():
            if np.issubdtype(detail["dtype"], np.floating):
                inputs[name] = random.standard_normal(detail["shape"]).astype(detail["dtype"])
            else:  # Legal as tokens, as positions and as a mask.
                inputs[name] = np.ones(detail["shape"], detail["dtype"])
        try:
            runner(**inputs)
            kernels = OpResolverType.AUTO
        except RuntimeError:
            kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        signatures[key] = inputs, [*runner.get_output_details()], kernels
    return signatures


def through_litert(path, signatures, threads):
    interpreters = {
        kernels: Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
        for kernels in {kernels for *_, kernels in signatures.values()}
    }
    return {
        key: partial(interpreters[kernels].get_signature_runner(key), **inputs)
        for key, (inputs, _, kernels) in signatures.items()
    }


def through_interpreter(path, signatures):
    interpreter = nndriver.Interpreter(path, compute=_COMPUTE)
    return {
        key: partial(interpreter.get_signature_runner(key), **inputs)
        for key, (inputs, *_) in signatures.items()
    }


def through_device(path, signatures, feedback=False, compute=_COMPUTE):
    device, calls, stream = nndriver.open(compute), {}, None
    for key, (inputs, outputs, _) in signatures.items():
        model = nndriver.Model.load(path, signature=key)
        fed = {*inputs} & {*outputs} if feedback else set()
        runner = device.prepare(model, feedback=bool(fed))
        if fed:
            runner = stream = runner.stream(stream)
        given, returned = (
            sorted(names.keys() - fed, key=names.get)
            for names in (model.input_names, model.output_names)
        )
        calls[key] = partial(_by_name, runner, [inputs[name] for name in given], returned)
    return calls


def _by_name(runner, inputs, names):
    return dict(zip(names, runner.execute(inputs), strict=True))


def ways(signatures):
    """By name, each function that loads the file, and gives a call for each signature."""
    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    found = {count: partial(through_litert, threads=count) for count in counts}
    found |= {"execute": through_device, "Interpreter": through_interpreter}
    if any({*inputs} & {*outputs} for inputs, outputs, _ in signatures.values()):
        found["stream"] = partial(through_device, feedback=True)
    return found


def against_best(seconds):
    """LiteRT's best time, and ours as multiples of it. LiteRT's ways are named by their threads."""
    best = min(value for way, value in seconds.items() if isinstance(way, int))
    ours = {way: value / best for way, value in seconds.items() if isinstance(way, str)}
    return {"litert_ms": best * 1e3} | ours


def mean_seconds(call, clock):
    start = clock()
    call()
    count, start = math.ceil(_ROUND_SECONDS / (clock() - start)), clock()
    for _ in range(count):
        call()
    return (clock() - start) / count


def time_calls(path, clock):
    signatures, rows = describe(path), []
    loaded = {way: load(path, signatures) for way, load in ways(signatures).items()}
    for key in signatures:
        calls, error = {way: each[key] for way, each in loaded.items()}, 0.0
        expected = calls[1]()
        for way in ("execute", "Interpreter"):
            for name, output in calls[way]().items():
                gap = np.linalg.norm(output - expected[name]) / np.linalg.norm(expected[name])
                error = np.maximum(error, float(gap))
        rounds = [[mean_seconds(x, clock) for x in calls.values()] for _ in range(_ROUNDS)]
        seconds = dict(zip(calls, np.median(rounds, axis=0), strict=True))
        rows.append({"file": path.stem, "signature": key, "error": error} | against_best(seconds))
    return rows


def time_loading(load, path, signatures, clock):
    before, start = used_bytes(), clock()
    calls = [*load(path, signatures).values()]
    for call in calls:
        call()
    first = clock() - start
    for _ in range(_FURTHER_CALLS):
        calls[-1]()
    return first, clock() - start, (used_bytes() - before) / path.stat().st_size


def loading_rows(path, clock):
    signatures, results = describe(path), {}
    for _ in range(_LOADS):
        for way, load in ways(signatures).items():
            with Worker(_LIMIT_SECONDS) as worker:
                result = worker.call(time_loading, load, path, signatures, clock)
            results[way] = np.minimum(results.get(way, np.inf), result)
    memory = {"memory": max(each[2] for way, each in results.items() if isinstance(way, str))}
    memory["litert_memory"] = results[1][2] + 1  # It maps the file, which `used_bytes` leaves out.
    for column, until in enumerate(("first answers", f"{_FURTHER_CALLS} more")):
        seconds = {way: each[column] for way, each in results.items()}
        yield {"file": path.stem, "until": until} | memory | against_best(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--only", choices=("calls", "loading"))
    parser.add_argument(
        "--one-core", action="store_true", help="use one core and count CPU time, on a busy machine"
    )
    options = parser.parse_args()
    if options.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    clock = cpu_seconds if options.one_core else time.perf_counter
    if options.only != "loading":
        show([row for path in options.files for row in time_calls(path, clock)])
    if options.only != "calls":
        show([row for path in options.files for row in loading_rows(path, clock)])


if __name__ == "__main__":
    main()
