"""Every signature of a file runs whole, and LiteRT never sets up the others in this process."""

import numpy as np
import pytest

import nndriver
from nndriver.backend.discovery import start_backends
from nndriver.engine.device import LocalDevice
from nndriver.formats.tflite import decoding, schema
from nndriver.formats.tflite.reader import TfliteFile
from nndriver.graph.ir import Tensor
from nndriver.model.content import content_of
from nndriver_litert import LiteRTBackend, c_api, sandbox
from nndriver_litert.buffers import Port
from nndriver_litert.session import InterpreterSession
from nndriver_litert.traits import FileTraits, LiteRTFile
from tests.backends.litert.test_large_weights import dense, memfd_sizes
from tests.support.decoders import ROW, sign, summing
from tests.support.models import assert_agree, noise
from tests.support.nets import INT8, built

WIDTH, HALF = 1024, (np.float16, 0, 0)
WEIGHTS = [noise((WIDTH, WIDTH), seed=seed) / 32 for seed in range(4)]


@pytest.fixture
def device():
    return nndriver.open("litert")


def file_of(**builds):
    """A signature for each function of a net, from x to y. The first has the first subgraph."""

    def build(n):
        first, *others = builds.values()
        n.end_subgraph(output := first(n))
        indexes = [0, *map(n.subgraph, others)]
        sign(n, {key: (index, ["x"], ["y"]) for key, index in zip(builds, indexes, strict=True)})
        return output

    return built(build)[0]


def run_whole(device, content, signature, x):
    prepared = device.prepare(nndriver.Model.from_tflite(content, signature=signature))
    assert prepared._model.executable._runs_whole
    return prepared.execute([x])[0]


def layers_on(buffers, rows, count):
    """Signatures share weights by naming one buffer in tensors of their own."""

    def build(n):
        x = n.input((rows, WIDTH))
        for layer in range(count):
            weights = n.tensor((WIDTH, WIDTH)) if layer in buffers else n.constant(WEIGHTS[layer])
            table = n.writer.subgraph.tensors[weights]
            table.buffer = buffers.setdefault(layer, table.buffer)
            x = dense(n, x, weights)
        return x

    return build


def negation(n):
    return n.op("NEG", n.input((1, 3)))


def test_signatures_share_one_decoding_and_one_packed_copy(device, monkeypatch):
    buffers, decodings, decode = {}, [], decoding.decode
    content = content_of(file_of(fill=layers_on(buffers, 5, 3), step=layers_on(buffers, 1, 4)))
    monkeypatch.setattr(sandbox, "_Process", None)
    monkeypatch.setattr(decoding, "decode", lambda *given: decodings.append(1) or decode(*given))
    prepared = []
    for signature, rows, count in (("fill", 5, 3), ("step", 1, 4)):
        prepared.append(device.prepare(nndriver.Model.from_tflite(content, signature=signature)))
        expected = x = noise((rows, WIDTH))
        for weights in WEIGHTS[:count]:
            expected = expected @ weights.T
        assert_agree(prepared[-1].execute([x]), [expected])
    assert memfd_sizes("weights") == [pytest.approx(len(content), 0.01)]
    assert len(decodings) == 1


def test_a_signature_that_would_crash_litert_spoils_no_other(device, monkeypatch):
    def crashing(n):
        """Its blockwise scales have no values, and XNNPACK reads them."""
        weights, scales = n.constant(np.ones((4, 32), np.int8), INT8), n.tensor((4, 1), HALF)
        table = n.writer.subgraph.tensors[weights]
        table.type = schema.TensorType.INT4
        table.quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(scales, -1, 32),
        )
        return dense(n, n.input((1, 32)), weights)

    content = content_of(file_of(bad=crashing, good=layers_on({}, 1, 4)))
    bad = LiteRTFile(content, FileTraits(TfliteFile(content).root).of(0))
    with pytest.raises(sandbox.Crash):
        sandbox.try_in_sandbox(bad, [Tensor(np.dtype(np.float32), (1, 32))])
    monkeypatch.setattr(sandbox, "_Process", None)
    x = noise((1, WIDTH))
    expected = np.linalg.multi_dot([x, *(each.T for each in WEIGHTS)])
    assert_agree([run_whole(device, content, "good", x)], [expected])


def test_a_signature_that_xnnpack_rejects_runs_without_it(device, monkeypatch):
    def with_a_scale_of_zero(n):
        weights = n.constant(np.ones((2, 3), np.int8), (np.int8, [0.5, 0], 0))
        return dense(n, n.input((1, 3)), weights)

    content = content_of(file_of(odd=with_a_scale_of_zero, good=layers_on({}, 1, 4)))
    x = noise((1, WIDTH))
    expected = np.linalg.multi_dot([x, *(each.T for each in WEIGHTS)])
    assert_agree([run_whole(device, content, "good", x)], [expected])
    assert run_whole(device, content, "odd", ROW) == pytest.approx(np.float32([[3, 0]]), abs=0.02)


def test_the_interpreter_is_not_set_on_a_file_with_other_signatures(device, monkeypatch):
    def plain_only(self, file, inputs, threads=1, xnnpack=True):
        assert not xnnpack
        start(self, file, inputs, threads, xnnpack)

    start, content = InterpreterSession.__init__, file_of(a=negation, b=negation)
    monkeypatch.setattr(InterpreterSession, "__init__", plain_only)
    monkeypatch.setattr(sandbox, "_Process", None)
    for signature in "ab":
        assert run_whole(device, content, signature, ROW).tolist() == [[-1, -2, -3]]


def test_large_outputs_go_back_in_uncopied_and_stay_as_they_were(device, monkeypatch):
    width = 2**15
    prepared, x = device.prepare(summing("fill", width=width)), noise((1, width))
    totals = [prepared.execute([x, x])[0]]
    totals.append(prepared.execute([totals[0][:, ::-1], totals[0]])[0])
    fresh = device.prepare(summing("step", width=width))
    made, buffer = [], Port.buffer
    monkeypatch.setattr(Port, "buffer", lambda port, run: made.append(port) or buffer(port, run))
    for _ in range(2):
        totals.append(fresh.execute([totals[-1], totals[0], totals[0]])[2])
    assert len(made) == 2 * len(fresh.outputs)
    second = 11 * x + 110 * x[:, ::-1]
    assert_agree(totals, [11 * x, second, second + 11 * x, second + 22 * x])


def test_a_later_signature_runs_in_a_sandbox_where_it_must(device):
    content = file_of(a=negation, b=lambda n: n.opaque_round(n.input((1, 3))))
    assert run_whole(device, content, "b", ROW + 0.75).tolist() == [[2, 3, 4]]


def test_a_key_that_is_not_plain_reaches_no_option(device, monkeypatch):
    key, options, add = 'b"]\nenable_profiling = true', [], c_api.add_options
    monkeypatch.setattr(
        c_api, "add_options", lambda *given: options.append(given[2]) or add(*given)
    )
    content = file_of(a=lambda n: n.op("ABS", n.input((1, 3))), **{key: negation})
    assert run_whole(device, content, key, ROW).tolist() == [[-1, -2, -3]]
    assert "profiling" not in "".join(options)


def test_a_backend_that_knows_only_first_subgraphs_gets_the_others_taken_apart(monkeypatch):
    monkeypatch.setattr(LiteRTBackend, "runs_any_subgraph", False)
    prepared = LocalDevice(start_backends("litert")).prepare(summing("fill"))
    assert not prepared._model.executable._runs_whole
    assert prepared.execute([ROW, ROW])[0].tolist() == [[11, 22, 33]]


@pytest.mark.parametrize(
    "build",
    [
        lambda n: n.op("BROADCAST_TO", n.input((1, 3, 1, 4, 2)), [1, 3, 3, 4, 2]),
        lambda n: n.op("TILE", n.input((1, 3, 1, 4, 2)), [2, 1, 3, 1, 1]),
        lambda n: n.op("GATHER_ND", n.input((2, 3)), np.int32([[[[[1, 2], [0, 1]]]]])),
        lambda n: n.op("RESHAPE", n.input((1,)), np.int32([])),
    ],
)
def test_a_transformer_s_movements_need_no_sandbox(device, reference, monkeypatch, build):
    monkeypatch.setattr(sandbox, "_Process", None)
    content, inputs = built(build)
    expected = reference.prepare(nndriver.Model.from_tflite(content)).execute(inputs)
    assert_agree([run_whole(device, content, None, *inputs)], expected)
