"""Batch 1 in full precision, against LiteRT's best of CPU and GPU."""

from functools import partial

from litert_peer import litert_gpu, quickest_on_cpu
from measuring import median_milliseconds
from worker import Worker

from sections.common import Case


def rows(settings):
    with Worker(settings.row_seconds) as worker:
        for path in settings.speed_models:
            yield path.stem, partial(worker.call, _compare, settings, path)


def _compare(settings, path):
    case = Case(settings, path)
    ours = {
        key: each.prepare(case.model) for key, each in settings.open_variants(path.stem).items()
    }
    for prepared in ours.values():
        case.check(prepared.execute(case.inputs))
    cpu, gpu = quickest_on_cpu(path, case.inputs), litert_gpu(path, case.expected)
    peers = cpu | ({"gpu": gpu} if gpu else {})
    ms = median_milliseconds({key: each.execute for key, each in ours.items()} | peers, case.inputs)
    final = list(ours)[-1]
    case.check(ours[final].execute(case.inputs))  # A race may show only after many runs.
    return {
        "ms": ms[final],
        "untuned_ms": ms["untuned"],
        "litert_cpu_ms": min(ms[threads] for threads in cpu),
        "litert_gpu_ms": ms.get("gpu"),
        "litert_gpu_agrees": gpu and case.agrees(gpu(case.inputs)),
        "speedup": min(ms[peer] for peer in peers) / ms[final],
        "untuned_share": ms["tuned"] / ms["untuned"] if "tuned" in ms else None,
        "kernels": len(ours[final].execute_timed(case.inputs, kernels=True)[1].kernels),
    }
