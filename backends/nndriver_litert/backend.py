"""The backend contract, on LiteRT. Whether it takes a node is found by asking LiteRT itself."""

import hashlib
import os
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from cachetools import LRUCache, cached

from nndriver.backend.contract import Backend, DeviceType, Workload
from nndriver.budget import Charge
from nndriver.errors import DriverError, ErrorStatus
from nndriver.formats.tflite.reader import TfliteFile, reporting_damage
from nndriver.graph.footprint import constant_bytes, total_bytes, working_bytes
from nndriver.graph.ir import OMITTED, Graph, Node, Tensor
from nndriver.graph.passes import simplify
from nndriver.graph.vouching import are_ordinary
from nndriver.model.types import Array
from nndriver.operators.attributes import Opaque
from nndriver_litert import elementwise, layers, movement, reduction
from nndriver_litert.exporter import Exporter, Unsupported
from nndriver_litert.sandbox import Crash, SandboxedFile, try_in_sandbox
from nndriver_litert.traits import LiteRTFile, traits_of
from nndriver_litert.widening import widened
from nndriver_litert.workload import LiteRTWorkload, Session, asked_threads, blank, one_line

_TRANSLATORS = {
    op: widened(translator)
    for family in (elementwise, layers, movement, reduction)
    for op, translator in family.TRANSLATORS.items()
}
_DIVISIONS = ("FLOOR_DIV", "FLOOR_MOD", "TRUNCATE_DIV")
_REMEMBERED_FILES = 4096
_SESSION_BYTES = 2**16
_MAX_ELEMENTS = 2**31 - 1  # Kernels index in 32 bits.


class _FileWorkload(Workload):
    """An OPAQUE node. Its file takes every input at run time, the constant ones too."""

    def __init__(self, graph: Graph) -> None:
        (self._node,), self._graph = graph.nodes, graph
        node, working = self._node, self._node.attributes_as(Opaque).working_bytes
        file = _file_of(node)
        self._file: Workload
        if working is None:
            self._file = SandboxedFile(file, node.inputs, node.outputs)
        else:
            self._file = _in_process(file, node.inputs, node.outputs, working)
        self._charge = Charge(len(file.content), "the file")
        self._passes_through = (graph.inputs, graph.outputs) == (
            self._node.inputs,
            self._node.outputs,
        )

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if self._passes_through:
            return self._file.run(inputs)
        given = dict(zip(self._graph.inputs, inputs, strict=True))
        arrays = [given[each] if each.data is None else each.data for each in self._node.inputs]
        results = dict(zip(self._node.outputs, self._file.run(arrays), strict=True))
        return [results[tensor] for tensor in self._graph.outputs]


def _file_of(node: Node) -> LiteRTFile:
    content = node.attributes_as(Opaque).shared_content
    with reporting_damage():
        return LiteRTFile(content, traits_of(TfliteFile(content).root))


def _session_bytes(weights: int, inputs: Sequence[Tensor], working: int) -> int:
    """XNNPACK packs a copy of the weights."""
    return _SESSION_BYTES + weights + total_bytes(inputs) + working


def _in_process(
    file: LiteRTFile, inputs: Sequence[Tensor], outputs: Sequence[Tensor], working: int
) -> LiteRTWorkload:
    size = _session_bytes(len(file.content), inputs, working)
    return LiteRTWorkload(file, inputs, outputs, asked_threads(), may_try=True, session_bytes=size)


class LiteRTBackend(Backend):
    preference = 50
    runs_tflite = True
    device = f"LiteRT {version('ai-edge-litert')} with XNNPACK"
    device_type = DeviceType.CPU

    def __init__(self) -> None:
        _skip_greeting()

    def refusal(self, node: Node) -> str | None:
        if node.op != "OPAQUE" and node.op not in _TRANSLATORS:
            return f"{node.op} has no LiteRT form"
        if any(tensor.size > _MAX_ELEMENTS for tensor in node.inputs + node.outputs):
            return f"a tensor has more than {_MAX_ELEMENTS} elements"
        try:
            if node.op == "OPAQUE":
                _try_file(node)
            elif node.late:
                _check_late(node)
            elif node.outputs[0].size:
                _try_node(node)
        except (Unsupported, Crash) as reason:
            return str(reason)
        except (RuntimeError, ValueError) as error:
            return f"LiteRT rejects it: {one_line(error)}"
        return None

    def compile(self, graph: Graph) -> Workload:
        try:
            if graph.nodes[0].op == "OPAQUE":
                return _FileWorkload(graph)
            file = _exported(graph)
            workload: Workload
            if all(map(_is_ordinary, graph.nodes)):
                workload = _in_process(file, graph.inputs, graph.outputs, working_bytes(graph))
            else:
                workload = SandboxedFile(file, graph.inputs, graph.outputs)
        except (RuntimeError, ValueError) as error:
            message = f"LiteRT rejects it: {one_line(error)}"
            raise DriverError(ErrorStatus.GENERAL_FAILURE, message) from error
        Charge(len(file.content), "the weights").tie_to(workload)
        return workload


def _exported(graph: Graph) -> LiteRTFile:
    with Charge(3 * constant_bytes(graph), "the weights, while they are written for LiteRT"):
        return Exporter().write(graph, _TRANSLATORS)


@cache
def _skip_greeting() -> None:
    """XNNPACK announces itself on standard error when first used, and has no switch for that."""
    source = Tensor(np.dtype(np.float32), (1,))
    node = Node("NEG", (source,), (replace(source),))
    file = Exporter().write(Graph(node.inputs, (node,), node.outputs), _TRANSLATORS)
    with Path(os.devnull).open("w") as nowhere, os.fdopen(os.dup(2), "w") as standard_error:
        os.dup2(nowhere.fileno(), 2)
        try:
            Session(file, node.inputs)
        finally:
            os.dup2(standard_error.fileno(), 2)


def _check_late(node: Node) -> None:
    """It cannot be tried, so translators take every rank, and every type but this."""
    # A part of a decomposition has one placeholder for all its tensors, and so no types yet.
    if node.op == "FLOOR_DIV" and (node.output.dtype == np.int64 or node.output in node.inputs):
        raise Unsupported("it may need FLOOR_DIV on int64, which LiteRT lacks")


def _is_ordinary(node: Node) -> bool:
    return are_ordinary(node.op, [x for x in node.inputs + node.outputs if x is not OMITTED])


def _try_node(node: Node) -> None:
    """It is run as well, because many kernels look at their types only then."""
    inputs: tuple[Tensor, ...] = tuple(dict.fromkeys(t for t in node.inputs if t.data is None))
    graph = simplify(Graph(inputs, (node,), node.outputs))
    with Charge(2 * total_bytes(inputs + node.outputs), "the tensors of a trial on LiteRT"):
        file = _exported(graph)
        blanks = [blank(tensor, node.op in _DIVISIONS) for tensor in graph.inputs]
        if _is_ordinary(node):
            Session(file, graph.inputs, xnnpack=False).run(blanks)
        else:
            try_in_sandbox(file, graph.inputs, blanks, xnnpack=False)
            with suppress(RuntimeError):  # XNNPACK may decline it, but must not crash.
                try_in_sandbox(file, graph.inputs, blanks)


def _trial_key(node: Node) -> Hashable:
    key = hashlib.sha256(node.attributes_as(Opaque).shared_content)
    key.update(repr([node.late, *((each.dtype.str, each.shape) for each in node.inputs)]).encode())
    return key.digest()


@cached(LRUCache(_REMEMBERED_FILES), _trial_key, threading.Lock())
def _try_file(node: Node) -> None:
    file = node.attributes_as(Opaque)
    if file.working_bytes is None:
        _try_unvouched(node)
        return
    with Charge(
        _session_bytes(len(file.shared_content), node.inputs, file.working_bytes),
        "a trial on LiteRT",
    ):
        try:
            Session(_file_of(node), node.inputs)
        except (RuntimeError, ValueError):
            if not node.late:  # Otherwise its shapes are placeholders, and may be the only fault.
                Session(_file_of(node), node.inputs, xnnpack=False)


def _try_unvouched(node: Node) -> None:
    content = node.attributes_as(Opaque).shared_content
    with reporting_damage():
        names = TfliteFile(content).operator_names()
    for name in sorted(names):
        if name.startswith("custom:Flex"):
            raise Unsupported(
                f"{name.removeprefix('custom:')} needs TensorFlow's Flex delegate, which LiteRT "
                "lacks; convert the model with builtin operators only"
            )
        if name == "custom:edgetpu-custom-op":
            raise Unsupported("it was compiled for an Edge TPU; use the file from before that step")
    try:
        try_in_sandbox(_file_of(node), node.inputs)
    except (RuntimeError, Crash) as error:
        if "unresolved custom op" in str(error):
            custom = ", ".join(sorted(n.removeprefix("custom:") for n in names if ":" in n))
            raise Unsupported(
                f"LiteRT has no kernel for a custom operator among: {custom}"
            ) from None
        if not node.late:
            try_in_sandbox(_file_of(node), node.inputs, xnnpack=False)
