"""Recurrent layers. Their state comes in as inputs and leaves as outputs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nndriver.errors import require
from nndriver.model.types import Lifetime, Shape, shape_text
from nndriver.operators.attributes import Recurrence
from nndriver.operators.declaration import (
    F32,
    FLOATS,
    QI8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    flag,
    float_scalar,
)

GATES = ("input", "forget", "cell", "output")
PEEPHOLE_GATES = ("input", "forget", "output")
DIRECTIONS = ("forward_", "backward_")

Shapes = Mapping[str, Shape | None]


def tensor_names(operator: str, count: int) -> list[str]:
    """The names of the operator's first `count` Data inputs, in order."""
    longest = max(_SIGNATURES[operator], key=len)
    return [slot.name for slot in longest if isinstance(slot, Data)][:count]


def _optional(*names: str) -> Signature:
    return tuple(Data(name, optional=True) for name in names)


def per_gate(stem: str, gates: tuple[str, ...] = GATES) -> Signature:
    return _optional(*(f"{stem}_{gate}" for gate in gates))


def lstm_weights(prefix: str = "") -> Signature:
    return (
        *per_gate(f"{prefix}weights"),
        *per_gate(f"{prefix}recurrent"),
        *per_gate(f"{prefix}peephole", PEEPHOLE_GATES),
        *per_gate(f"{prefix}bias"),
        *_optional(f"{prefix}projection", f"{prefix}projection_bias"),
    )


def lstm_state(prefix: str = "") -> Signature:
    return Data(f"{prefix}hidden", rank=2), Data(f"{prefix}cell", rank=2)


def _rnn_tensors(prefix: str = "") -> Signature:
    ranks = {"weights": 2, "recurrent": 2, "bias": 1, "hidden": 2}
    return tuple(Data(prefix + name, rank) for name, rank in ranks.items())


def _both(slots: Callable[[str], Signature]) -> Signature:
    return slots(DIRECTIONS[0]) + slots(DIRECTIONS[1])


_STEP, _SEQUENCE = Data("input", rank=2), Data("input", rank=3)
_ACTIVATION = Parameter("cell_activation", choices=(0, 1, 2, 3, 4, 6))
_OPTIONAL_ACTIVATION = replace(_ACTIVATION, default=0)
_LSTM_OPTIONS = (_ACTIVATION, float_scalar("cell_clip"), float_scalar("projection_clip"))
_LSTM = (*lstm_weights(), *lstm_state(), *_LSTM_OPTIONS)

_SIGNATURES: dict[str, tuple[Signature, ...]] = {
    "LSTM": ((_STEP, *_LSTM), (_STEP, *_LSTM, *per_gate("norm"))),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": ((_SEQUENCE, *_LSTM, flag("time_major"), *per_gate("norm")),),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (
        (
            _SEQUENCE,
            *_both(lstm_weights),
            *_both(lstm_state),
            *_optional("second_input"),
            *_both(lambda prefix: per_gate(f"{prefix}auxiliary")),
            *_LSTM_OPTIONS,
            flag("merge_outputs"),
            flag("time_major"),
            *_both(lambda prefix: per_gate(f"{prefix}norm")),
        ),
    ),
    "RNN": ((_STEP, *_rnn_tensors(), _OPTIONAL_ACTIVATION),),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (
        (_SEQUENCE, *_rnn_tensors(), _ACTIVATION, Parameter("time_major", choices=(0, 1))),
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": (
        (
            _SEQUENCE,
            *_both(_rnn_tensors),
            *_optional("second_input", "forward_auxiliary", "backward_auxiliary"),
            _ACTIVATION,
            flag("time_major"),
            flag("merge_outputs"),
        ),
    ),
    "SVDF": (
        (
            _STEP,
            Data("feature_weights", rank=2),
            Data("time_weights", rank=2),
            Data("bias", rank=1, optional=True),
            Data("state", rank=2),
            Parameter("rank", minimum=1),
            _OPTIONAL_ACTIVATION,
        ),
    ),
}


def _takes(call: Call) -> bool:
    """One float type throughout, though extended float32 layers may have int8 weights."""
    kind = call.inputs[0].type
    hybrid = call.extended and kind is F32
    return kind in FLOATS and all(
        each.lifetime is Lifetime.NO_VALUE
        or each.type is kind
        or (hybrid and each.type is QI8 and each.lifetime.is_constant)
        for each in call.inputs + call.outputs
    )


def _expect(shapes: Shapes, name: str, wanted: Shape | None, optional: bool = False) -> None:
    found = shapes.get(name)
    require(
        found == wanted or (optional and found is None),
        f"{name} must be {shape_text(wanted) if wanted else 'omitted'}, "
        f"not {shape_text(found) if found else 'omitted'}",
    )


def _state(shapes: Shapes, name: str, batch: int) -> int:
    shape = shapes[name] or (0, 0)
    require(shape[0] == batch and shape[1], f"{name} is {shape_text(shape)} for a batch of {batch}")
    return shape[1]


def check_lstm(shapes: Shapes, prefix: str, batch: int, depth: int, auxiliary: int | None) -> None:
    width, units = (_state(shapes, prefix + name, batch) for name in ("hidden", "cell"))
    has_peepholes = shapes[f"{prefix}peephole_output"] is not None
    has_norm = shapes.get(f"{prefix}norm_output") is not None
    for gate in GATES:
        used = gate != "input" or shapes[f"{prefix}weights_input"] is not None
        wanted: dict[str, Shape | None] = {
            "weights": (units, depth),
            "recurrent": (units, width),
            "bias": (units,),
            "peephole": (units,) if has_peepholes and gate != "cell" else None,
            "norm": (units,) if has_norm else None,
            "auxiliary": (units, auxiliary) if auxiliary else None,
        }
        for stem, shape in wanted.items():
            if used or stem in ("recurrent", "bias"):
                _expect(shapes, f"{prefix}{stem}_{gate}", shape if used else None)
    _expect(shapes, f"{prefix}projection", (width, units), optional=width == units)
    _expect(shapes, f"{prefix}projection_bias", (width,), optional=True)


def _check_rnn(shapes: Shapes, prefix: str, batch: int, depth: int, auxiliary: int | None) -> None:
    units = _state(shapes, f"{prefix}hidden", batch)
    _expect(shapes, f"{prefix}weights", (units, depth))
    _expect(shapes, f"{prefix}recurrent", (units, units))
    _expect(shapes, f"{prefix}bias", (units,))
    _expect(shapes, f"{prefix}auxiliary", (units, auxiliary) if auxiliary else None)


def _options(parameters: Mapping[str, Any]) -> Recurrence:
    return Recurrence(
        parameters["cell_activation"],
        bool(parameters.get("time_major")),
        parameters.get("merge_outputs", False),
        parameters.get("cell_clip", 0.0),
        parameters.get("projection_clip", 0.0),
        parameters.get("rank", 0),
        parameters["asymmetric_inputs"],
    )


def _infer(name: str, call: Call) -> Inferred:
    names = tensor_names(name, len(call.inputs))
    shapes = {key: each.shape for key, each in zip(names, call.inputs, strict=True)}
    options, (*steps, depth) = _options(call.parameters), call.shape()
    require(min(*steps, depth) > 0, "its input is empty")
    batch = steps[-1] if options.time_major else steps[0]
    is_lstm = name.endswith("LSTM")
    prefixes = DIRECTIONS if name.startswith("BI") else ("",)

    auxiliary = shapes.get("second_input")
    require(auxiliary is None or list(auxiliary[:-1]) == steps, "its two inputs differ in length")
    weighted = any(shape for key, shape in shapes.items() if key.startswith("forward_auxiliary"))
    sequences, states = [], []
    for prefix in prefixes:
        # With no weights of its own, the second input is what the backward cell reads.
        own = auxiliary[-1] if auxiliary and not weighted and prefix == DIRECTIONS[1] else depth
        extra = auxiliary[-1] if auxiliary and weighted else None
        (check_lstm if is_lstm else _check_rnn)(shapes, prefix, batch, own, extra)
        states += [shapes[prefix + part] or () for part in ("hidden", "cell")[: 1 + is_lstm]]
        sequences.append((*steps, _state(shapes, f"{prefix}hidden", batch)))

    if name == "LSTM":
        scratch = (batch, states[1][1] * (4 if shapes["weights_input"] else 3))
        return Inferred((scratch, *states, *sequences), options)
    if name == "RNN":
        return Inferred((*states, *sequences), options)
    if options.merge_outputs:
        sequences = [(*steps, sum(shape[-1] for shape in sequences))]
    return Inferred((*sequences, *(states if len(call.outputs) > len(sequences) else ())), options)


def _infer_svdf(call: Call) -> Inferred:
    options = _options(call.parameters)
    names = tensor_names("SVDF", len(call.inputs))
    shapes = {key: each.shape for key, each in zip(names, call.inputs, strict=True)}
    (batch, depth), (filters, memory) = call.shape(), call.shape(2)
    require(
        min(depth, filters, memory) > 0 and filters % options.rank == 0,
        f"rank {options.rank} does not divide {filters} filters",
    )
    _expect(shapes, "feature_weights", (filters, depth))
    _expect(shapes, "bias", (filters // options.rank,), optional=True)
    # The specification's state holds only the older features. Android's has room for the newest.
    if call.shape(4) != (batch, filters * (memory - 1)):
        _expect(shapes, "state", (batch, filters * memory))
    return Inferred((call.shape(4), (batch, filters // options.rank)), options)


def _recurrent(name: str, *output_counts: int) -> Operator:
    return Operator(
        name=name,
        signatures=_SIGNATURES[name],
        extended_signatures=((*_SIGNATURES[name][-1], flag("asymmetric_inputs")),),
        types=_takes,
        output_counts=output_counts,
        infer=_infer_svdf if name == "SVDF" else lambda call: _infer(name, call),
    )


OPERATORS = (
    _recurrent("LSTM", 4),
    _recurrent("UNIDIRECTIONAL_SEQUENCE_LSTM", 1, 3),
    _recurrent("BIDIRECTIONAL_SEQUENCE_LSTM", 1, 2, 5, 6),
    _recurrent("RNN", 2),
    _recurrent("UNIDIRECTIONAL_SEQUENCE_RNN", 1, 2),
    _recurrent("BIDIRECTIONAL_SEQUENCE_RNN", 1, 2, 3, 4),
    _recurrent("SVDF", 2),
)
