"""Any tiling that the tuner may pick, on random layers, against the reference."""

import os
from dataclasses import replace

import numpy as np
import pytest

from nndriver_opencl import backend
from nndriver_opencl.kernels.tiling.layouts import Tiling, legal_layouts
from tests.backends.opencl.layers import KINDS, conv, depthwise
from tests.support.models import (
    F16,
    NONE,
    RELU6,
    Builder,
    assert_agree,
    assert_matches_reference,
    noise_for,
)

EVERY_KIND = [*KINDS.values(), (F16,)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("NNDRIVER_TILINGS", 4))))
def test_random_tilings(like_a_gpu, opencl_backend, reference, monkeypatch, either_layout, seed):
    random, device = np.random.default_rng(seed), opencl_backend.opencl
    if seed % 8 >= 4:
        monkeypatch.setattr(device, "hardware", replace(device.hardware, resident_groups=0))

    def any_tiling(_, shape, hardware):
        layouts = legal_layouts(shape, hardware)
        on_cores = [each for each in layouts if each.tiling.tensor_cores]
        return random.choice(on_cores if on_cores and random.random() < 0.6 else layouts).tiling

    monkeypatch.setattr(backend, "tuned_tiling", any_tiling)
    sizes = [3, 8, 13, 16, 24, 40, 68] if either_layout == "own layout" else [27, 32, 58, 90]
    depth, channels = random.choice([*sizes, 160, 200], 2).tolist()
    height, width = random.choice([1, 5, 8, 14, 23, 36], 2).tolist()
    b = Builder()
    x = b.input([int(random.integers(1, 4)), height, width, depth], *EVERY_KIND[seed % 4])
    size, stride = random.integers(1, 4, 2).tolist(), int(random.integers(1, 3))
    wide = conv(b, x, depth, channels, size, stride, activation=RELU6)
    separable = b.op("ADD", conv(b, depthwise(b, x, depth), depth, depth), x, NONE)
    model = b.model(wide, separable)
    prepared = like_a_gpu.prepare(model)
    inputs = noise_for(prepared, seed)
    assert_agree(prepared.execute(inputs), reference.prepare(model).execute(inputs))


def test_pixels_that_do_not_fill_their_last_round(like_a_gpu, reference, force_tiling):
    force_tiling(Tiling(7, 4, 8, 8, 2))
    b = Builder()
    model = b.model(conv(b, b.input([1, 9, 11, 40]), 40, 72, (3, 3)))
    assert_matches_reference(like_a_gpu, reference, model)
