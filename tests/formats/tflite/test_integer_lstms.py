"""Fully quantized LSTMs equal LiteRT's bit for bit, from one run of a stream to the next."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import nndriver
from nndriver.formats.tflite.reader import TfliteFile
from tests.formats.tflite.integer_lstms import integer_lstm
from tests.support.litert import litert_stream
from tests.support.models import noise_for, refused
from tests.support.nets import Net, built

EVERYTHING = {"peepholes": True, "norms": True, "width": 6, "cellClip": 0.7, "projClip": 0.3}
FORMS = {
    "plain": {},
    "everything": {**EVERYTHING, "outer": (4, 2), "timeMajor": True},
    "one step": {"outer": (3,), "has_input_gate": False, "width": 5},
}


def prepared_on(device, **form):
    content, _ = built(partial(integer_lstm, **form))
    return device.prepare(nndriver.Model.from_tflite(content)), content


def follow_litert(device, **form):
    prepared, content = prepared_on(device, **form)
    stream, judge = prepared.stream(), litert_stream(content)
    for seed in range(5):
        (output,) = stream.execute(inputs := noise_for(prepared, seed))
        np.testing.assert_array_equal(output, judge(inputs)[0], strict=True)
        assert len(np.unique(output)) > 8
    return prepared


@pytest.mark.parametrize("form", FORMS)
def test_a_stream_follows_litert(device, form):
    follow_litert(device, **FORMS[form])


def test_a_long_sequence_that_is_too_wide_for_local_memory(opencl, opencl_backend, monkeypatch):
    device = opencl_backend.opencl
    monkeypatch.setattr(device, "hardware", replace(device.hardware, local_bytes=4096))
    prepared = follow_litert(opencl, outer=(1, 50), units=301)
    assert len(prepared.execute_timed(noise_for(prepared), kernels=True)[1].kernels) <= 5


def as_floats(n, **form):
    """The same layer, with every tensor as the real values that it stands for."""
    inner = Net()
    inner.end_subgraph(integer_lstm(inner, **form))
    file = TfliteFile(inner.writer.to_bytes())
    (layer,), tensors = file.subgraph(0).operators, file.subgraph(0).tensors
    scales = [file.computed(tensors[index]).scale for index in layer.inputs]

    def real(position):
        tensor = tensors[layer.inputs[position]]
        if tensor.isVariable:
            return n.tensor(tensor.shape, variable=True)
        scale = scales[position] or scales[0] * scales[position - 11]  # A bias has none.
        return file.constant(tensor).value() * scale

    rest = [real(k) if layer.inputs[k] >= 0 else None for k in range(1, 24)]
    options = {"table": "UnidirectionalSequenceLSTM", "fusedActivationFunction": 4}
    source = n.input(inner.arrays[0].shape)
    return n.op("UNIDIRECTIONAL_SEQUENCE_LSTM", source, *rest, **options)


def test_int16_follows_the_float_layer(reference, opencl):
    """LiteRT has no kernel for it."""
    form = {"dtype": np.int16, "peepholes": True}
    exact, other = (prepared_on(device, **form)[0] for device in (reference, opencl))
    (x,) = noise_for(exact)
    (output,) = exact.execute([x])
    np.testing.assert_array_equal(other.execute([x])[0], output, strict=True)
    judge = litert_stream(built(partial(as_floats, **form))[0])
    (wanted,) = judge([np.float32(x * exact.inputs[0].scale)])
    np.testing.assert_allclose(output * exact.outputs[0].scale, wanted, atol=1e-3)


def test_what_litert_misreads_is_left_to_it(reference):
    with refused("needs the litert backend: LiteRT misreads peepholes", "GENERAL_FAILURE"):
        prepared_on(reference, peepholes=True, width=4)
