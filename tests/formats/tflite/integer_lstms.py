"""Fully quantized LSTMs, with scales like a converter's."""

import numpy as np

from tests.support.models import noise

TANH = 4
DEPTH = 5


def integer_lstm(
    n,
    outer=(2, 4),
    units=6,
    width=None,
    dtype=np.int8,
    has_input_gate=True,
    peepholes=False,
    norms=False,
    **options,
):
    """`outer` is the batch and the steps, or only the batch for one step. `width` projects."""
    seeds, is_wide = iter(range(99)), dtype is np.int16
    step = 2**-15 if is_wide else 2**-7
    data, state = ((dtype, k * step, 0 if is_wide else zero) for k, zero in ((3, -7), (1.1, 4)))

    def stored(shape, kind, scale):
        values = np.maximum(noise(shape, kind, next(seeds)), -np.iinfo(kind).max)
        return n.constant(values, (kind, scale * (1 + next(seeds) / 50), 0))

    def bias(count):
        values = noise((count,), np.int16, next(seeds)) // (1 if is_wide else 8)
        return n.constant(values, (np.int64 if is_wide else np.int32, 0, 0))

    def per_gate(make, count=4, is_present=True):
        return [make() if is_present and (has_input_gate or k) else None for k in range(count)]

    batch = outer[-1] if options.get("timeMajor") else outer[0]
    tensors = [
        n.input((*outer, DEPTH), data),
        *per_gate(lambda: stored((units, DEPTH), np.int8, 0.004)),
        *per_gate(lambda: stored((units, width or units), np.int8, 0.02 / units**0.5)),
        *per_gate(lambda: stored((units,), np.int16, 2e-5), 3, peepholes),
        *per_gate(lambda: bias(units)),
        *([stored((width, units), np.int8, 0.005), bias(width)] if width else [None] * 2),
        n.tensor((batch, width or units), state, variable=True),
        n.tensor((batch, units), (np.int16, 2**-12, 0), variable=True),
        *per_gate(lambda: stored((units,), np.int16, 4e-5), 4, norms),
    ]
    hidden = (dtype, 0.9 * step, 0 if is_wide else -3) if width else state
    gates = [(np.int16, 1e-4 * (2 + k), 0) if norms else (np.float32, 0, 0) for k in range(4)]
    intermediates = [n.tensor((0,), kind) for kind in (*gates, hidden)]
    name, table = ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
    if len(outer) == 1:
        name = table = "LSTM"
    output = n.op(name, *tensors, to=state, table=table, fusedActivationFunction=TANH, **options)
    n.last.intermediates = intermediates
    return output
