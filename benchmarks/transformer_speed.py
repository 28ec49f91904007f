"""Encoders and decoders on one backend, host array to host array, with their outputs checked.

    python benchmarks/transformer_speed.py FOLDER
    python benchmarks/transformer_speed.py minilm_f32.tflite smollm2_int8.tflite --kernels

A file with the signature `decode` is a decoder, whose caches stay on the device in a stream. Each
row is printed as soon as it is known. The exit status is 1 if an output was wrong or a row failed.

Outputs are compared with the `reference` backend, which also computes in float from narrow weights.
Several of these processes may run at once: with --lock they time one at a time, and do the rest
side by side.
"""

import contextlib
import fcntl
import functools
import statistics
import time
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from measuring import cell, error_of, timed

import nndriver
from nndriver.backend.discovery import start_backends
from nndriver.engine.device import LocalDevice

FLOAT_ERROR, HALF_ERROR = 1e-4, 1e-2
CHECKED_STEPS, SMALLEST_VOCABULARY = 4, 100


class Bench:
    """One backend, with the workloads that it compiles, and the settings of the command."""

    def __init__(self, compute, seconds, lock, shows_kernels):
        self.seconds, self.lock, self.shows_kernels = seconds, lock, shows_kernels
        backend = start_backends([compute])[compute]
        self.device, self.reference = LocalDevice({compute: backend}), nndriver.open(["reference"])
        self.workloads, compile_graph = [], backend.compile

        def compile_and_keep(graph):
            self.workloads.append(compile_graph(graph))
            return self.workloads[-1]

        backend.compile = compile_and_keep

    def prepare(self, load, **options):
        """The prepared model, and a function that describes it once it has run."""
        first = len(self.workloads)
        seconds, prepared = timed(lambda: self.device.prepare(load(), **options))
        workloads = self.workloads[first:]
        del self.workloads[first:]

        def facts():
            loaded = [each.loaded for each in workloads if hasattr(each, "loaded")]
            return {
                "prepare s": seconds,
                "launches": sum(len(each.plan.launches) for each in loaded),
                "steps": sum(len(each.plan.kernels) for each in loaded),
                "stalled": any(each.stepwise for each in loaded),
                "device MB": sum(getattr(each, "device_bytes", 0) for each in workloads) / 1e6,
            }

        return prepared, facts

    @contextlib.contextmanager
    def turn(self):
        with self.lock.open("a") if self.lock else contextlib.nullcontext() as file:
            if file:
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def milliseconds(self, run, inputs):
        with self.turn():
            times, end = [], time.perf_counter() + self.seconds
            while len(times) < 4 or time.perf_counter() < end:
                times.append(timed(run, inputs)[0])
        return statistics.median(times[len(times) // 4 :]) * 1e3

    def kernel_lines(self, prepared, inputs):
        """Steps of one name and size together. A step's time starts when those it awaits end."""
        if not self.shows_kernels:
            return []
        with self.turn():
            *_, kernels = (
                prepared.execute_timed(inputs, kernels=True)[1].kernels for _ in range(3)
            )
        alike = defaultdict(list)
        for each in kernels:
            alike[each.name, each.arithmetic].append(each.duration_ns / 1e3)
        span = max(each.start_ns + each.duration_ns for each in kernels) / 1e3
        return [f"    {span:8.1f} us from the first kernel to the last"] + [
            f"    {sum(times):8.1f} us = {len(times):3} x {statistics.mean(times):7.2f}  {name}"
            for (name, _), times in sorted(alike.items(), key=lambda pair: -sum(pair[1]))[:12]
        ]


def report(name, row, bound, lines):
    is_right = row["error"] <= bound
    cells = "  ".join(f"{key} {cell(value)}" for key, value in row.items())
    print("\n".join([f"{name:32} {cells}{'' if is_right else '  WRONG'}", *lines]), flush=True)
    return is_right


def inputs_for(prepared, position=0):
    random = np.random.default_rng(position)

    def one(tensor):
        if np.dtype(tensor.dtype).kind == "f":
            return random.standard_normal(tensor.shape).astype(tensor.dtype)
        if "pos" in tensor.name:
            return position + np.arange(np.prod(tensor.shape), dtype=tensor.dtype).reshape(
                tensor.shape
            )
        # Tokens, or a mask that hides nothing.
        return random.integers(1, SMALLEST_VOCABULARY, tensor.shape).astype(tensor.dtype)

    return [one(each) for each in prepared.inputs]


def encoder_rows(bench, path, halves):
    load = functools.partial(nndriver.Model.load, path)
    judge = bench.reference.prepare(load())
    inputs = inputs_for(judge)
    expected = judge.execute(inputs)
    for half in halves:
        prepared, facts = bench.prepare(load, half=half)
        error = error_of(prepared.execute(inputs), expected)
        row = {"ms": bench.milliseconds(prepared.execute, inputs), "error": error, **facts()}
        lines = bench.kernel_lines(prepared, inputs)
        yield report(path.stem + " half" * half, row, HALF_ERROR if half else FLOAT_ERROR, lines)


def decoder_rows(bench, path, signatures, halves):
    """The prefill is checked by the steps that follow it, and so comes second."""
    prefill_name = next((each for each in signatures if each.startswith("prefill")), None)
    names = ["decode", prefill_name] if prefill_name else ["decode"]
    loads = [functools.partial(nndriver.Model.load, path, signature=each) for each in names]

    def logits(models):
        with contextlib.ExitStack() as stack:
            decode, start = stack.enter_context(models[0].stream()), 0
            for prefill in models[1:]:
                prompt = inputs_for(prefill)
                stack.enter_context(prefill.stream(sharing=decode)).execute(prompt)
                start = prompt[0].size
            steps = (inputs_for(models[0], start + n) for n in range(CHECKED_STEPS))
            return [decode.execute(each)[0] for each in steps]

    expected = logits([bench.reference.prepare(load(), feedback=True) for load in loads])
    for half in halves:
        models, facts = zip(
            *(bench.prepare(x, half=half, feedback=True) for x in loads), strict=True
        )
        error = error_of(logits(models), expected)
        for name, prepared, its_facts in zip(names, models, facts, strict=True):
            inputs = inputs_for(prepared)
            with prepared.stream() as stream:
                row = {"ms": bench.milliseconds(stream.execute, inputs), "error": error}
            title = f"{path.stem} {name}" + " half" * half
            bound, lines = HALF_ERROR if half else FLOAT_ERROR, bench.kernel_lines(prepared, inputs)
            yield report(title, row | its_facts(), bound, lines)


def signatures_of(path):
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return list(Interpreter(str(path), experimental_op_resolver_type=plain).get_signature_list())


def main(
    paths: Annotated[list[Path], typer.Argument(help="Files, or folders of .tflite files.")],
    compute: str = "opencl",
    half: Annotated[bool | None, typer.Option(help="By default, encoders run both ways.")] = None,
    kernels: Annotated[bool, typer.Option(help="Also print the time by kernel.")] = False,
    seconds: Annotated[float, typer.Option(help="For timing each row.")] = 0.3,
    lock: Annotated[Path | None, typer.Option(help="A file that such processes share.")] = None,
):
    bench, results = Bench(compute, seconds, lock, kernels), []
    for path in (f for p in paths for f in (sorted(p.glob("*.tflite")) if p.is_dir() else [p])):
        try:
            if "decode" in (signatures := signatures_of(path)):
                results += decoder_rows(bench, path, signatures, [bool(half)])
            else:
                results += encoder_rows(bench, path, [False, True] if half is None else [half])
        except nndriver.DriverError:
            print(f"{path.stem} FAILED\n{traceback.format_exc()}", flush=True)
            results.append(False)
    raise typer.Exit(0 if all(results) else 1)


if __name__ == "__main__":
    typer.run(main)
