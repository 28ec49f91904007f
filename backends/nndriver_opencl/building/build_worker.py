"""A process that turns sources into binaries. Run by its path, it imports only pyopencl.

Its arguments are a socket's descriptor, the device's name and the build options.
"""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import pyopencl as cl


def main(descriptor: str, name: str, *options: str) -> None:
    devices = []
    for platform in cl.get_platforms():
        with suppress(cl.Error):
            devices += [each for each in platform.get_devices() if each.name == name]
    context = cl.Context(devices[:1])
    with Connection(int(descriptor)) as parent:
        parent.send_bytes(b"ready")
        while True:
            program = cl.Program(context, parent.recv_bytes().decode()).build(options)
            (binary,) = program.binaries
            # NVIDIA's binary is still assembly. This leaves machine code in the driver's cache.
            cl.Program(context, devices[:1], [binary]).build(options)
            parent.send_bytes(binary)


if __name__ == "__main__":
    main(*sys.argv[1:])
