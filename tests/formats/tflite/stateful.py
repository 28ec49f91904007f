"""Nets with state or control flow."""

import numpy as np

from nndriver.formats.tflite import schema
from tests.support.models import noise
from tests.support.nets import BOOL, FLOAT, INT32

BATCH, STEPS, DEPTH, UNITS = 2, 3, 5, 4
TANH, RELU = 4, 1


def weights(n, *shape, hybrid=False):
    seed = len(n.kinds)
    if hybrid:
        return n.constant(np.maximum(noise(shape, np.int8, seed), -127), (np.int8, 0.006, 0))
    return n.constant(noise(shape, seed=seed) / 2)


def state(n, width):
    return n.tensor((BATCH, width), variable=True)


def lstm_weights(n, depth=DEPTH, cifg=False, peepholes=False, projected=None, hybrid=False):
    def per_gate(*shape, count=4, wanted=True, **more):
        return [
            weights(n, *shape, **more) if wanted and (gate or not cifg) else None
            for gate in range(count)
        ]

    return [
        *per_gate(UNITS, depth, hybrid=hybrid),
        *per_gate(UNITS, projected or UNITS, hybrid=hybrid),
        *per_gate(UNITS, count=3, wanted=peepholes, hybrid=hybrid),
        *per_gate(UNITS),
        *(
            [weights(n, projected, UNITS, hybrid=hybrid), weights(n, projected)]
            if projected
            else [None, None]
        ),
    ]


def sequence_lstm(n, time_major=False, norm=False, asymmetric=False, **variant):
    x = n.input((STEPS, BATCH, DEPTH) if time_major else (BATCH, STEPS, DEPTH))
    tensors = [
        *lstm_weights(n, **variant),
        state(n, variant.get("projected") or UNITS),
        state(n, UNITS),
    ]
    tensors += [weights(n, UNITS) for _ in range(4 * norm)]
    options = {
        "timeMajor": time_major,
        "cellClip": 0.9,
        "projClip": 0.7,
        "asymmetricQuantizeInputs": asymmetric,
    }
    table = "UnidirectionalSequenceLSTM"
    return n.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        x,
        *tensors,
        table=table,
        fusedActivationFunction=TANH,
        **options,
    )


def lstm(n):
    tensors = [*lstm_weights(n, cifg=True, peepholes=True), state(n, UNITS), state(n, UNITS)]
    return n.op(
        "LSTM", n.input((BATCH, DEPTH)), *tensors, table="LSTM", fusedActivationFunction=TANH
    )


def bidirectional_lstm(n, merge, auxiliary):
    """Merged outputs are time-major: otherwise LiteRT gives garbage after a batch's first item."""
    x = n.input((STEPS, BATCH, DEPTH) if merge else (BATCH, STEPS, DEPTH))
    tensors = [*lstm_weights(n), *lstm_weights(n), *(state(n, UNITS) for _ in range(4))]
    tensors += (
        [n.input((BATCH, STEPS, DEPTH)), *(weights(n, UNITS, DEPTH) for _ in range(8))]
        if auxiliary
        else [None] * 9
    )
    options = {"mergeOutputs": merge, "timeMajor": merge, "fusedActivationFunction": TANH}
    return n.op(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        x,
        *tensors,
        count=2 - merge,
        table="BidirectionalSequenceLSTM",
        **options,
    )


def rnn_tensors(n, hybrid=False):
    return [
        weights(n, UNITS, DEPTH, hybrid=hybrid),
        weights(n, UNITS, UNITS, hybrid=hybrid),
        weights(n, UNITS),
        state(n, UNITS),
    ]


def bidirectional_rnn(n):
    tensors = [
        n.input((STEPS, BATCH, DEPTH)),
        *rnn_tensors(n),
        *rnn_tensors(n),
        n.input((STEPS, BATCH, DEPTH)),
        None,
        None,
    ]
    options = {"timeMajor": True, "fusedActivationFunction": TANH}
    return n.op(
        "BIDIRECTIONAL_SEQUENCE_RNN", *tensors, count=2, table="BidirectionalSequenceRNN", **options
    )


def svdf(n):
    tensors = [weights(n, 6, DEPTH), weights(n, 6, 3), weights(n, 3), state(n, 18)]
    return n.op(
        "SVDF",
        n.input((BATCH, DEPTH)),
        *tensors,
        table="SVDF",
        rank=2,
        fusedActivationFunction=RELU,
    )


def opaque_lstm(n):
    """Diagonal recurrent weights are not modelled."""
    tensors = lstm_weights(n)
    tensors[4:8] = [weights(n, UNITS) for _ in range(4)]
    options = {
        "table": "UnidirectionalSequenceLSTM",
        "fusedActivationFunction": TANH,
        "diagonalRecurrentTensors": True,
    }
    x = n.op("NEG", n.input((BATCH, STEPS, DEPTH)))
    return n.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", x, *tensors, state(n, UNITS), state(n, UNITS), **options
    )


def as_resource(n, tensor):
    n.writer.subgraph.tensors[tensor].type = schema.TensorType.RESOURCE
    return tensor


def handle(n):
    return as_resource(
        n, n.op("VAR_HANDLE", to=INT32, table="VarHandle", sharedName="total", container="")
    )


def initialise(n):
    def build(inner):
        inner.op("ASSIGN_VARIABLE", handle(inner), inner.op("NEG", [1.0, 2.0]), count=0)
        return []

    n.op("CALL_ONCE", to=[], table="CallOnce", initSubgraphIndex=n.subgraph(build))


def add_to(n, variable, amount):
    total = n.binary("ADD", n.op("READ_VARIABLE", variable, to=FLOAT), amount)
    n.op("ASSIGN_VARIABLE", variable, total, count=0)
    return total


def accumulator(n):
    initialise(n)
    return add_to(n, handle(n), n.input((2,)))


def branch(n):
    """The variable grows only when the first element is positive."""
    initialise(n)
    x = n.input((2,))
    positive = n.op("GREATER", n.op("SLICE", x, [0], [1]), 0.0, to=BOOL)
    then = n.subgraph(lambda inner: add_to(inner, handle(inner), inner.input((2,))))
    otherwise = n.subgraph(lambda inner: inner.op("NEG", inner.input((2,))))
    chosen = n.op(
        "IF", positive, x, to=FLOAT, table="If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise
    )
    return [chosen, n.op("READ_VARIABLE", handle(n), to=FLOAT)]


def loop(n, limit=3):
    """It carries a counter, a tensor that grows, and a handle through which it adds."""

    def arguments(inner):
        return inner.input((), INT32), inner.input((2,)), as_resource(inner, inner.input((), INT32))

    def body(inner):
        count, values, variable = arguments(inner)
        total = add_to(inner, variable, inner.op("SLICE", values, [0], [2]))
        grown = inner.op("CONCATENATION", values, total, table="Concatenation")
        return [inner.binary("ADD", count, 1), grown, variable]

    initialise(n)
    condition = n.subgraph(lambda inner: inner.op("LESS", arguments(inner)[0], limit, to=BOOL))
    options = {"condSubgraphIndex": condition, "bodySubgraphIndex": n.subgraph(body)}
    _, values, variable = n.op(
        "WHILE", 0, n.input((2,)), handle(n), to=[INT32, FLOAT, INT32], table="While", **options
    )
    as_resource(n, variable)
    return n.op("NEG", values)


def two_signatures(n):
    """Both add to one variable."""
    second = n.subgraph(lambda inner: inner.op("NEG", accumulator(inner)))
    output = accumulator(n)
    subgraph = n.writer.root.subgraphs[second]
    n.writer.root.signatureDefs = [
        schema.SignatureDefT(
            inputs=[schema.TensorMapT("amount", source)],
            outputs=[schema.TensorMapT("total", result)],
            signatureKey=key,
            subgraphIndex=index,
        )
        for key, index, source, result in (
            ("add", 0, n.inputs[0], output),
            ("add_and_negate", second, subgraph.inputs[0], subgraph.outputs[0]),
        )
    ]
    return output


STATEFUL = {
    "lstm": lstm,
    "sequence_lstm": sequence_lstm,
    "sequence_lstm_with_everything": lambda n: sequence_lstm(
        n, True, True, peepholes=True, projected=3
    ),
    "hybrid_lstm": lambda n: sequence_lstm(n, hybrid=True, peepholes=True, projected=3),
    "asymmetric_hybrid_lstm": lambda n: sequence_lstm(n, hybrid=True, asymmetric=True),
    "merged_bidirectional_lstm": lambda n: bidirectional_lstm(n, True, False),
    "cross_linked_bidirectional_lstm": lambda n: bidirectional_lstm(n, False, True),
    "hybrid_rnn": lambda n: n.op(
        "RNN",
        n.input((BATCH, DEPTH)),
        *rnn_tensors(n, True),
        table="RNN",
        fusedActivationFunction=TANH,
    ),
    "sequence_rnn": lambda n: n.op(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        n.input((BATCH, STEPS, DEPTH)),
        *rnn_tensors(n),
        table="SequenceRNN",
        fusedActivationFunction=RELU,
    ),
    "bidirectional_rnn": bidirectional_rnn,
    "svdf": svdf,
    "accumulator": accumulator,
    "branch": branch,
    "loop": loop,
}
