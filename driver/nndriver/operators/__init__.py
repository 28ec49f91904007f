"""Each operator is declared once, in one of these families."""

from nndriver.model.operation_types import OPAQUE_PREFIX
from nndriver.operators import (
    control,
    convolution,
    detection,
    elementwise,
    generators,
    indexing,
    movement,
    quantized_recurrent,
    randomized,
    recurrent,
    reduction,
    regions,
    scattering,
    spatial,
    spectral,
    stablehlo,
    transformer,
    volumes,
    weight_only,
)
from nndriver.operators.declaration import Operator

_FAMILIES = (
    control,
    convolution,
    detection,
    elementwise,
    generators,
    indexing,
    movement,
    quantized_recurrent,
    randomized,
    recurrent,
    reduction,
    regions,
    scattering,
    spatial,
    spectral,
    stablehlo,
    transformer,
    volumes,
    weight_only,
)

OPERATORS: dict[str, Operator] = {
    operator.name: operator for family in _FAMILIES for operator in family.OPERATORS
}


def find_operator(operation_type: str) -> Operator | None:
    return (
        control.OPAQUE
        if operation_type.startswith(OPAQUE_PREFIX)
        else OPERATORS.get(operation_type)
    )
