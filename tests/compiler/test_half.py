"""Which graphs a backend may run in half precision."""

from pathlib import Path

import numpy as np
import pytest

import nndriver
from nndriver.engine.device import LocalDevice
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import TfliteFile
from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.server.server import Server
from nndriver.tools.verify import Verifier
from nndriver.transport.address import Address
from nndriver_reference.backend import ReferenceBackend, ReferenceWorkload
from tests.support.models import NONE, Builder, noise

DIGITS = Path(nndriver.__file__).parent / "demo/digits.tflite"


class Rounding(ReferenceBackend):
    """Rounds its outputs to float16 where it may."""

    def __init__(self):
        self.allowed = {}

    def compile(self, graph):
        self.allowed[graph.nodes[0].op] = graph.allows_half

        class Rounded(ReferenceWorkload):
            def run(self, inputs):
                return [y.astype(np.float16).astype(y.dtype) for y in super().run(inputs)]

        return Rounded(graph) if graph.allows_half else super().compile(graph)


def plus_folded_constant(relaxed=False):
    b = Builder()
    total = b.op("ADD", b.input([5]), b.op("NEG", b.constant([0.1])), NONE)
    return nndriver.Model.from_dict({**b.document(total), "relaxed": relaxed})


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("relaxed", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_half_needs_the_caller_or_both_the_model_and_the_operator(asked, relaxed, enabled):
    backend = Rounding()
    device = LocalDevice({"rounding": backend}, fp16_enabled=enabled)
    with (
        Server(device, Address.parse("127.0.0.1:0")) as server,
        nndriver.connect(str(server.address)) as remote,
    ):
        remote.prepare(plus_folded_constant(relaxed), half=asked)
    assert backend.allowed == {"NEG": False, "ADD": asked or (relaxed and enabled)}


@pytest.mark.parametrize(
    ("hint", "relaxed"),
    [(b"fp16accfp32", True), (b"fp16bf16accfp16", True), (b"bf16accfp16", False), (b"", False)],
)
def test_a_file_is_relaxed_by_its_metadata(hint, relaxed):
    writer = TfliteWriter()
    root = writer.root = TfliteFile(DIGITS.read_bytes()).root
    entry, buffer = schema.MetadataT(), schema.BufferT()
    entry.name, entry.buffer = "reduced_precision_support", len(root.buffers)
    buffer.data = np.frombuffer(hint, np.uint8)
    root.metadata, root.buffers = [entry], [*root.buffers, buffer]
    assert nndriver.Model.from_tflite(writer.to_bytes()).relaxed is relaxed


def test_verify_allows_for_rounding_and_keeps_its_judge_exact():
    judge = Rounding()
    verifier = Verifier(
        plus_folded_constant(), {"rounding": Rounding()}, {"judge": judge}, [noise((5,))], True
    )
    checks = list(verifier.checks(lambda steps, _: steps))
    assert all(check.passed and check.bound for check in checks)
    assert max(check.error for check in checks) > 1e-5
    assert not any(judge.allowed.values())
