"""From a file to a model that can run, cold and with a warm cache, against LiteRT's GPU compile."""

import shutil
import time
from functools import partial

from litert_peer import compile_for_gpu
from measuring import timed
from worker import Worker

import nndriver
from sections.common import Case

_ONLY_OUR_CACHE = {"CUDA_CACHE_DISABLE": "1", "POCL_KERNEL_CACHE": "0", "PYOPENCL_NO_CACHE": "1"}


def rows(settings):
    with Worker(settings.row_seconds, _ONLY_OUR_CACHE) as worker:
        for path in settings.speed_models:
            yield path.stem, partial(_compare, worker, settings, path)


def _compare(worker, settings, path):
    shutil.rmtree(settings.scratch / "cache" / path.stem, ignore_errors=True)
    cold, _ = worker.call(_prepare, settings, path)
    with Worker(settings.row_seconds, _ONLY_OUR_CACHE) as fresh:
        warm, loading = fresh.call(_prepare, settings, path)
    peer = worker.call(_litert_seconds, path)
    return {
        "cold_s": cold,
        "warm_s": warm,
        "of_which_load_s": loading,
        "litert_gpu_s": peer,
        "cold_over_litert": peer and cold / peer,
        "warm_speedup": peer and peer / warm,
    }


def _prepare(settings, path):
    """The whole time, and the part that reads the file. Starting the backends is in neither."""
    settings.use_folders(path.stem)
    with nndriver.open(settings.compute) as device:
        start = time.perf_counter()
        loading, model = timed(nndriver.Model.load, path)
        prepared = device.prepare(model)
        seconds = time.perf_counter() - start
        case = Case(settings, path)
        case.check(prepared.execute(case.inputs))
    return seconds, loading


def _litert_seconds(path):
    seconds, model = timed(compile_for_gpu, path)
    return None if model is None else seconds
