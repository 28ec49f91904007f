"""`nndriver bench`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common


def bench(
    model: common.ModelPathOrName,
    inputs: common.InputPaths = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 100,
    trace: Annotated[
        Path | None, typer.Option(help="Write one run's kernels as a trace that Perfetto opens.")
    ] = None,
    pixel_range: common.PixelRange = (0.0, 1.0),
    signature: common.Signature = None,
    batch: common.Batch = None,
    half: common.Half = False,
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
) -> None:
    """Time a model, host array to host array, and each of its kernels. Inputs default to random."""
    from nndriver.cli import bench_report, files
    from nndriver.cli.trace import write_trace

    loaded = common.load_unless_named(model, server, signature, batch)
    known = None if isinstance(loaded, str) else loaded
    files.check_outputs([trace] if trace else [], [model, *(inputs or ())])
    with common.open_or_connect(compute, server) as device:
        start = time.perf_counter()
        prepared = common.prepare(device, loaded, half)
        prepare_ms = (time.perf_counter() - start) * 1e3
        arrays = files.given_or_random(inputs, prepared.inputs, pixel_range)
        latency = bench_report.latency(prepared, arrays, runs)
        profiles = [
            prepared.execute_timed(arrays, kernels=True)[1].kernels
            for _ in range(bench_report.PROFILED_RUNS)
        ]
    # A backend may change how it runs a model, so only runs like the last are comparable.
    profiles = [
        each for each in profiles if bench_report.names(each) == bench_report.names(profiles[-1])
    ]
    kernels = [bench_report.kernel_report(times, known) for times in zip(*profiles, strict=True)]
    if trace:
        profiles.sort(key=lambda profile: sum(kernel.duration_ns for kernel in profile))
        write_trace(trace, profiles[len(profiles) // 2], known)

    if as_json:
        common.print_json(
            {
                "runs": runs,
                "prepare_ms": prepare_ms,
                "latency_ms": latency,
                "kernels": kernels,
                "placement": prepared.placement,
            }
        )
        return
    common.print_table(
        ("kernel", "operations", "µs", "kB", "GB/s", "MFLOP", "GFLOP/s"),
        map(bench_report.row, kernels),
    )
    common.print_table((f"{name} ms" for name in latency), [(f"{v:.3f}" for v in latency.values())])
    summary = common.placement_summary(prepared.placement)
    print(f"{runs} runs; prepared in {prepare_ms:.0f} ms; operations: {summary}")
