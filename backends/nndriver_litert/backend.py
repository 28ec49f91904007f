"""The backend contract, on LiteRT. Whether it takes a node is found by asking LiteRT itself."""

import hashlib
import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import ai_edge_litert
import numpy as np

from nndriver.backend.context import RunLimits
from nndriver.backend.contract import Backend, DeviceType, Workload
from nndriver.budget import Charge
from nndriver.errors import DriverError, ErrorStatus
from nndriver.formats.tflite.reader import Tables, TfliteFile, reporting_damage
from nndriver.formats.tflite.writer import LARGE_FILE_BYTES
from nndriver.graph.footprint import constant_bytes, total_bytes, working_bytes
from nndriver.graph.ir import OMITTED, Graph, Node, Tensor
from nndriver.graph.passes import simplify
from nndriver.graph.vouching import are_ordinary
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
from nndriver.operators.attributes import Opaque
from nndriver.operators.quantized_recurrent import SEQUENCE
from nndriver_litert import counterparts, elementwise, layers, movement, reduction, weight_only
from nndriver_litert.exporter import Exporter, Unsupported
from nndriver_litert.loading import (
    greet_through_interpreter,
    load,
    session_bytes,
    try_plain_kernels,
)
from nndriver_litert.sandbox import Crash, try_in_sandbox
from nndriver_litert.session import InterpreterSession, blank, one_line
from nndriver_litert.traits import FileTraits, LiteRTFile
from nndriver_litert.widening import widened

_TRANSLATORS = {
    op: widened(translator)
    for family in (counterparts, elementwise, layers, movement, reduction)
    for op, translator in family.TRANSLATORS.items()
} | weight_only.TRANSLATORS
_DIVISIONS = ("FLOOR_DIV", "FLOOR_MOD", "TRUNCATE_DIV")
_SIZED_BY_DATA = ("WHERE", "SEGMENT_SUM")  # Only a sandbox can limit what they allocate.
_REMEMBERED_FILES = 4096
_MAX_ELEMENTS = 2**31 - 1  # Kernels index in 32 bits.

_passed_trials: set[Hashable] = set()
_traits: WeakKeyDictionary[Tables, FileTraits] = WeakKeyDictionary()
"""Kept for as long as a model of the file lives."""


class _FileWorkload(Workload):
    """Runs one OPAQUE node, whose file takes even the constant inputs at run time."""

    def __init__(self, graph: Graph) -> None:
        (self._node,), self._graph = graph.nodes, graph
        node = self._node
        working = node.attributes_as(Opaque).working_bytes
        self._file = load(_file_of(node), node.inputs, node.outputs, working)
        self._passes_through = (graph.inputs, graph.outputs) == (
            self._node.inputs,
            self._node.outputs,
        )

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.run_within(inputs, RunLimits())

    def run_within(self, inputs: Sequence[Array], limits: RunLimits) -> list[Array]:
        if self._passes_through:
            return self._file.run_within(inputs, limits)
        given = dict(zip(self._graph.inputs, inputs, strict=True))
        arrays = [given[each] if each.data is None else each.data for each in self._node.inputs]
        results = dict(zip(self._node.outputs, self._file.run_within(arrays, limits), strict=True))
        return [results[tensor] for tensor in self._graph.outputs]


def _file_of(node: Node) -> LiteRTFile:
    opaque = node.attributes_as(Opaque)
    with reporting_damage():
        file = TfliteFile(opaque.shared_content, shared=True)
        file.subgraph(opaque.subgraph)
        if file.tables not in _traits:
            _traits[file.tables] = FileTraits(file.root)
        return LiteRTFile(file.content, _traits[file.tables].of(opaque.subgraph))


class LiteRTBackend(Backend):
    """Runs graphs and whole .tflite files on the CPU, through LiteRT."""

    preference = 50
    runs_tflite = True
    runs_any_subgraph = True
    uncharged_weight_copies = 0
    device = f"LiteRT {ai_edge_litert.__version__} with XNNPACK"
    device_type = DeviceType.CPU

    def __init__(self) -> None:
        greet_through_interpreter()

    def refusal(self, node: Node) -> str | None:
        if node.op != "OPAQUE" and node.op not in _TRANSLATORS:
            return f"{node.op} has no LiteRT form"
        if node.op == SEQUENCE and node.inputs[0].dtype == np.int16:
            return "LiteRT has no LSTM for int16 inputs"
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
            charge = Charge(len(file.content), "the weights")
            working = working_bytes(graph) if all(map(_is_ordinary, graph.nodes)) else None
            workload = load(file, graph.inputs, graph.outputs, working)
        except (RuntimeError, ValueError) as error:
            message = f"LiteRT rejects it: {one_line(error)}"
            raise DriverError(ErrorStatus.GENERAL_FAILURE, message) from error
        charge.tie_to(workload)
        return workload


def _exported(graph: Graph) -> LiteRTFile:
    size = constant_bytes(graph)
    copies = 1 if size >= LARGE_FILE_BYTES else 3  # A small file goes through a growing buffer.
    with Charge(copies * size, "the weights, while they are written for LiteRT"):
        return Exporter().write(graph, _TRANSLATORS)


def _check_late(node: Node) -> None:
    """Checks a node whose shapes arrive at run time, and which therefore cannot be tried.

    Translators take every rank and every type, but for the case below.
    """
    # A part of a decomposition has one placeholder for all its tensors, and so no types yet.
    if node.op == "FLOOR_DIV" and (node.output.dtype == np.int64 or node.output in node.inputs):
        raise Unsupported("it may need FLOOR_DIV on int64, which LiteRT lacks")


def _is_ordinary(node: Node) -> bool:
    if node.op in _SIZED_BY_DATA:
        return False
    return are_ordinary(node.op, [x for x in node.inputs + node.outputs if x is not OMITTED])


def _try_node(node: Node) -> None:
    """Loads the node alone and runs it, because many kernels check their types only in a run."""
    inputs: tuple[Tensor, ...] = tuple(dict.fromkeys(t for t in node.inputs if t.data is None))
    graph = simplify(Graph(inputs, (node,), node.outputs))
    with Charge(2 * total_bytes(inputs + node.outputs), "the tensors of a trial on LiteRT"):
        file = _exported(graph)
        blanks = [blank(tensor, node.op in _DIVISIONS) for tensor in graph.inputs]
        if _is_ordinary(node):
            try_plain_kernels(file, graph.inputs, blanks)
        else:
            try_in_sandbox(file, graph.inputs, blanks, xnnpack=False)
            with suppress(RuntimeError):  # XNNPACK may decline it, but must not crash.
                try_in_sandbox(file, graph.inputs, blanks)


def _trial_key(node: Node) -> Hashable:
    content = node.attributes_as(Opaque).shared_content
    identity: Hashable
    if isinstance(content, SealedBytes):  # It cannot change, and hashing it would take long.
        status = os.fstat(content.descriptor)
        identity = status.st_ino, status.st_ctime_ns, status.st_size
    else:
        identity = hashlib.sha256(content).digest()
    subgraph = node.attributes_as(Opaque).subgraph
    return identity, subgraph, node.late, *((each.dtype, each.shape) for each in node.inputs)


def _try_file(node: Node) -> None:
    if (key := _trial_key(node)) in _passed_trials:
        return
    working, file = node.attributes_as(Opaque).working_bytes, _file_of(node)
    if working is None or file.traits.has_other_custom_operators:
        _try_unvouched(node)
    elif not node.late:  # A late node's placeholder shapes could fail a sound file.
        _try_vouched(file, node.inputs, working)
    if len(_passed_trials) >= _REMEMBERED_FILES:
        _passed_trials.clear()
    _passed_trials.add(key)


def _try_vouched(file: LiteRTFile, inputs: Sequence[Tensor], working: int) -> None:
    """Loads a checked file, first on the plain kernels, which do not pack its weights."""
    with Charge(session_bytes(inputs, working), "a trial on LiteRT") as charge:
        try:
            InterpreterSession(file, inputs, xnnpack=False)
        except (RuntimeError, ValueError):
            if file.traits.has_other_subgraphs:  # XNNPACK would be set on them too.
                return try_in_sandbox(file, inputs)
            charge.add(file.traits.weight_bytes, "a trial on LiteRT")
            InterpreterSession(file, inputs)


def _try_unvouched(node: Node) -> None:
    content = node.attributes_as(Opaque).shared_content
    with reporting_damage():
        names = TfliteFile(content, shared=True).operator_names()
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
