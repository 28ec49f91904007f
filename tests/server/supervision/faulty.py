"""A backend that crashes or hangs on demand, found as a third party's would be."""

import ctypes
import os
import time
from pathlib import Path

from nndriver_reference.backend import ReferenceBackend, ReferenceWorkload

CRASH, HANG, HANG_WITH_THE_GIL, LOSE_THE_DEVICE, FAIL, DAWDLE = range(1001, 1007)
"""Values of a run's first element."""
_LONG = 600


def install(folder):
    """Gives the folders for PYTHONPATH."""
    info = folder / "faulty-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[nndriver.backends]\nfaulty = {__name__}:Faulty\n")
    return [str(folder), str(Path(__file__).parents[3])]


def _crash():
    ctypes.string_at(0)


class Faulty(ReferenceBackend):
    """Asking about FLOOR crashes. Compiling SIN crashes, EXP hangs, LOG fails and ABS is slow."""

    automatic = False

    def __init__(self):
        super().__init__()
        self.lost = False
        self.signs = Path(os.environ["FAULTY_SIGNS"])
        if (self.signs / "absent").exists():
            raise RuntimeError("the device has gone")

    def refusal(self, node):
        return _crash() if node.op == "FLOOR" else None

    def is_lost(self):
        return self.lost

    def compile(self, graph):
        operations, backend = {node.op for node in graph.nodes}, self
        if "SIN" in operations:
            _crash()
        if "LOG" in operations:
            raise RuntimeError("no logarithms \x1b[31mtoday\n")
        time.sleep(_LONG * ("EXP" in operations) + 3 * ("ABS" in operations))

        class Obedient(ReferenceWorkload):
            def run(self, inputs):
                backend.obey(inputs[0].flat[0])
                return super().run(inputs)

        return Obedient(graph)

    def obey(self, order):
        if order in (HANG, DAWDLE):
            (self.signs / "running").touch()
            time.sleep(_LONG if order == HANG else 1)
        elif order == HANG_WITH_THE_GIL:
            ctypes.PyDLL(None).sleep(_LONG)
        elif order == CRASH:
            _crash()
        elif order in (FAIL, LOSE_THE_DEVICE):
            self.lost = order == LOSE_THE_DEVICE
            raise RuntimeError("a kernel faulted")
