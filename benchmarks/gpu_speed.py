"""nndriver's OpenCL backend beside LiteRT on the GPU and the CPU, and beside a copy on the device.

    python benchmarks/gpu_speed.py MODEL.tflite... --image photo.png --output results.json

Models are timed in process, host array to host array, in alternating rounds, and only after the
outputs have been compared with LiteRT's on the CPU.
"""

import json
import math
from pathlib import Path

import numpy as np
import pyopencl as cl
import typer
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.gpu_options import GpuOptions
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.interpreter import OpResolverType
from ai_edge_litert.options import Options
from measuring import THREAD_COUNTS, error_of, litert_cpu, median_milliseconds, show, timed

import nndriver
from nndriver.cli.files import given_or_random
from nndriver_opencl.device import find_device


def litert_answer(path, inputs):
    try:
        return litert_cpu(path, kernels=OpResolverType.BUILTIN_REF)(inputs)
    except RuntimeError:  # Some custom operators exist only in XNNPACK.
        return litert_cpu(path)(inputs)


def litert_gpu(path, expected):
    """None where LiteRT cannot put the whole model on the GPU."""
    options = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    try:
        model = CompiledModel.from_file(str(path), options=options)
    except RuntimeError:
        return None
    sources, targets = model.create_input_buffers(0), model.create_output_buffers(0)

    def run(inputs):
        for buffer, array in zip(sources, inputs, strict=True):
            buffer.write(array)
        model.run_by_index(0, sources, targets)
        return [
            buffer.read(like.size, like.dtype.type).reshape(like.shape)
            for buffer, like in zip(targets, expected, strict=True)
        ]

    return run


def compare_model(device, path, image):
    prepare_seconds, prepared = timed(device.prepare, nndriver.Model.load(path))
    inputs = given_or_random(image and [image], prepared.inputs, (0, 1))
    expected = litert_answer(path, inputs)
    error = error_of(prepared.execute(inputs), expected)
    if not error <= (1e-4 if expected[0].dtype.kind == "f" else 3):
        raise SystemExit(f"{path.name}: the output is wrong, by {error}")

    compile_seconds, gpu = timed(litert_gpu, path, expected)
    runs = {"ours": prepared.execute} | {n: litert_cpu(path, n) for n in THREAD_COUNTS}
    medians = median_milliseconds(runs | ({"gpu": gpu} if gpu else {}), inputs)
    ours = medians.pop("ours")
    return {
        "model": path.stem,
        "ms": ours,
        "litert_gpu_ms": medians.get("gpu"),
        "litert_cpu_ms": min(medians[n] for n in THREAD_COUNTS),
        "over_gpu": gpu and medians["gpu"] / ours,
        "over_best": min(medians.values()) / ours,
        "error": error,
        "launches": len(prepared.execute_timed(inputs, kernels=True)[1].kernels),
        "prepare_s": prepare_seconds,
        "litert_compile_s": gpu and compile_seconds,
    }


def copy_nanoseconds(size):
    context = find_device().context
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    noise = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    source, target = (cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=noise) for _ in "ab")
    events = [cl.enqueue_copy(queue, target, source) for _ in range(12)]
    queue.finish()
    return np.median([event.profile.end - event.profile.start for event in events[2:]])


def compare_bandwidth(device, size):
    """The kernel's own time: host to host, the bus sets the pace and not the device's memory."""
    values = np.random.default_rng(0).random(size // 4, np.float32) + np.float32(0.5)
    tensor = {"type": "TENSOR_FLOAT32", "dimensions": [values.size]}
    operands = [{**tensor, "lifetime": f"SUBGRAPH_{role}"} for role in ("INPUT", "OUTPUT")]
    copy = copy_nanoseconds(size)
    for name, exact in (("NEG", np.negative), ("RSQRT", lambda x: 1 / np.sqrt(x))):
        operations = [{"type": name, "inputs": [0], "outputs": [1]}]
        graph = {"operands": operands, "operations": operations, "inputs": [0], "outputs": [1]}
        with device.prepare(nndriver.Model.from_dict({"main": graph})) as prepared:
            if not np.abs(prepared.execute([values])[0] - exact(values)).max() <= 1e-6:
                raise SystemExit(f"{name}: the output is wrong")
            timings = [prepared.execute_timed([values], kernels=True)[1] for _ in range(5)]
        kernel = np.median([timing.kernels[0].duration_ns for timing in timings])
        yield {
            "operator": name,
            "gb_per_s": 2 * size / kernel,
            "copy_gb_per_s": 2 * size / copy,
            "share": copy / kernel,
            "host_to_host_ms": np.median([timing.driver_ns for timing in timings]) / 1e6,
        }


def main(
    models: list[Path],
    image: Path | None = None,
    output: Path | None = None,
    bandwidth_mib: int = 1024,
):
    with nndriver.open(["opencl", "litert"]) as device:
        results = {
            "device": device.get_capabilities().backends[0].device,
            "models": [compare_model(device, path, image) for path in models],
            "bandwidth": list(compare_bandwidth(device, bandwidth_mib * 2**20)),
        }
    print(results["device"])
    show(results["models"])
    show(results["bandwidth"])
    speedups = [row["over_best"] for row in results["models"]]
    print(f"geometric mean over LiteRT's best: {math.prod(speedups) ** (1 / len(speedups)):.2f}x")
    if output:
        output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
