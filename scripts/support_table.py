"""Writes docs/support.md from the operators' declarations and the backends' own answers."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

from nndriver.backend.contract import Backend
from nndriver.compiler.support import first_refusal
from nndriver.graph.decompositions import decompose
from nndriver.graph.ir import Node
from nndriver.graph.lowering import tensor_for
from nndriver.model.operation_types import HAL_OPERATION_CODES
from nndriver.model.subgraph import Operand
from nndriver.model.types import Lifetime, OperandType
from nndriver.operators import OPERATORS
from nndriver.operators.declaration import EVERY_TENSOR, Call, Data, Operator, TypeRow
from nndriver_litert import LiteRTBackend
from nndriver_opencl import OpenCLBackend
from nndriver_opencl.targets.hardware import Hardware
from nndriver_reference import ReferenceBackend

PAGE = Path(__file__).parent.parent / "docs" / "support.md"

# A backend answers from the node alone. These are never started, so no device is needed.
BACKENDS: dict[str, Backend] = {
    "reference": object.__new__(ReferenceBackend),
    "opencl": object.__new__(OpenCLBackend),
    "litert": object.__new__(LiteRTBackend),
}
vars(BACKENDS["opencl"])["opencl"] = SimpleNamespace(hardware=Hardware(True, 1, 256, 2**15))
SHORT_NAMES = {
    "FLOAT32": "f32",
    "FLOAT16": "f16",
    "QUANT8_ASYMM": "qu8",
    "QUANT8_ASYMM_SIGNED": "qi8",
    "QUANT8_SYMM": "qs8",
    "QUANT8_SYMM_PER_CHANNEL": "qc8",
    "QUANT16_ASYMM": "qu16",
    "QUANT16_SYMM": "qs16",
    "BOOL8": "bool",
    "COMPLEX64": "c64",
    **{f"INT{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"u{bits}" for bits in (8, 16, 32)},
}
INTRODUCTION = """\
# Supported operations

`make support-table` writes this page from the operators' declarations and the backends' answers.

The types are those of an operation's data: its first tensor that may have more than one. A backend
takes them whatever the shapes are. It may take more once they are known, and `nndriver inspect`
answers for a given model. The [extension](models.md#the-vendor-extension) adds types and
operations. IF and WHILE run wherever their bodies do.
"""


def operand(kind: OperandType) -> Operand:
    return Operand(kind, (), Lifetime.SUBGRAPH_INPUT, scale=float(kind.is_quantized))


def call_of(operator: Operator, row: TypeRow) -> Call:
    inputs = sum(isinstance(slot, Data) for slot in operator.signatures[0])
    outputs = min(operator.output_counts or [1])
    operands = [operand(row[min(column, len(row) - 1)]) for column in range(inputs + outputs)]
    return Call(tuple(operands[:inputs]), tuple(operands[inputs:]), {}, extended=False)


def hal_rows(operator: Operator) -> tuple[TypeRow, ...]:
    rows = operator.types
    if callable(rows):
        rows = tuple((kind,) for kind in EVERY_TENSOR if rows(call_of(operator, (kind,))))
    return tuple(row for row in rows if not any(kind.is_extension for kind in row))


def accepts(backend: Backend, operator: Operator, row: TypeRow) -> bool:
    call = call_of(operator, row)
    inputs, outputs = (
        tuple(tensor_for(each, ()) for each in side) for side in (call.inputs, call.outputs)
    )
    node = Node(operator.node_name, inputs, outputs, late=True)
    return first_refusal(backend, decompose(node)) is None


def short_name(kind: OperandType) -> str:
    return SHORT_NAMES[kind.name.removeprefix("TENSOR_")]


def listed(names: Iterable[str]) -> str:
    return " ".join(sorted(set(names), key=list(SHORT_NAMES.values()).index))


def cells(operator: Operator) -> list[str]:
    """The HAL's types, the extension's, and each backend's share."""
    hal = hal_rows(operator)
    rows = (*hal, *operator.extended_types)
    columns = enumerate(zip(*rows, strict=False))
    column = next((number for number, kinds in columns if len(set(kinds)) > 1), 0)
    by_type = defaultdict(list)
    for row in rows:
        by_type[short_name(row[column])].append(row)

    def share(backend: Backend) -> str:
        refused = [
            name
            for name, its_rows in by_type.items()
            if not all(accepts(backend, operator, row) for row in its_rows)
        ]
        if len(refused) == len(by_type):
            return "none"
        return f"all but {listed(refused)}" if refused else "all"

    in_hal = {short_name(row[column]) for row in hal}
    is_any = by_type.keys() >= set(map(short_name, EVERY_TENSOR))
    added = by_type.keys() - in_hal
    return [listed(in_hal), "any" if is_any else listed(added), *map(share, BACKENDS.values())]


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def render() -> str:
    rows = {name: cells(each) for name, each in OPERATORS.items() if name not in ("IF", "WHILE")}
    backends = [f"`{name}`" for name in BACKENDS]
    legend = ", ".join(f"`{short}` {name}" for name, short in SHORT_NAMES.items())
    hal = table(
        ["Operation", "Types", "Extended", *backends],
        ([name, *rows[name]] for name in sorted(rows.keys() & HAL_OPERATION_CODES)),
    )
    extension = table(
        ["Operation", "Types", *backends],
        ([name, *rows[name][1:]] for name in sorted(rows.keys() - HAL_OPERATION_CODES)),
    )
    legend = textwrap.fill(f"Short names of the TENSOR_ types: {legend}.", 100)
    sections = INTRODUCTION, f"{legend}\n", "## The HAL\n", hal, "## The extension\n", extension
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
