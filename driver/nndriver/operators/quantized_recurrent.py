"""The two LSTM cells that compute in integers."""

import math
from collections.abc import Sequence
from typing import TypeVar

from nndriver.errors import require
from nndriver.model.subgraph import Operand
from nndriver.model.types import OperandType
from nndriver.operators.attributes import QuantizedRecurrence
from nndriver.operators.declaration import (
    I32,
    QI8,
    QI16,
    QU8,
    SYMM8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    Signature,
    TypeRow,
    float_scalar,
)
from nndriver.operators.recurrent import GATES, check_lstm, lstm_state, lstm_weights, per_gate

_Value = TypeVar("_Value")

_TENSORS: dict[str, Signature] = {
    "QUANTIZED_LSTM": (Data("input", rank=2), *lstm_weights(), *lstm_state(), *per_gate("norm")),
    "QUANTIZED_16BIT_LSTM": (
        Data("input", rank=2),
        *(Data(f"{stem}_{gate}") for stem in ("weights", "recurrent", "bias") for gate in GATES),
        *reversed(lstm_state()),
    ),
}
_CLIPS = ("cell_clip", "projection_clip")
_GATE_SCALES = tuple(f"{gate}_scale" for gate in GATES)
_MAX_NORMALIZED_UNITS = 2**20


def by_name(operator: str, inputs: Sequence[_Value]) -> dict[str, _Value]:
    return {slot.name: each for slot, each in zip(_TENSORS[operator], inputs, strict=True)}


def _check_shapes(operator: str, call: Call) -> None:
    absent = dict.fromkeys(slot.name for slot in _TENSORS["QUANTIZED_LSTM"])
    shapes = {name: each.shape for name, each in by_name(operator, call.inputs).items()}
    batch, depth = call.shape()
    require(depth > 0, "its input is empty")
    check_lstm({**absent, **shapes}, "", batch, depth, None)


def _infer(call: Call) -> Inferred:
    _check_shapes("QUANTIZED_LSTM", call)
    parameters, tensors = call.parameters, by_name("QUANTIZED_LSTM", call.inputs)
    hidden, cell = (tensors[name].shape or () for name in ("hidden", "cell"))
    normalized = [gate for gate in GATES if tensors[f"norm_{gate}"].shape is not None]
    for name in ("hidden_scale", *(f"{gate}_scale" for gate in normalized)):
        require(0 < parameters[name] < math.inf, f"{name} must be above 0, not {parameters[name]}")
    require(
        not normalized or cell[1] <= _MAX_NORMALIZED_UNITS,
        f"at most {_MAX_NORMALIZED_UNITS} units can be normalized",
    )
    require(-128 <= parameters["hidden_zero_point"] <= 127, "hidden_zero_point must be an int8")
    options = QuantizedRecurrence(
        **{name: parameters[name] for name in (*_CLIPS, "hidden_scale", "hidden_zero_point")},
        gate_scales=tuple(parameters[name] for name in _GATE_SCALES),
    )
    return Inferred((hidden, cell, hidden), options)


def _infer_16_bit(call: Call) -> Inferred:
    _check_shapes("QUANTIZED_16BIT_LSTM", call)
    return Inferred((call.shape(13), call.shape(14)))


def _expect_quantization(name: str, operand: Operand, scale: float, zero_point: int) -> None:
    require(
        math.isclose(operand.scale, scale, rel_tol=1e-5) and operand.zero_point == zero_point,
        f"{name} needs scale {scale:g} and zero point {zero_point}, "
        f"not {operand.scale:g} and {operand.zero_point}",
    )


def _check_quantization(call: Call) -> None:
    tensors = by_name("QUANTIZED_LSTM", call.inputs)
    exponent = math.log2(tensors["cell"].scale)
    require(
        abs(exponent - round(exponent)) < 1e-3 and -15 <= round(exponent) <= -9,
        "the cell state's scale must be a power of two from 2**-15 to 2**-9",
    )
    for number, name in enumerate(("hidden", "cell", "hidden")):
        state = tensors[name]
        _expect_quantization(
            f"output {number}", call.outputs[number], state.scale, state.zero_point
        )


def _check_16_bit_quantization(call: Call) -> None:
    tensors = by_name("QUANTIZED_16BIT_LSTM", call.inputs)
    tensors |= {"the new cell": call.outputs[0], "the output": call.outputs[1]}
    weights = tensors["weights_input"]
    for name, operand in tensors.items():
        wanted = weights.scale, weights.zero_point
        if name in ("input", "hidden", "the output"):
            wanted = 2**-7, 128
        elif operand.type is QI16:
            wanted = 2**-11, 0
        elif operand.type is I32:
            wanted = weights.scale * 2**-7, 0
        _expect_quantization(name, operand, *wanted)


def _types(weights: OperandType) -> TypeRow:
    gates = (*(weights,) * 8, *(QI16,) * 3, *(I32,) * 4)
    return (QI8, *gates, weights, I32, QI8, QI16, *(QI16,) * 4, QI8, QI16, QI8)


OPERATORS = (
    Operator(
        name="QUANTIZED_LSTM",
        signatures=(
            (
                *_TENSORS["QUANTIZED_LSTM"],
                *(float_scalar(name, default=0.0) for name in _CLIPS),
                *map(float_scalar, _GATE_SCALES),
                Parameter("hidden_zero_point"),
                float_scalar("hidden_scale"),
            ),
        ),
        types=(_types(SYMM8),),
        output_counts=(3,),
        check_quantization=_check_quantization,
        infer=_infer,
    ),
    Operator(
        name="QUANTIZED_16BIT_LSTM",
        signatures=(_TENSORS["QUANTIZED_16BIT_LSTM"],),
        types=((*(QU8,) * 9, *(I32,) * 4, QI16, QU8, QI16, QU8),),
        output_counts=(2,),
        check_quantization=_check_16_bit_quantization,
        infer=_infer_16_bit,
    ),
)
