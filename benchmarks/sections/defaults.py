"""Default settings on every model, against 1.2 times LiteRT's best time plus 20 µs."""

from functools import partial

from litert_peer import litert_gpu, quickest_on_cpu
from measuring import median_milliseconds
from worker import Worker

import nndriver
from nndriver.cli.common import placement_summary
from sections.common import Case

_FACTOR, _ALLOWANCE_MS = 1.2, 0.02
_LITERT_GPU_FLOOR_MS = 0.3  # Its GPU path has not come near this on any model.


def rows(settings):
    yield from _rows(settings, {}, gpu=True)


def rows_without_gpu(settings):
    nowhere = settings.scratch / "no_drivers"
    nowhere.mkdir(exist_ok=True)
    hidden = {"OCL_ICD_VENDORS": str(nowhere), "OCL_ICD_FILENAMES": "", "CUDA_VISIBLE_DEVICES": ""}
    yield from _rows(settings, hidden, gpu=False)


def _rows(settings, environment, gpu):
    with Worker(settings.row_seconds, environment) as worker:
        for path in settings.models:
            yield path.stem, partial(worker.call, _compare, settings, path, gpu)


def _compare(settings, path, gpu):
    case = Case(settings, path)
    settings.use_folders(path.stem)
    with nndriver.open() as device:
        if not gpu and any(each.name == "opencl" for each in device.get_capabilities().backends):
            raise RuntimeError("the GPU could not be hidden")
        prepared = device.prepare(case.model)
        # LiteRT's Interpreter carries its variables from run to run.
        ours = prepared.stream().execute if case.model.variables.written else prepared.execute
        case.check(ours(case.inputs))
        peers = quickest_on_cpu(path, case.inputs)
        cpu_ms = min(median_milliseconds(peers, case.inputs, rounds=1).values()) if gpu else 0
        if cpu_ms > _LITERT_GPU_FLOOR_MS and (on_gpu := litert_gpu(path, case.expected)):
            peers["gpu"] = on_gpu
        ms = median_milliseconds({"ours": ours} | peers, case.inputs)
    best = min(peers, key=ms.get)
    limit = _FACTOR * ms[best] + _ALLOWANCE_MS
    return {
        "ms": ms["ours"],
        "litert_ms": ms[best],
        "litert_on": best if best == "gpu" else f"{best} threads",
        "share_of_limit": ms["ours"] / limit,
        "within": ms["ours"] <= limit,
        "placement": placement_summary(prepared.placement),
    }
