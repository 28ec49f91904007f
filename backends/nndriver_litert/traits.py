"""What the backend must know about a .tflite file to run it safely, read from its structure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nndriver.formats.tflite.dataflow import computed_from_inputs, has_folded_output
from nndriver.formats.tflite.reader import integers, operator_name, type_name
from nndriver.model.content import Content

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
    rewritten: Sequence[int]
    """The numeric tensors that every run computes anew. LiteRT may compute the others only once."""


@dataclass(frozen=True, eq=False)
class LiteRTFile:
    """A .tflite file that is to run on LiteRT."""

    content: Content = field(repr=False)
    traits: Traits


def traits_of(root: Any) -> Traits:
    """`root` is the schema's ModelT."""
    names = {operator_name(root, op) for each in root.subgraphs for op in each.operators or ()}
    main = root.subgraphs[0]
    varying = computed_from_inputs(
        main, lambda operator: operator_name(root, operator) not in _READ_ONLY_SHAPES
    ).difference(integers(main.inputs))
    return Traits(
        allows_xnnpack=not any(map(has_folded_output, root.subgraphs)),
        is_reusable=not any(map(has_folded_output, root.subgraphs[1:])),
        has_loops=not names.isdisjoint(_LOOPS),
        has_custom_operators=any(name.startswith("custom:") for name in names),
        rewritten=[
            index
            for index, tensor in enumerate(main.tensors or ())
            if index in varying and _NUMPY_TYPES.fullmatch(type_name(tensor))
        ],
    )
