"""LiteRT by itself, host array to host array."""

import os

from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.gpu_options import GpuOptions
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.options import Options
from measuring import median_milliseconds

_THREAD_COUNTS = [n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))]


def litert_cpu(path, threads=1, kernels=OpResolverType.AUTO):
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    sources = [each["index"] for each in interpreter.get_input_details()]
    targets = [each["index"] for each in interpreter.get_output_details()]

    def run(inputs):
        for index, array in zip(sources, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in targets]

    return run


def quickest_on_cpu(path, inputs):
    """By thread count: the two that lead after one round."""
    runs = {threads: litert_cpu(path, threads) for threads in _THREAD_COUNTS}
    first_round = median_milliseconds(runs, inputs, rounds=1)
    return {threads: runs[threads] for threads in sorted(runs, key=first_round.get)[:2]}


def compile_for_gpu(path):
    """None where LiteRT cannot put the whole model on a GPU."""
    options = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    try:
        return CompiledModel.from_file(str(path), options=options)
    except RuntimeError:
        return None


def litert_gpu(path, expected):
    model = compile_for_gpu(path)
    if model is None:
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
