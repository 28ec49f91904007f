"""What the backend must know about a .tflite file to run it safely, read from its structure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nndriver.formats.tflite.dataflow import computed_from_inputs, has_folded_output
from nndriver.formats.tflite.reader import integers, operator_name, type_name
from nndriver.model.content import Content
from nndriver_litert.packing import Packing, packing_of

LARGE_WEIGHTS_BYTES = 2**24
"""From here on, packing takes some 20 ms, and a copy for each session is too costly."""

_LOOPS = ("WHILE", "STABLEHLO_WHILE")
_NUMPY_TYPES = re.compile(r"BOOL|(U?INT|FLOAT|COMPLEX)(8|16|32|64|128)")
_READ_ONLY_SHAPES = ("SHAPE", "RANK")


@dataclass(frozen=True)
class Traits:
    """Plain data, so that it can be sent to a sandbox as JSON."""

    allows_xnnpack: bool
    """False if an output is computed from constants alone. XNNPACK takes such an operator for
    the unpacking of weights, and never writes the output."""
    is_reusable: bool
    """False if that is an output of a called subgraph. LiteRT writes it in the first run only."""
    has_loops: bool
    has_custom_operators: bool
    has_free_extents: bool
    output_count: int
    signature: int | None
    """The position of the first subgraph's signature, if it has one or the file has none."""
    packing: Packing
    rewritten: Sequence[int]
    """The numeric tensors that every run computes anew. LiteRT may compute the others only once."""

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


def traits_of(root: Any) -> Traits:
    """`root` is the schema's ModelT."""
    names = {operator_name(root, op) for each in root.subgraphs for op in each.operators or ()}
    signed = [each.subgraphIndex for each in root.signatureDefs or ()] or [0]
    main = root.subgraphs[0]
    varying = computed_from_inputs(
        main, lambda operator: operator_name(root, operator) not in _READ_ONLY_SHAPES
    ).difference(integers(main.inputs))
    return Traits(
        allows_xnnpack=not any(map(has_folded_output, root.subgraphs)),
        is_reusable=not any(map(has_folded_output, root.subgraphs[1:])),
        has_loops=not names.isdisjoint(_LOOPS),
        has_custom_operators=any(name.startswith("custom:") for name in names),
        has_free_extents=any(-1 in integers(each.shapeSignature) for each in main.tensors or ()),
        output_count=len(integers(main.outputs)),
        signature=signed.index(0) if 0 in signed else None,
        packing=packing_of(root),
        rewritten=[
            index
            for index, tensor in enumerate(main.tensors or ())
            if index in varying and _NUMPY_TYPES.fullmatch(type_name(tensor))
        ],
    )
