"""From a file to a model that can run, cold and with a warm cache, against LiteRT's GPU compile."""

import shutil
import time
from functools import partial

from litert_peer import compile_for_gpu
from measuring import timed
from worker import Worker

import nndriver
from sections.common import Case

_DRIVER_CACHES = ("CUDA_CACHE_PATH", "POCL_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH")


def rows(settings):
    for path in settings.speed_models:
        yield path.stem, partial(_compare, settings, path)


def _compare(settings, path):
    """Each time in a new process. Cold, the drivers' own caches are empty too, for both sides."""
    folder = settings.scratch / "cache" / path.stem
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "driver").mkdir(parents=True)
    caches = dict.fromkeys(_DRIVER_CACHES, str(folder / "driver"))
    with Worker(settings.row_seconds, caches) as worker:
        cold, _ = worker.call(_prepare, settings, path)
        cold_peer = worker.call(_litert_seconds, path)
    with Worker(settings.row_seconds, caches) as worker:
        warm, loading = worker.call(_prepare, settings, path)
        warm_peer = worker.call(_litert_seconds, path)
    return {
        "cold_s": cold,
        "warm_s": warm,
        "of_which_load_s": loading,
        "litert_cold_s": cold_peer,
        "litert_warm_s": warm_peer,
        "cold_over_litert": cold_peer and cold / cold_peer,
        "warm_speedup": warm_peer and warm_peer / warm,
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
