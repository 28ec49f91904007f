"""Device memory, against the weights plus the peak of live tensors."""

import weakref
from functools import partial

from worker import Worker

from nndriver.backend.discovery import start_backends
from nndriver.engine.device import LocalDevice
from sections.common import Case


def rows(settings):
    with Worker(settings.row_seconds) as worker:
        for path in settings.speed_models:
            yield path.stem, partial(worker.call, _measure, settings, path)


def _measure(settings, path):
    case = Case(settings, path)
    settings.use_folders(path.stem)
    backends = start_backends(settings.compute)
    graphs = weakref.WeakKeyDictionary()  # Workloads that only fold constants drop out.
    compile_graph = backends["opencl"].compile

    def recording(graph):
        graphs[workload := compile_graph(graph)] = graph
        return workload

    backends["opencl"].compile = recording
    prepared = LocalDevice(backends).prepare(case.model)
    case.check(prepared.execute(case.inputs))
    used = sum(workload.device_bytes for workload in graphs)
    weights, live = sum(map(_weights, graphs.values())), max(map(_peak, graphs.values()))
    return {
        "device_mb": used / 1e6,
        "weights_mb": weights / 1e6,
        "peak_live_mb": live / 1e6,
        "ratio": used / (weights + live),
    }


def _weights(graph):
    return sum(tensor.nbytes for tensor in graph.consumers() if tensor.data is not None)


def _peak(graph):
    """Node by node, where a reshape or an activation may overwrite an input that it uses up."""
    last_reader = {tensor: readers[-1] for tensor, readers in graph.consumers().items()}
    live, peak = set(graph.inputs), 0
    for node in graph.nodes:
        spent = {t for t in node.inputs if last_reader[t] is node and t not in graph.outputs}
        live |= {*node.outputs}
        held = live - spent if node.op in ("RESHAPE", "CLAMP") else live
        peak = max(peak, sum(tensor.nbytes for tensor in held))
        live -= spent
    return peak
