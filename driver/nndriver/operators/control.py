"""Operators that run something else: a subgraph, or a .tflite file."""

from nndriver.model.types import OperandType
from nndriver.operators.attributes import Opaque
from nndriver.operators.declaration import BOOL8, Data, Inferred, Operator, Parameter

_ARGUMENTS = Data("argument", optional=True, repeated=True)
_FILE = Parameter("file", (OperandType.TENSOR_UINT8,))


def _subgraphs(*names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, (OperandType.SUBGRAPH,)) for name in names)


OPERATORS = (
    Operator(
        name="IF",
        signatures=((Data("condition"), *_subgraphs("then", "else"), _ARGUMENTS),),
        types=lambda call: call.inputs[0].type is BOOL8,
        output_counts=None,
        runs_alone=True,
        infer=lambda call: Inferred(None),
    ),
    Operator(
        name="WHILE",
        signatures=((*_subgraphs("condition", "body"), _ARGUMENTS),),
        types=lambda call: True,  # Validation holds them against the subgraphs'.
        output_counts=None,
        runs_alone=True,
        infer=lambda call: Inferred(None),
    ),
)

OPAQUE = Operator(
    name="OPAQUE",
    signatures=(
        (_FILE, Parameter("subgraph", minimum=0, default=0), _ARGUMENTS),
        (_FILE, _ARGUMENTS),
    ),
    types=lambda call: call.extended,
    output_counts=None,
    runs_alone=True,
    infer=lambda call: Inferred(
        None, Opaque(call.parameters["file"], subgraph=call.parameters["subgraph"])
    ),
)
