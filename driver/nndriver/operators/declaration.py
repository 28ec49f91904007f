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
C64 = OperandType.TENSOR_COMPLEX64
BOOL8 = OperandType.TENSOR_BOOL8
QU8 = OperandType.TENSOR_QUANT8_ASYMM
QI8 = OperandType.TENSOR_QUANT8_ASYMM_SIGNED
QI16 = OperandType.TENSOR_QUANT16_SYMM
SYMM8 = OperandType.TENSOR_QUANT8_SYMM
PER_CHANNEL = OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL

FLOATS = (F32, F16)
QUANT8 = (QU8, QI8)
FLOATS_AND_QUANT8 = (*FLOATS, *QUANT8)
EVERY_TENSOR = tuple(
    kind
    for kind in OperandType
    if kind.is_tensor and not kind.is_opaque and kind is not PER_CHANNEL
)
PLAIN_INTEGERS = tuple(k for k in EVERY_TENSOR if k.dtype.kind in "iu" and not k.is_quantized)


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
"""One legal combination: a type for each Data slot, then for the outputs; the last repeats."""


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
    shapes: tuple[Shape, ...] | None
    """None where they depend on the data."""
    attributes: object = None


def _no_rule(call: Call) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    signatures: tuple[Signature, ...]
    types: tuple[TypeRow, ...] | Callable[[Call], bool]
    """The HAL's combinations, or a test where there are too many to list. () for an extension."""
    infer: Callable[[Call], Inferred]
    """The shape rule, which also turns parameters into the typed attributes of the node."""
    check_quantization: Callable[[Call], None] = _no_rule
    max_rank: int | None = None
    """The HAL's limit. Extended models have none."""
    output_counts: tuple[int, ...] | None = (1,)
    """None leaves the count to the shape rule."""
    reads_only_shapes: bool = False
    runs_alone: bool = False
    """Its outputs' shapes are known only once it has run."""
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


def integer(name: str) -> tuple[Parameter, Parameter]:
    """As the HAL passes one integer, and as .tflite does."""
    return Parameter(name), index_tensor(name, rank=None)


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


def flag(name: str) -> Parameter:
    return Parameter(name, (OperandType.BOOL,), default=False)


def listed(value: int | list[int]) -> list[int]:
    """Converters write a single axis as a scalar or as a vector."""
    return value if isinstance(value, list) else [value]


def single(call: Call, name: str) -> int:
    values = listed(call.parameters[name])
    require(len(values) == 1, f"{name} must be one number, not {values}")
    return values[0]


def at_least_rank_one(call: Call, shape: Shape) -> Shape:
    """The HAL has no tensors of rank 0."""
    return shape if shape or call.extended else (1,)


def same_shape(call: Call) -> Inferred:
    return Inferred((call.shape(),))


def keeps_quantization(call: Call) -> None:
    # Converters round the scales apart, and LiteRT lets that pass.
    slack = 1e-6 if call.extended else 0.0
    quantized = [each for each in call.inputs + call.outputs if each.type.is_quantized]
    for other in quantized[1:]:
        data = quantized[0]
        require(
            abs(data.scale - other.scale) <= slack and data.zero_point == other.zero_point,
            f"the scale and zero point ({other.scale:g}, {other.zero_point}) must be "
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
        if output.type is QI16:
            require(output.scale == 2**-15, "the output needs scale 1/32768")
        elif output.type.is_quantized and not call.extended:
            require(
                (output.scale, output.zero_point) == (scale, wanted),
                f"the output needs scale 1/{1 / scale:g} and zero point {wanted}",
            )

    return check


def resolve_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank
