"""The integer LSTM cells, bit for bit against LiteRT's."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from nndriver.graph.gate_tables import logistic_table, tanh_table
from tests.operators.single import INT, Given, run, single
from tests.support.litert import litert_stream, run_litert
from tests.support.models import QI8, QU8, assert_matches_reference, noise, refused
from tests.support.nets import Net

SYMM8, QI16 = "TENSOR_QUANT8_SYMM", "TENSOR_QUANT16_SYMM"
BATCH, DEPTH, TANH = 3, 5, 4
GATE_SCALES = (0.0007, 0.0005, 0.0009, 0.0006)


def as_litert(given):
    return given.array.dtype.type, *(*given.kind[1:], 0, 0)[:2]


@dataclass(frozen=True)
class Cell:
    units: int = 8
    coupled: bool = False
    peepholes: bool = False
    normalized: bool = False
    projected: int = 0
    cell_scale: float = 2**-11
    clips: tuple = (0.0, 0.0)
    hidden: tuple = (0.006, 0)

    def tensors(self):
        """The 24 tensor operands, with states of zero."""
        random, width = np.random.default_rng(self.units), self.projected or self.units

        def drawn(shape, reach, kind, scale=0.0, wanted=True):
            values = random.integers(-reach, reach, shape, endpoint=True)
            return Given(values, (kind, scale * random.uniform(0.5, 1.5))) if wanted else None

        def per_gate(*details, count=4, wanted=True):
            return [drawn(*details, wanted and (n or not self.coupled)) for n in range(count)]

        return [
            Given(noise((BATCH, DEPTH), np.int8), (QI8, 0.02, -9)),
            *per_gate((self.units, DEPTH), 127, SYMM8, 0.006),
            *per_gate((self.units, width), 127, SYMM8, 0.006),
            *per_gate(self.units, 32767, QI16, 2e-5, count=3, wanted=self.peepholes),
            *per_gate(self.units, 9_000_000 if self.normalized else 9000, INT[0], 0.0),
            drawn((width, self.units), 127, SYMM8, 0.006, self.projected),
            drawn(width, 5000, INT[0], 0.0, self.projected),
            Given(np.full((BATCH, width), self.output[2]), self.output),
            Given(np.zeros((BATCH, self.units)), (QI16, self.cell_scale)),
            *per_gate(self.units, 32767, QI16, 4e-5, wanted=self.normalized),
        ]

    @property
    def output(self):
        return (QI8, 0.009, 0 if self.clips[1] else 11) if self.projected else (QI8, *self.hidden)

    def model(self, tensors=None, constant=False, to=None):
        scalars = *self.clips, *GATE_SCALES, self.hidden[1], self.hidden[0]
        to = to or [self.output, (QI16, self.cell_scale), self.output]
        operands = *(tensors or self.tensors()), *scalars
        return single("QUANTIZED_LSTM", *operands, to=to, constant=constant)

    def on_litert(self):
        """A function from an input to the output and the cell state, which it keeps."""
        net, (source, *tensors) = Net(), self.tensors()
        handles = [net.input(source.array.shape, as_litert(source))]
        for position, each in enumerate(tensors, start=1):
            if position in (18, 19):
                handles.append(net.tensor(each.array.shape, as_litert(each), variable=True))
            else:
                handles.append(each and net.constant(each.array, as_litert(each)))
        options = {"cellClip": self.clips[0], "projClip": self.clips[1], "table": "LSTM"}
        output = net.op(
            "LSTM", *handles, to=as_litert(tensors[17]), fusedActivationFunction=TANH, **options
        )
        kinds = [*((np.int16, scale, 0) for scale in GATE_SCALES), (np.int8, *self.hidden)]
        net.last.intermediates = [net.tensor((0,), kind) for kind in kinds]
        return litert_stream(net.to_bytes([output, handles[19]]))


EVERYTHING = Cell(peepholes=True, normalized=True, projected=6, clips=(0.8, 0.7), hidden=(0.006, 5))
CELLS = {
    "plain": Cell(),
    # LiteRT takes the length of a peephole from the projection, so here the two are equal.
    "everything": replace(EVERYTHING, projected=8),
    "coupled": Cell(coupled=True, peepholes=True, cell_scale=2**-9, hidden=(0.004, -20)),
    "normalized": Cell(units=37, coupled=True, normalized=True, cell_scale=2**-15),
    "one normalized unit": Cell(units=1, normalized=True),
    "projected": Cell(units=64, projected=3, cell_scale=2**-13, hidden=(0.005, -7)),
}


@pytest.mark.parametrize("name", CELLS)
def test_forty_steps_follow_litert(reference, name):
    tensors = CELLS[name].tensors()
    model, arrays = CELLS[name].model(tensors)
    prepared, judge = reference.prepare(model), CELLS[name].on_litert()
    state = sum(each is not None for each in tensors[:18])
    for step in range(40):
        arrays[0] = noise((BATCH, DEPTH), np.int8, step)
        hidden, cell, output = prepared.execute(arrays)
        for found, wanted in zip((output, cell), judge(arrays[:1]), strict=True):
            np.testing.assert_array_equal(found, wanted)
        arrays[state : state + 2] = hidden, cell


def warmed(cell):
    """With constant weights, and states that are not zero."""
    tensors = cell.tensors()
    for position in (18, 19):
        array = tensors[position].array
        tensors[position].values = noise(array.shape, array.dtype)
    return cell.model(tensors, constant=True)


def test_opencl_agrees(opencl, reference):
    assert_matches_reference(opencl, reference, *warmed(replace(EVERYTHING, units=38)))


# With this scale of the weights, LiteRT rounds a sum as Android does: no shift follows.
UNIT, STATE, WEIGHTS = (QU8, 2**-7, 128), (QI16, 2**-11), (QU8, 0.02, 120)


def basic_cell(units=6):
    """LiteRT's five tensors, and the HAL's operands that it cuts them into."""
    whole = [
        Given(noise((BATCH, DEPTH), np.uint8), UNIT),
        Given(noise((BATCH, units), np.uint8), UNIT),
        Given(noise((4 * units, DEPTH + units), np.uint8) // 3 + 80, WEIGHTS),
        Given(noise((4 * units,), np.int16), (INT[0], 0.02 / 128)),
        Given(noise((BATCH, units), np.int16) // 3, STATE),
    ]
    source, hidden, weights, bias, cell = whole
    blocks = weights.array.reshape(4, units, -1)[[0, 2, 1, 3]]
    parts = [Given(each, WEIGHTS) for each in (*blocks[:, :, units:], *blocks[:, :, :units])]
    parts += [Given(each, bias.kind) for each in bias.array.reshape(4, -1)[[0, 2, 1, 3]]]
    return whole, [source, *parts, cell, hidden]


def test_the_16_bit_cell_is_litert_s_basic_one(exact):
    whole, operands = basic_cell(units=50)
    net = Net()
    handles = [net.input(each.array.shape, as_litert(each), each.array) for each in whole]
    kinds = [as_litert(whole[1]), as_litert(whole[4]), as_litert(whole[1]), (np.int16, 2**-12, 0)]
    options = {"table": "LSTM", "kernelType": 1, "fusedActivationFunction": TANH}
    hidden, cell, *_ = net.op("LSTM", *handles, to=kinds, **options)
    expected = run_litert(net.to_bytes([cell, hidden]), net.arrays)
    outputs = run(exact, "QUANTIZED_16BIT_LSTM", *operands, to=[STATE, UNIT], constant=True)
    for output, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output, wanted)


def test_the_tables_are_near_their_functions():
    codes = np.arange(-(2**15), 2**15)
    assert np.abs(logistic_table() - 2**15 / (1 + np.exp(-codes / 2**12))).max() < 8
    for bits in range(7):
        assert np.abs(tanh_table(bits) - 2**15 * np.tanh(codes / 2 ** (15 - bits))).max() < 16


@pytest.mark.parametrize(
    ("message", "cell", "changes"),
    [
        ("recurrent_input must be omitted", Cell(), {1: None}),
        (r"norm_cell must be \[8\]", EVERYTHING, {22: None}),
        (r"projection must be \[6, 8\]", EVERYTHING, {16: None}),
        ("does not take", Cell(), {2: Given(np.zeros((8, DEPTH)), (QI8, 1.0))}),
        ("power of two", Cell(cell_scale=0.001), {}),
        ("power of two", Cell(cell_scale=2**-8), {}),
        ("hidden_scale must be above 0", Cell(projected=2, hidden=(0.0, 0)), {}),
        ("must be an int8", Cell(projected=2, hidden=(1.0, 128)), {}),
        ("output 1 needs scale", Cell(), {19: Given(np.zeros((BATCH, 8)), (QI16, 2**-12))}),
    ],
)
def test_refused(reference, message, cell, changes):
    tensors = [changes.get(position, each) for position, each in enumerate(cell.tensors())]
    with refused(message):
        reference.prepare(cell.model(tensors)[0])


@pytest.mark.parametrize(
    ("position", "kind"), [(0, (QU8, 2**-7, 0)), (6, UNIT), (9, INT), (13, (QI16, 2**-12))]
)
def test_the_16_bit_cell_has_fixed_scales(reference, position, kind):
    _, operands = basic_cell()
    operands[position].kind = kind
    with refused("needs scale"):
        run(reference, "QUANTIZED_16BIT_LSTM", *operands, to=[STATE, UNIT])
