"""The vocabulary in which an operator is declared."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nndriver.errors import require
from nndriver.model.subgraph import Operand
from nndriver.model.types import OperandType, Shape

F32 = OperandType.TENSOR_FLOAT32
F16 = OperandType.TENSOR_FLOAT16
I32 = OperandType.TENSOR_INT32
I64 = OperandType.TENSOR_INT64
BOOL8 = OperandType.TENSOR_BOOL8
QU8 = OperandType.TENSOR_QUANT8_ASYMM
QI8 = OperandType.TENSOR_QUANT8_ASYMM_SIGNED
QI16 = OperandType.TENSOR_QUANT16_SYMM
SYMM8 = OperandType.TENSOR_QUANT8_SYMM
PER_CHANNEL = OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL

FLOATS = (F32, F16)
QUANT8 = (QU8, QI8)
FLOATS_AND_QUANT8 = (*FLOATS, *QUANT8)
EVERY_TENSOR = tuple(kind for kind in OperandType if kind.is_tensor and kind is not PER_CHANNEL)


@dataclass(frozen=True)
class Data:
    """An input that backends compute on."""

    name: str
    rank: int | None = None
    optional: bool = False
    repeated: bool = False


@dataclass(frozen=True)
class Parameter:
    """An input that the core reads, because it decides shapes or attributes."""

    name: str
    types: tuple[OperandType, ...] = (OperandType.INT32,)
    rank: int | None = None
    minimum: int | None = None
    choices: tuple[int, ...] | None = None
    default: Any = None
    """The value where a signature leaves this parameter out, or the operand is omitted."""


Slot = Data | Parameter
Signature = tuple[Slot, ...]
TypeRow = tuple[OperandType, ...]
"""One legal combination: a type for each Data slot, then one for the outputs of each kind."""


@dataclass(frozen=True)
class Call:
    """One operation as rules see it. Images are NHWC, whatever the model's layout."""

    inputs: tuple[Operand, ...]
    """The Data operands. A shape rule gets real shapes; an omitted operand has the shape None."""
    outputs: tuple[Operand, ...]
    parameters: Mapping[str, Any]
    """By name, as Python numbers and lists. Only shape rules get them."""
    extended: bool

    def shape(self, position: int = 0) -> Shape:
        shape = self.inputs[position].shape
        assert shape is not None
        return shape


@dataclass(frozen=True)
class Inferred:
    shapes: tuple[Shape, ...]
    attributes: object = None


def _no_rule(call: Call) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    signatures: tuple[Signature, ...]
    types: tuple[TypeRow, ...]
    infer: Callable[[Call], Inferred]
    """The shape rule, which also turns parameters into the typed attributes of the node."""
    check_quantization: Callable[[Call], None] = _no_rule
    max_rank: int | None = None
    """The HAL's limit. Extended models have none."""
    output_count: int | None = 1
    """None leaves the count to the shape rule."""
    extended_signatures: tuple[Signature, ...] = ()
    extended_types: tuple[TypeRow, ...] = ()
    lowers_to: str | None = None
    """What backends call the operator, where that is not its name."""

    @property
    def node_name(self) -> str:
        return self.lowers_to or self.name


# Lowering handles these two itself, so no shape rule and no backend deals with them.
ACTIVATION = Parameter("activation", choices=(0, 1, 2, 3))
NCHW = Parameter("nchw", (OperandType.BOOL,), default=False)


def index_tensor(name: str, rank: int | None = 1, default: Any = None) -> Parameter:
    return Parameter(name, (I32, I64), rank, default=default)


def float_scalar(name: str, default: float | None = None) -> Parameter:
    """FLOAT16 beside float16 data, and FLOAT32 otherwise."""
    return Parameter(name, (OperandType.FLOAT32, OperandType.FLOAT16), default=default)


def with_optional(required: Signature, *groups: Signature) -> tuple[Signature, ...]:
    """The signatures that end before each group of trailing inputs, and after the last."""
    signatures = [required]
    for group in groups:
        signatures.append(signatures[-1] + group)
    return tuple(signatures)


def uniform(kinds: Iterable[OperandType], count: int) -> tuple[TypeRow, ...]:
    return tuple((kind,) * count for kind in kinds)


def same_shape(call: Call) -> Inferred:
    return Inferred((call.shape(),))


def keeps_quantization(call: Call) -> None:
    data = call.inputs[0]
    for output in call.outputs if data.type.is_quantized else ():
        # Converters round the two scales apart, and LiteRT lets that pass.
        slack = 1e-6 if call.extended else 0.0
        require(
            abs(data.scale - output.scale) <= slack and data.zero_point == output.zero_point,
            f"the output's scale and zero point ({output.scale:g}, {output.zero_point}) must be "
            f"the input's ({data.scale:g}, {data.zero_point})",
        )


def keeps_quantization_in_hal(call: Call) -> None:
    if not call.extended:
        keeps_quantization(call)


def fixed_output_range(scale: float, zero_point: int) -> Callable[[Call], None]:
    """The HAL's rule for activations with a known range. `zero_point` is the unsigned type's."""

    def check(call: Call) -> None:
        output = call.outputs[0]
        wanted = zero_point - 128 if output.type is QI8 else zero_point
        if output.type.is_quantized and not call.extended:
            require(
                (output.scale, output.zero_point) == (scale, wanted),
                f"the output needs scale 1/{1 / scale:g} and zero point {wanted}",
            )

    return check


def resolve_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank
