"""MobileNetV2 and ResNet-50, against PyTorch with cuDNN and CUDA graphs.

Both sides run twice: from pinned memory, and from an ordinary float32 array.
"""

from functools import partial
from itertools import product

from measuring import error_of, median_milliseconds
from worker import Worker

import nndriver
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
    settings.use_folders(name, tuned=True)
    device = nndriver.open(settings.compute)
    ours = device.prepare(topology.model, half=half).execute
    pinned = device.host_array(inputs[0].shape, inputs[0].dtype)
    pinned[...] = inputs[0]

    def checked_error(who, run):
        if not (error := error_of(run(inputs), expected)) <= _BOUNDS[precision]:
            raise WrongOutput(f"{who} has a relative error of {error:.3g}")
        return error

    peer = TorchPeer(topology.module, inputs, half)
    runs = {
        "ours, pinned": lambda _: ours([pinned]),
        "torch, pinned": peer.from_pinned,
        "ours": ours,
        "torch": peer.from_array,
    }
    errors = {who: checked_error(who, run) for who, run in runs.items()}
    ms = median_milliseconds(runs, inputs)
    checked_error("ours", ours)  # A race may show only after many runs.
    return {
        "ms": ms["ours, pinned"],
        "torch_ms": ms["torch, pinned"],
        "speedup": ms["torch, pinned"] / ms["ours, pinned"],
        "from_array_ms": ms["ours"],
        "torch_from_array_ms": ms["torch"],
        "speedup_from_array": ms["torch"] / ms["ours"],
        "error": errors["ours"],
        "torch_error": errors["torch, pinned"],
        "torch": peer.description,
    }
