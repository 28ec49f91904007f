"""Starts OpenCL and forks. One child drops what it inherited, and another simply exits."""

import gc
import os
import sys

import numpy as np

import nndriver
from nndriver.backend.discovery import start_backends, survey
from nndriver.engine.device import LocalDevice
from tests.backends.opencl.layers import conv
from tests.support.models import Builder, assert_agree, noise_for, refused


def layer(channels):
    b = Builder()
    return b.model(conv(b, b.input([1, 4, 4, 32]), 32, channels))


def refuses_every_use(backend, device, prepared, tensor, pinned):
    uses = [
        lambda: prepared.execute(noise_for(prepared)),
        lambda: device.prepare(layer(36)),
        lambda: device.host_array((4,), np.float32),
        lambda: backend.device_tensor(tensor.dtype, tensor.shape),
        tensor.read,
        lambda: tensor.write(np.zeros(4, np.float32)),
        lambda: nndriver.open("opencl"),
    ]
    for use in uses:
        with refused("forked.*spawn.*service", "DEVICE_UNAVAILABLE"):
            use()
    assert "forked" in survey().missing["opencl"]
    on_the_cpu = nndriver.open().prepare(layer(36))
    assert on_the_cpu.execute(noise_for(on_the_cpu))[0].shape == (1, 4, 4, 36)


def start():
    backend = start_backends("opencl")["opencl"]
    device = LocalDevice({"opencl": backend})
    return {
        "backend": backend,
        "device": device,
        "prepared": device.prepare(layer(40)),
        "tensor": backend.device_tensor(np.dtype(np.float32), (4,)),
        "pinned": backend.pinned_bytes(64),
    }


if __name__ == "__main__":
    held = start()
    inputs = noise_for(held["prepared"])
    expected = held["prepared"].execute(inputs)
    held["pinned"][:] = 7
    for drops in (True, False):
        if not (child := os.fork()):
            refuses_every_use(**held)
            if drops:
                held["device"].close()
                held.clear()
                gc.collect()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert_agree(held["prepared"].execute(inputs), expected)
        assert (held["pinned"] == 7).all()
