"""Each operator is declared once, in one of these families."""

from nndriver.operators import convolution, elementwise, movement, reduction
from nndriver.operators.declaration import Operator

OPERATORS: dict[str, Operator] = {
    operator.name: operator
    for family in (convolution, elementwise, movement, reduction)
    for operator in family.OPERATORS
}
