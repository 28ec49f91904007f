"""Has a run's first persistent kernel fetch the inputs, and its last one store the outputs.

That saves two commands. The first kernel also starts while the host copies the inputs, and the
host sees the outputs sooner than the driver would report the end of the run.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from nndriver.model.types import Array
from nndriver.transport.memory import pool_of
from nndriver_opencl.kernels.frames import PIECE_BYTES, SIGNAL_BYTES, VECTOR_BYTES
from nndriver_opencl.kernels.syntax import ceil_div
from nndriver_opencl.planning.plan import Plan, Slot
from nndriver_opencl.runtime import copying, enqueue
from nndriver_opencl.runtime.memory import is_pinned, span_of
from nndriver_opencl.runtime.replay import INPUTS, OUTPUTS, LoneLaunch, PersistentLaunch
from nndriver_opencl.runtime.tensors import OpenCLTensor
from nndriver_opencl.runtime.zero_copy import (
    MOST_COPIED_BYTES,
    MOST_FETCHED_BYTES,
    HostBuffer,
    Place,
    ZeroCopy,
)

_TRANSFER = struct.Struct("4I")  # As in transfers.cl.
LEAST_ALONE_BYTES = 2**16
"""A smaller array is copied in the time that it takes to enqueue a transfer."""


class KernelTransfer:
    """A persistent kernel's three arguments for moving the inputs, or for moving the outputs.

    They stay set between launches, since a run's first launch should wait for as little as it can.
    """

    def __init__(
        self, launch: PersistentLaunch, position: int, span: tuple[int, int], signals: HostBuffer
    ) -> None:
        self.launch, self._position, self._signals = launch, position, signals.buffer
        self._start, self._count = span[0] // VECTOR_BYTES, ceil_div(span[1], VECTOR_BYTES)
        self.signals = copying.Signals(signals.memory, ceil_div(span[1], PIECE_BYTES))
        self.place: Place | None = None
        """It keeps the buffer alive, which a kernel's argument does not."""
        self._is_signalled = False

    def use(self, place: Place | None, is_signalled: bool = True) -> None:
        """Where the next launches find or leave the tensors. With None they do not move them."""
        if place != self.place or is_signalled != self._is_signalled:
            kernel, position = self.launch.kernel, self._position
            kernel.set_arg(position, place.buffer if place else None)
            kernel.set_arg(position + 1, self._signals if place and is_signalled else None)
            self.place, self._is_signalled = place, is_signalled
            self._bind_numbers()

    def count_launch(self) -> None:
        """After each one that moves the tensors."""
        self.signals.number += 1
        self._bind_numbers()

    def _bind_numbers(self) -> None:
        on_host = self.place.offset // VECTOR_BYTES if self.place else 0
        fields = self._start, on_host, self._count, (self.signals.number + 1) % 2**32
        self.launch.bind_bytes(self._position + 2, _TRANSFER.pack(*fields))


class Fetcher:
    """Launches a run's first kernel so that it fetches the inputs, in place or from a mirror."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        transfer: KernelTransfer,
        mirror: cl.Buffer,
        views: list[Array],
        zero_copy: ZeroCopy,
    ) -> None:
        self._transfer, self._zero_copy, launch = transfer, zero_copy, transfer.launch
        self._mirror, self._views = Place(mirror, 0), views
        self._is_one_large = len(views) == 1 and views[0].nbytes >= LEAST_ALONE_BYTES
        self._launch_and_copy = enqueue.staging_launcher(
            queue, launch.kernel, launch.sizes, views[0], transfer.signals
        )
        self._copied: Array | None = None
        """The input that is yet to be copied to the mirror."""

    def prepare(self, inputs: Sequence[Any]) -> bool:
        """False if commands must send them: rows, tensors on the device, and large pinned arrays
        that kernels cannot read.
        """
        first = inputs[0]
        is_one_block = (
            self._is_one_large
            and type(first) is np.ndarray
            and copying.is_copied_as_bytes(self._views[0], first)
        )
        if is_one_block and first.base is not None and (place := self._zero_copy.place_of(first)):
            self._transfer.use(place, is_signalled=False)
        elif any(map(_is_for_commands, inputs)):
            return False
        elif is_one_block:
            self._transfer.use(self._mirror)
            self._copied = first
        else:
            for view, given in zip(self._views, inputs, strict=True):
                view[...] = given
            self._transfer.use(self._mirror, is_signalled=False)
        return True

    def launch(self) -> None:
        copied, self._copied, launch = self._copied, None, self._transfer.launch
        if copied is None:
            launch.enqueue(stepwise=False)
        else:
            self._launch_and_copy(copied)
            launch.count_run()
        self._transfer.count_launch()

    def disable(self) -> None:
        self._transfer.use(None)


def _is_for_commands(given: Any) -> bool:
    if isinstance(given, (tuple, OpenCLTensor)):
        return True
    is_large_view = given.base is not None and given.nbytes >= LEAST_ALONE_BYTES
    return is_large_view and (is_pinned(given) or pool_of(given) is not None)


def kernel_transfers(
    plan: Plan, launches: Sequence[LoneLaunch], queue: cl.CommandQueue, zero_copy: ZeroCopy | None
) -> tuple[KernelTransfer | None, KernelTransfer | None]:
    """Of the inputs and of the outputs, where the plan and the device allow each."""
    if not (zero_copy and launches and copying.has_library()):
        return None, None

    def transfer(
        launch: LoneLaunch, position: int, slots: Sequence[Slot], most_bytes: int
    ) -> KernelTransfer | None:
        _, size = span = span_of(slots)
        if not (isinstance(launch, PersistentLaunch) and 0 < size <= most_bytes):
            return None
        signals = zero_copy.allocate(queue, ceil_div(size, PIECE_BYTES) * SIGNAL_BYTES)
        return signals and KernelTransfer(launch, position, span, signals)

    return (
        transfer(launches[0], INPUTS, plan.inputs, MOST_FETCHED_BYTES),
        transfer(launches[-1], OUTPUTS, plan.outputs, MOST_COPIED_BYTES),
    )
