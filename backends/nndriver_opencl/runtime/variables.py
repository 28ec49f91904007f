"""Finds the buffers in which one run reads and writes its variables."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from nndriver.budget import Charge
from nndriver.model.types import Array
from nndriver_opencl.planning.plan import VariableSlot
from nndriver_opencl.runtime.tensors import OpenCLTensor

Binding = tuple[OpenCLTensor, OpenCLTensor]
"""Where a variable's old value is read, and where its new one is written. Often they are one."""


class StreamVariables:
    """Tensors that many runs read and update in place, with the work for each done only once."""

    def __init__(self, slots: Sequence[VariableSlot], tensors: Sequence[OpenCLTensor]) -> None:
        self.identity = object()
        """By which a context knows its last user, without keeping that one's tensors alive."""
        self.tensors = tensors
        self.buffers = [tensor.buffer for tensor in tensors for _ in ("old", "new")]
        self.copied = copied_at_commit(slots, tensors)


def copied_at_commit(
    slots: Sequence[VariableSlot], news: Sequence[OpenCLTensor]
) -> list[tuple[OpenCLTensor, int]]:
    """The new values that no kernel could write in place, and their offsets in the arena."""
    return [(new, s.offset) for s, new in zip(slots, news, strict=True) if s.offset is not None]


class VariableBuffers:
    """Of one execution context. A variable that the caller keeps on the host gets a stand-in."""

    def __init__(
        self, queue: cl.CommandQueue, arena: cl.Buffer, slots: Sequence[VariableSlot]
    ) -> None:
        self._queue, self._arena, self._slots = queue, arena, slots
        self._stand_ins: dict[VariableSlot, OpenCLTensor] = {}

    def bind(
        self, inputs: Sequence[Array | OpenCLTensor], targets: Sequence[OpenCLTensor | None]
    ) -> list[Binding]:
        """Given all the graph's inputs, and its targets or none."""
        bindings = []
        for slot in self._slots:
            old = None if slot.input is None else inputs[slot.input]
            target = targets[slot.output] if targets and slot.output is not None else None
            if isinstance(old, OpenCLTensor):
                new = old if slot.output is None else target or self._stand_in(slot)
                if slot.is_patched and new is not old:
                    copy = cl.enqueue_copy(
                        self._queue, new.buffer, old.buffer, byte_count=new.nbytes
                    )
                    copy.wait()
                bindings.append((old, new))
                continue
            new = target or self._stand_in(slot)
            if old is not None:
                new.write(old)
            bindings.append((new, new))
        return bindings

    def commit(self, copied: Sequence[tuple[OpenCLTensor, int]]) -> None:
        """After a run that succeeded."""
        for new, at in copied:
            cl.enqueue_copy(
                self._queue, new.buffer, self._arena, src_offset=at, byte_count=new.nbytes
            )
        if copied:
            self._queue.finish()

    def for_warm_up(self) -> StreamVariables:
        """Variables of one size share a tensor, since a decoder has many, and no value matters."""
        by_size = {slot.nbytes: slot for slot in self._slots}
        tensors = {size: self._new_tensor(slot) for size, slot in by_size.items()}
        return StreamVariables(self._slots, [tensors[slot.nbytes] for slot in self._slots])

    def _stand_in(self, slot: VariableSlot) -> OpenCLTensor:
        if slot not in self._stand_ins:
            self._stand_ins[slot] = self._new_tensor(slot)
        return self._stand_ins[slot]

    def _new_tensor(self, slot: VariableSlot) -> OpenCLTensor:
        charge = Charge(slot.nbytes, "the variables of a run")
        charge.tie_to(tensor := OpenCLTensor(self._queue, np.dtype(slot.dtype), slot.shape))
        return tensor
