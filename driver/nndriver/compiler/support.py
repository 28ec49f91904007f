"""Asks the backends which operations they take."""

from collections.abc import Iterable, Iterator
from functools import cache

from nndriver.backend.contract import Backend
from nndriver.backend.discovery import Backends
from nndriver.errors import DriverError, ErrorStatus
from nndriver.graph.decompositions import fallback, has_fallback
from nndriver.graph.ir import Node
from nndriver.graph.lowering import Lowering
from nndriver.graph.validation import ValidSubgraph
from nndriver.interface import OperationSupport
from nndriver.operators.binding import Binding

Failures = dict[tuple[int, str], str]
"""Reasons by operation and backend that no query gives: a failure to compile, or the cost."""


def first_refusal(backend: Backend, nodes: Iterable[Node]) -> tuple[Node, str] | None:
    """The first node that the backend takes neither whole nor as its decomposition, and why."""
    for node in nodes:
        if (reason := backend.refusal(node)) is None:
            continue
        if not has_fallback(node):
            return node, reason
        if refused := first_refusal(backend, fallback(node, for_query=True)):
            return refused
    return None


def offered_to(backend: Backend, nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, with a decomposition in place of each that the backend does not take whole."""
    for node in nodes:
        if has_fallback(node) and backend.refusal(node) is not None:
            yield from fallback(node)
        else:
            yield node


def ask_backends(
    valid: ValidSubgraph, backends: Backends, failures: Failures | None = None
) -> list[OperationSupport]:
    """For each operation, asks in order of preference until a backend takes it."""
    facts, resolutions = valid.likely()
    lowering = Lowering(valid, facts)
    # No rule checks an opaque operation's likely shapes, so stale ones must not get it refused.
    for position, certain in enumerate(valid.certain[1]):
        if (binding := valid.bindings[position]) and binding.operator.runs_alone:
            resolutions[position] = certain
    nodes = cache(lambda position: lowering.nodes(position, resolutions[position]))
    accepted = {name: valid.accepted_by(backend) for name, backend in backends.items()}

    def refusal(position: int, name: str) -> str | None:
        binding = valid.bindings[position]
        if binding is None:
            return "nndriver does not implement this operator"
        if binding.operator.name == "OPAQUE" and not _runs_file(backends[name], binding):
            why = valid.subgraph.operands[binding.parameters[0][1]].name
            return f"it needs the litert backend: {why}"
        if failures and (position, name) in failures:
            return failures[position, name]
        if position not in accepted[name]:
            if refused := first_refusal(backends[name], nodes(position)):
                return refused[1]
            accepted[name].add(position)
        return None

    answers = []
    for position, operation in enumerate(valid.subgraph.operations):
        if position in valid.callees:
            answers.append(_ask_about_callees(operation.type, valid.callees[position], backends))
            continue
        taker, refusals = None, {}
        for name in backends:
            if (reason := refusal(position, name)) is None:
                taker = name
                break
            refusals[name] = reason
        answers.append(OperationSupport(operation.type, taker, refusals))
    return answers


def _runs_file(backend: Backend, binding: Binding) -> bool:
    names_subgraph = len(binding.parameters) > 1
    return backend.runs_tflite and (backend.runs_any_subgraph or not names_subgraph)


def _ask_about_callees(
    kind: str, callees: Iterable[ValidSubgraph], backends: Backends
) -> OperationSupport:
    """The runtime runs IF and WHILE. They count as the last backend that their bodies need."""
    inner = [answer for callee in callees for answer in ask_backends(callee, backends)]
    refusals = {name: f"its {a.type}: {why}" for a in inner for name, why in a.refusals.items()}
    takers = {answer.backend for answer in inner}
    last = None if None in takers else [name for name in backends if name in takers][-1]
    return OperationSupport(
        kind, last, {name: why for name, why in refusals.items() if name != last}
    )


def place(valid: ValidSubgraph, backends: Backends, failures: Failures) -> list[str]:
    """The backend of each operation, or an error that names one that nobody takes."""
    placement = []
    for position, support in enumerate(ask_backends(valid, backends, failures)):
        if support.backend is None:
            reasons = "; ".join(f"{name}: {why}" for name, why in support.refusals.items())
            raise DriverError(
                ErrorStatus.GENERAL_FAILURE,
                f"{valid.subgraph.describe_operation(position)}: no backend can run it ({reasons})",
            )
        placement.append(support.backend)
    return placement
