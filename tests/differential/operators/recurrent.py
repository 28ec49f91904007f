"""Recurrent layers, for their first run."""

import numpy as np

from tests.differential.drawing import draws
from tests.differential.graphs import FLOAT, INT32, Kind, Tensor

TANH = 4
INT8, INT16 = Kind("INT8"), Kind("INT16")


class Cell:
    """The sizes and the kind of weights of one layer."""

    def __init__(self, d, is_sequence, may_be_integer=False):
        self.d, self.units = d, d.randint(1, 6)
        self.form = d.choice(("float", "float", "hybrid", *["integer"] * 2 * may_be_integer))
        self.batch, self.depth, self.options = d.randint(1, 3), d.randint(1, 6), {}
        shape = [self.batch, self.depth]
        if is_sequence:
            self.options["timeMajor"] = d.chance()
            shape.insert(1 - self.options["timeMajor"], d.randint(1, 4))
        self.data = d.floats(shape, constant=0)
        if self.form == "integer":
            self.data = d.tensor(d.quantize(d.choice((INT8, INT8, INT16)), 6), shape, constant=0)
        self.options["asymmetricQuantizeInputs"] = self.form == "hybrid" and d.chance()
        self.options["fusedActivationFunction"] = d.choice((TANH, TANH, d.randint(0, TANH)))

    def weights(self, *shape, integer=INT8):
        if self.form == "float":
            return self.d.floats(shape, 0.5, constant=1)
        kind = integer if self.form == "integer" else INT8
        kind = kind.quantized(self.d.between(0.4, 1) / kind.limits[1])
        return self.d.tensor(kind, shape, self.d.values(kind, shape).clip(-kind.limits[1]), 1)

    def bias(self, width):
        if self.form == "integer":
            return self.d.tensor(INT32, (width,), self.d.floats((width,), 2000).value, 1)
        return self.d.floats((width,), 0.5, constant=1)

    def state(self, width, kind=FLOAT):
        return Tensor(kind, "variable", np.zeros((self.batch, width), kind.dtype))

    def simple(self):
        matrices = [self.weights(self.units, n) for n in (self.depth, self.units)]
        return [*matrices, self.bias(self.units), self.state(self.units)]

    def gates(self, make, is_coupled, count=4):
        return [None if is_coupled and not gate else make() for gate in range(count)]

    def lstm(self):
        """The 17 weights, the width of the output, and whether there is no input gate."""
        d, units, is_coupled = self.d, self.units, self.d.chance(0.3)
        projected = d.randint(1, 4) * d.chance(0.3)
        tensors = self.gates(lambda: self.weights(units, self.depth), is_coupled)
        tensors += self.gates(lambda: self.weights(units, projected or units), is_coupled)
        peepholes = self.gates(lambda: self.weights(units, integer=INT16), is_coupled, 3)
        tensors += peepholes if d.chance(0.3) else [None] * 3
        tensors += self.gates(lambda: self.bias(units), is_coupled)
        tensors += [self.weights(projected, units) if projected else None]
        tensors += [self.bias(projected) if projected and d.chance() else None]
        self.options |= {clip: d.choice((0.0, 0.6)) for clip in ("cellClip", "projClip")}
        return tensors, projected or units, is_coupled


@draws("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", weight=0.4)
def simple(d):
    cell = Cell(d, is_sequence=d.name != "RNN")
    table = "RNN" if d.name == "RNN" else "SequenceRNN"
    return d.step([cell.data, *cell.simple()], FLOAT, table, **cell.options)


@draws("BIDIRECTIONAL_SEQUENCE_RNN", weight=0.3)
def simple_both_ways(d):
    cell, merges = Cell(d, is_sequence=True), d.chance()
    auxiliary = [d.floats(cell.data.shape), *(cell.weights(cell.units, cell.depth) for _ in "fb")]
    auxiliary = (auxiliary[: d.choice((0, 0, 1, 3))] + [None] * 3)[:3]
    inputs, outputs = (
        [cell.data, *cell.simple(), *cell.simple(), *auxiliary],
        [FLOAT] * (2 - merges),
    )
    return d.step(inputs, outputs, "BidirectionalSequenceRNN", mergeOutputs=merges, **cell.options)


@draws("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", weight=0.6)
def lstm(d):
    cell = Cell(d, is_sequence=d.name != "LSTM", may_be_integer=True)
    (tensors, width, is_coupled), is_integer = cell.lstm(), cell.form == "integer"
    result = d.quantize(cell.data.kind, 2) if is_integer else FLOAT
    memory = INT16.quantized(2.0 ** -d.randint(9, 14)) if is_integer else FLOAT
    tensors += [cell.state(width, result), cell.state(cell.units, memory)]
    if d.chance(0.3):
        gain = (lambda n: cell.weights(n, integer=INT16)) if is_integer else cell.bias
        tensors += cell.gates(lambda: gain(cell.units), is_coupled)
    table = "LSTM" if d.name == "LSTM" else "UnidirectionalSequenceLSTM"
    step = d.step([cell.data, *tensors], result, table, **cell.options)
    if is_integer:
        hidden = d.quantize(INT8, 2) if tensors[15] else result
        kinds = [*(INT16.quantized(d.between(1e-4, 4e-4)) for _ in range(4)), hidden]
        step.intermediates = [*map(Tensor, kinds)]
    return step


@draws("BIDIRECTIONAL_SEQUENCE_LSTM", weight=0.3)
def lstm_both_ways(d):
    cell, merges = Cell(d, is_sequence=True), d.chance()
    directions = [cell.lstm(), cell.lstm()]
    inputs = [cell.data, *(each for tensors, _, _ in directions for each in tensors)]
    inputs += [cell.state(n) for _, width, _ in directions for n in (width, cell.units)]
    auxiliary = [d.floats(cell.data.shape)]
    for _, _, is_coupled in directions:
        auxiliary += cell.gates(lambda: cell.weights(cell.units, cell.depth), is_coupled)
    inputs += (auxiliary[: d.choice((0, 0, 1, 9))] + [None] * 9)[:9]
    table, outputs = "BidirectionalSequenceLSTM", [FLOAT] * (2 - merges)
    return d.step(inputs, outputs, table, mergeOutputs=merges, **cell.options)


@draws("SVDF", weight=0.4)
def svdf(d):
    cell, rank, memory = Cell(d, is_sequence=False), d.randint(1, 3), d.randint(1, 4)
    filters = rank * cell.units
    inputs = [cell.data, cell.weights(filters, cell.depth), cell.weights(filters, memory)]
    inputs += [cell.bias(cell.units) if d.chance(0.7) else None, cell.state(filters * memory)]
    return d.step(inputs, FLOAT, "SVDF", rank=rank, **cell.options)
