"""MobileNetV2 and ResNet-50, against PyTorch with cuDNN and CUDA graphs."""

from functools import partial
from itertools import product

from measuring import error_of, median_milliseconds
from worker import Worker

from sections.common import WrongOutput

_NAMES = ("mobilenet_v2", "resnet50")
_BOUNDS = {"float32": 1e-4, "float16": 1e-2}


def rows(settings):
    with Worker(settings.row_seconds) as worker:
        for name, batch, precision in product(_NAMES, settings.batches, _BOUNDS):
            compare = partial(worker.call, _compare, settings, name, batch, precision)
            yield f"{name} {precision} batch {batch}", compare


def _compare(settings, name, batch, precision):
    import topologies  # Here, so that only this section's process loads torch.
    from torch_peer import TorchPeer, on_cpu

    topology, inputs = topologies.build(name, batch), [topologies.images(batch)]
    expected, half = on_cpu(topology.module, inputs), precision == "float16"
    ours = {
        variant: device.prepare(topology.model, half=half).execute
        for variant, device in settings.open_variants(name).items()
    }

    def checked_error(who, run):
        if not (error := error_of(run(inputs), expected)) <= _BOUNDS[precision]:
            raise WrongOutput(f"{who} has a relative error of {error:.3g}")
        return error

    peer = TorchPeer(topology.module, inputs, half)
    runs = ours | {"pinned": peer.from_pinned, "pageable": peer.from_array}
    errors = {who: checked_error(who, run) for who, run in runs.items()}
    ms, final = median_milliseconds(runs, inputs), list(ours)[-1]
    checked_error(final, ours[final])  # A race may show only after many runs.
    return {
        "ms": ms[final],
        "untuned_ms": ms["untuned"],
        "torch_ms": ms["pinned"],
        "torch_from_array_ms": ms["pageable"],
        "speedup": ms["pinned"] / ms[final],
        "speedup_from_array": ms["pageable"] / ms[final],
        "error": errors[final],
        "torch_error": errors["pinned"],
        "torch": peer.description,
    }
