"""What `nndriver demo` runs and prints."""

import time
from importlib.resources import as_file, files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from nndriver.backend.discovery import Backends, start_backends, survey
from nndriver.cli import common
from nndriver.client.device import connect
from nndriver.demo.digits import SIDE, draw_digit
from nndriver.engine.device import LocalDevice
from nndriver.formats.model import Model
from nndriver.interface import Device, PreparedModel
from nndriver.model.types import Array
from nndriver.server.server import Server
from nndriver.transport.address import Address

_DIGITS_IN_A_ROW = 4
_DIGITS_SHOWN = 8


def show(compute: str | None) -> None:
    backends = start_backends(compute) if compute else _every_backend()
    with (
        TemporaryDirectory() as folder,
        Server(LocalDevice(backends), Address(Path(folder, "demo.sock"))) as server,
        connect(str(server.address), tls=False) as device,
    ):
        print(f"Started a service on {server.address}")
        for backend in device.get_capabilities().backends:
            print(f"  {backend.name}: {common.printable(backend.device)}")
        _show_operation_list(device)
        _show_digits(device)


def _every_backend() -> Backends:
    """The backends to show, with OpenCL even where its device is a slow CPU."""
    found = survey()
    for reason in found.missing.values():
        print(f"Note: {common.printable(reason)}\n")
    return found.available


def _prepare(device: Device, name: str) -> tuple[Model, PreparedModel]:
    with as_file(files("nndriver.demo") / name) as path:
        model = Model.load(path)
    return model, common.prepare(device, model)


def _run(model: Model, prepared: PreparedModel, array: Array) -> Array:
    with common.working("Compiling for this shape"):
        prepared.execute([array])
    start = time.perf_counter()
    (result,), timing = prepared.execute_timed([array])
    elapsed = time.perf_counter() - start
    pairs = zip(model.main.operations, prepared.placement, strict=True)
    common.print_table(("operation", "backend"), ((each.type, name) for each, name in pairs))
    print(f"  {timing.driver_ns / 1e6:.2f} ms in the driver, {elapsed * 1e3:.2f} ms over gRPC\n")
    return result


def _show_operation_list(device: Device) -> None:
    common.out.print("\n1. An operation list: y = -1 / sqrt(x)", style="bold")
    x = np.array([0.25, 1, 4, 16, 100], np.float32)
    y = _run(*_prepare(device, "negated_rsqrt.json"), x)
    for name, values in (("x", x), ("y", y)):
        print(f"  {name} =", *(f"{value:7.2f}" for value in values))


def _show_digits(device: Device) -> None:
    common.out.print("\n2. A .tflite classifier, on digits drawn just now", style="bold")
    random = np.random.default_rng()
    digits = random.permutation(10)[:_DIGITS_SHOWN]
    images = np.stack([draw_digit(digit, random) for digit in digits])
    probabilities = _run(*_prepare(device, "digits.tflite"), images)
    for start in range(0, _DIGITS_SHOWN, _DIGITS_IN_A_ROW):
        row = range(start, start + _DIGITS_IN_A_ROW)
        columns = [
            [
                *_picture(images[each]),
                f"drew {digits[each]}, saw {probabilities[each].argmax()}",
                f"({probabilities[each].max():.0%} sure)",
            ]
            for each in row
        ]
        for line in zip(*columns, strict=True):
            print("  " + "   ".join(cell.center(SIDE) for cell in line))
    print(f"\n{np.sum(probabilities.argmax(1) == digits)} of {_DIGITS_SHOWN} right")


def _picture(image: Array) -> list[str]:
    """Two rows of pixels to a line of text."""
    ink = np.pad(image[..., 0] > 0.4, ((0, SIDE % 2), (0, 0))).astype(int)
    shades = " '.#" if common.out.options.ascii_only else " ▀▄█"
    return ["".join(shades[each] for each in line) for line in ink[::2] + 2 * ink[1::2]]
