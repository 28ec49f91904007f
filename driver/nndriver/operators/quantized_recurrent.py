"""The LSTMs that compute in integers: the HAL's two cells, and LiteRT's sequence."""

import math
from collections.abc import Sequence
from typing import TypeVar

from nndriver.errors import require
from nndriver.model.subgraph import Operand
from nndriver.model.types import Lifetime, OperandType, shape_text
from nndriver.operators.attributes import QuantizedRecurrence
from nndriver.operators.declaration import (
    I32,
    I64,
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
    flag,
    float_scalar,
)
from nndriver.operators.recurrent import GATES, check_lstm, lstm_state, lstm_weights, per_gate

_Value = TypeVar("_Value")

SEQUENCE = "QUANTIZED_SEQUENCE_LSTM"

_CELL = (*lstm_weights(), *lstm_state(), *per_gate("norm"))
_TENSORS: dict[str, Signature] = {
    "QUANTIZED_LSTM": (Data("input", rank=2), *_CELL),
    SEQUENCE: (Data("input"), *_CELL),
    "QUANTIZED_16BIT_LSTM": (
        Data("input", rank=2),
        *(Data(f"{stem}_{gate}") for stem in ("weights", "recurrent", "bias") for gate in GATES),
        *reversed(lstm_state()),
    ),
}
_CLIPS = ("cell_clip", "projection_clip")
_GATE_SCALES = tuple(f"{gate}_scale" for gate in GATES)
_OPTIONS = (
    *(float_scalar(name, default=0.0) for name in _CLIPS),
    *map(float_scalar, _GATE_SCALES),
    Parameter("hidden_zero_point"),
    float_scalar("hidden_scale"),
)
_MAX_NORMALIZED_UNITS = 2**20


def by_name(operator: str, inputs: Sequence[_Value]) -> dict[str, _Value]:
    return {slot.name: each for slot, each in zip(_TENSORS[operator], inputs, strict=True)}


def _check_shapes(operator: str, call: Call, time_major: bool = False) -> None:
    absent = dict.fromkeys(slot.name for slot in _TENSORS["QUANTIZED_LSTM"])
    shapes = {name: each.shape for name, each in by_name(operator, call.inputs).items()}
    *steps, depth = call.shape()
    require(depth > 0, "its input is empty")
    check_lstm({**absent, **shapes}, "", steps[-1 if time_major else 0], depth, None)


def _infer(call: Call) -> Inferred:
    parameters, tensors = call.parameters, by_name("QUANTIZED_LSTM", call.inputs)
    time_major = parameters.get("time_major", False)
    _check_shapes("QUANTIZED_LSTM", call, time_major)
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
        time_major=time_major,
    )
    return Inferred((hidden, cell, hidden), options)


def _infer_sequence(call: Call) -> Inferred:
    """An input of rank 2 is one step."""
    shape = call.shape()
    require(len(shape) in (2, 3) and 0 not in shape, f"its input cannot be {shape_text(shape)}")
    cell = _infer(call)
    assert cell.shapes is not None
    return Inferred(((*shape[:-1], cell.shapes[0][1]), *cell.shapes[:2]), cell.attributes)


def _infer_16_bit(call: Call) -> Inferred:
    _check_shapes("QUANTIZED_16BIT_LSTM", call)
    return Inferred((call.shape(13), call.shape(14)))


def _expect_quantization(name: str, operand: Operand, scale: float, zero_point: int) -> None:
    require(
        math.isclose(operand.scale, scale, rel_tol=1e-5) and operand.zero_point == zero_point,
        f"{name} needs scale {scale:g} and zero point {zero_point}, "
        f"not {operand.scale:g} and {operand.zero_point}",
    )


def _check_cell_scale(cell: Operand) -> None:
    exponent = math.log2(cell.scale)
    require(
        abs(exponent - round(exponent)) < 1e-3 and -15 <= round(exponent) <= -9,
        "the cell state's scale must be a power of two from 2**-15 to 2**-9",
    )


def _check_sequence(call: Call) -> None:
    tensors = by_name(SEQUENCE, call.inputs)
    _check_cell_scale(tensors["cell"])
    present = {name: x for name, x in tensors.items() if x.lifetime is not Lifetime.NO_VALUE}
    for name in sorted(present.keys() - {"input", "hidden", "cell"}):
        require(
            present[name].lifetime.is_constant and not present[name].zero_point,
            f"{name} must be a constant with no zero point",
        )
    require(
        tensors["input"].type is QI8 or "norm_output" not in present,
        "only an int8 layer can be normalized",
    )


def _check_quantization(call: Call) -> None:
    tensors = by_name("QUANTIZED_LSTM", call.inputs)
    _check_cell_scale(tensors["cell"])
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


def _input_types(data: OperandType, weights: OperandType, bias: OperandType) -> TypeRow:
    gates = (*(weights,) * 8, *(QI16,) * 3, *(bias,) * 4)
    return (data, *gates, weights, bias, data, QI16, *(QI16,) * 4)


OPERATORS = (
    Operator(
        name="QUANTIZED_LSTM",
        signatures=((*_TENSORS["QUANTIZED_LSTM"], *_OPTIONS),),
        types=((*_input_types(QI8, SYMM8, I32), QI8, QI16, QI8),),
        output_counts=(3,),
        check_quantization=_check_quantization,
        infer=_infer,
    ),
    Operator(
        name=SEQUENCE,
        signatures=((*_TENSORS[SEQUENCE], *_OPTIONS, flag("time_major")),),
        types=(),
        extended_types=tuple(
            (*_input_types(data, QI8, bias), data, data, QI16)
            for data, bias in ((QI8, I32), (QI16, I64))
        ),
        output_counts=(3,),
        check_quantization=_check_sequence,
        infer=_infer_sequence,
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
