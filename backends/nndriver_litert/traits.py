"""What the backend must know about a .tflite file to run it safely, read from its structure."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nndriver.formats.tflite.dataflow import computed_from_inputs, has_folded_output
from nndriver.formats.tflite.reader import integers, operator_name, text, type_name
from nndriver.model.content import Content
from nndriver_litert.packing import LAYERS, FilePacking, Packing

LARGE_WEIGHTS_BYTES = 2**24
"""From here on, packing takes some 20 ms, and a copy for each session is too costly."""

_LOOPS = ("WHILE", "STABLEHLO_WHILE")
_NUMPY_TYPES = re.compile(r"BOOL|(U?INT|FLOAT|COMPLEX)(8|16|32|64|128)")
_READ_ONLY_SHAPES = ("SHAPE", "RANK")
_WINDOWED = ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D")
_WORK_PER_WEIGHT_BYTE = 32  # The multiplications that a core does while it waits for a byte.


@dataclass(frozen=True)
class Traits:
    """Of one subgraph and those it calls. Plain data, to be sent to a sandbox as JSON."""

    subgraph: int
    inputs: Sequence[int]
    outputs: Sequence[int]
    allows_xnnpack: bool
    """False if an output is computed from constants alone. XNNPACK takes such an operator for
    the unpacking of weights, and never writes the output."""
    is_reusable: bool
    """False if that is an output of a called subgraph. LiteRT writes it in the first run only."""
    loops: int
    """How many loop operators there are."""
    has_custom_operators: bool
    has_free_extents: bool
    signature: int | None
    """The position of the subgraph's signature. Without any, the first subgraph counts as one."""
    signature_key: str | None
    """Its name, if that is the name of no other."""
    has_other_subgraphs: bool
    """Whether some are never called, such as those of other signatures. Nobody has checked them."""
    has_other_custom_operators: bool
    """In those subgraphs. LiteRT reads their options, whichever subgraph is to run."""
    packing: Packing
    work: int
    """A rough estimate of a run at the shapes that the file states, in multiplications."""
    rewritten: Sequence[int]
    """The numeric tensors that every run computes anew. LiteRT may compute the others only once."""
    windowed: Sequence[int]
    """The results of convolutions and pools, which are empty if the window exceeds the image."""

    @property
    def weight_bytes(self) -> int:
        """What a session keeps of the weights, if it shares none."""
        return self.packing.packed_bytes + self.packing.expanded_bytes

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), packing=Packing(*fields["packing"]))


@dataclass(frozen=True, eq=False)
class LiteRTFile:
    """A .tflite file that is to run on LiteRT."""

    content: Content = field(repr=False)
    traits: Traits


class FileTraits:
    """The traits of each subgraph of one file, worked out when first needed."""

    def __init__(self, root: Any) -> None:
        """`root` is the schema's ModelT."""
        self._root, self._packing = root, FilePacking(root)
        self._known: dict[int, Traits] = {}

    def of(self, subgraph: int) -> Traits:
        if subgraph not in self._known:
            self._known[subgraph] = _traits_of(self._root, subgraph, self._packing)
        return self._known[subgraph]


def _traits_of(root: Any, subgraph: int, file_packing: FilePacking) -> Traits:
    reached, main = _reached(root, subgraph), root.subgraphs[subgraph]
    names = _operator_names(root, reached)
    others = {*range(len(root.subgraphs))} - reached
    signatures = root.signatureDefs or ()
    signed = [each.subgraphIndex for each in signatures] or [0]
    keys = [text(each.signatureKey) for each in signatures]
    signature = signed.index(subgraph) if subgraph in signed else None
    key = keys[signature] if keys and signature is not None else None
    varying = computed_from_inputs(
        main, lambda operator: operator_name(root, operator) not in _READ_ONLY_SHAPES
    ).difference(integers(main.inputs))
    folding = {index for index in reached if has_folded_output(root.subgraphs[index])}
    packing = file_packing.of(reached)
    return Traits(
        subgraph=subgraph,
        inputs=integers(main.inputs),
        outputs=integers(main.outputs),
        allows_xnnpack=not folding,
        is_reusable=folding <= {subgraph},
        loops=sum(
            operator_name(root, operator) in _LOOPS
            for index in reached
            for operator in root.subgraphs[index].operators or ()
        ),
        has_custom_operators=_has_custom(names),
        has_free_extents=any(-1 in integers(each.shapeSignature) for each in main.tensors or ()),
        signature=signature,
        signature_key=key if key is not None and keys.count(key) == 1 else None,
        has_other_subgraphs=bool(others),
        has_other_custom_operators=_has_custom(_operator_names(root, others)),
        packing=packing,
        work=_multiplications(root, main) + _WORK_PER_WEIGHT_BYTE * packing.packed_bytes,
        rewritten=[
            index
            for index, tensor in enumerate(main.tensors or ())
            if index in varying and _NUMPY_TYPES.fullmatch(type_name(tensor))
        ],
        windowed=[
            index
            for operator in main.operators or ()
            if operator_name(root, operator) in _WINDOWED
            for index in integers(operator.outputs)
        ],
    )


def _reached(root: Any, start: int) -> set[int]:
    """The subgraph and all that it may call."""
    reached, waiting = set[int](), [start]
    while waiting:
        if (index := waiting.pop()) in reached or not 0 <= index < len(root.subgraphs):
            continue
        reached.add(index)
        for operator in root.subgraphs[index].operators or ():
            for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
                for name, value in vars(options).items():
                    if "subgraph" in name.lower():  # STABLEHLO_CASE has a list of them.
                        waiting += [value] if isinstance(value, int) else integers(value)
    return reached


def _operator_names(root: Any, subgraphs: set[int]) -> set[str]:
    kinds = {op.opcodeIndex: op for at in subgraphs for op in root.subgraphs[at].operators or ()}
    return {operator_name(root, each) for each in kinds.values()}


def _has_custom(names: set[str]) -> bool:
    return any(name.startswith("custom:") for name in names)


def _multiplications(root: Any, subgraph: Any) -> int:
    count = 0
    for operator in subgraph.operators or ():
        if (name := operator_name(root, operator)) not in LAYERS:
            continue
        inputs, outputs = integers(operator.inputs), integers(operator.outputs)
        if len(inputs) > 1 and outputs:
            first, second, result = (
                integers(subgraph.tensors[index].shape) or (1,)
                for index in (*inputs[:2], outputs[0])
            )
            depth = first[-1] if name == "BATCH_MATMUL" else math.prod(second) // max(result[-1], 1)
            count += max(math.prod(result) * depth, 0)
    return count
