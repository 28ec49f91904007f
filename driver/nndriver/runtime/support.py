"""Asks the backends which operations they take."""

from collections.abc import Iterable

from nndriver.errors import DriverError, ErrorStatus
from nndriver.graph.ir import Node
from nndriver.graph.lowering import Lowering
from nndriver.graph.validation import ValidSubgraph
from nndriver.runtime.backend import Backend
from nndriver.runtime.discovery import Backends
from nndriver.runtime.interface import OperationSupport

_UNDECLARED = "nndriver does not implement this operator"


def first_refusal(backend: Backend, nodes: Iterable[Node]) -> tuple[Node, str] | None:
    for node in nodes:
        if (reason := backend.refusal(node)) is not None:
            return node, reason
    return None


def ask_backends(valid: ValidSubgraph, backends: Backends) -> list[dict[str, str]]:
    """For each operation, the reason of each backend that refuses it."""
    facts = valid.constants()
    resolutions = valid.propagate(facts)
    lowering = Lowering(valid, facts)
    answers = []
    for position, resolved in enumerate(resolutions):
        if valid.bindings[position] is None:
            answers.append(dict.fromkeys(backends, _UNDECLARED))
            continue
        nodes = lowering.nodes(position, resolved)
        refused = {name: first_refusal(backend, nodes) for name, backend in backends.items()}
        answers.append({name: found[1] for name, found in refused.items() if found})
    return answers


def choose(
    valid: ValidSubgraph, backends: Backends, refusals: list[dict[str, str]]
) -> list[OperationSupport]:
    return [
        OperationSupport(operation.type, next((n for n in backends if n not in no), None), dict(no))
        for operation, no in zip(valid.subgraph.operations, refusals, strict=True)
    ]


def place(valid: ValidSubgraph, backends: Backends, refusals: list[dict[str, str]]) -> list[str]:
    """The backend of each operation, or an error that names one that nobody takes."""
    placement = []
    for position, support in enumerate(choose(valid, backends, refusals)):
        if support.backend is None:
            reasons = "; ".join(f"{name}: {why}" for name, why in support.refusals.items())
            raise DriverError(
                ErrorStatus.GENERAL_FAILURE,
                f"{valid.subgraph.describe_operation(position)}: no backend can run it ({reasons})",
            )
        placement.append(support.backend)
    return placement
