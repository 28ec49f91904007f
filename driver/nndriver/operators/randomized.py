"""Operators that take seeds: hashing and sampling."""

from nndriver.errors import require
from nndriver.model.types import shape_text
from nndriver.operators.attributes import Projection
from nndriver.operators.declaration import (
    EVERY_TENSOR,
    F32,
    FLOATS,
    I32,
    QU8,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
)

SPARSE_WITHOUT_OFFSETS, DENSE, SPARSE = 1, 2, 3


def _infer_projection(call: Call) -> Inferred:
    (functions, bits), shape, kind = call.shape(), call.shape(1), call.parameters["kind"]
    require(shape and 0 not in shape, f"an input of {shape_text(shape)} has no rows to hash")
    require(call.inputs[2].shape in (None, shape[:1]), "there must be one weight for each row")
    offset_bits = max(functions - 1, 0).bit_length() if kind == SPARSE else 0
    require(
        kind == DENSE or bits + offset_bits <= 32,
        f"the signatures of {functions} functions with {bits} bits do not fit 32 bits",
    )
    size = functions * bits if kind == DENSE else functions
    return Inferred(((size,),), Projection(kind == DENSE, kind == SPARSE))


def _infer_multinomial(call: Call) -> Inferred:
    batch, classes = call.shape()
    require(classes > 0, "there are no classes to draw from")
    require(call.shape(1) == (2,), f"there must be two seeds, not {call.shape(1)[0]}")
    return Inferred(((batch, call.parameters["samples"]),))


OPERATORS = (
    Operator(
        name="LSH_PROJECTION",
        signatures=(
            (
                Data("seeds", rank=2),
                Data("input"),
                Data("weights", rank=1, optional=True),
                Parameter("kind", choices=(SPARSE_WITHOUT_OFFSETS, DENSE, SPARSE)),
            ),
        ),
        types=tuple((real, kind, real, I32) for real in FLOATS for kind in (*FLOATS, I32, QU8)),
        extended_types=tuple((F32, kind, F32, I32) for kind in EVERY_TENSOR),
        infer=_infer_projection,
    ),
    Operator(
        name="RANDOM_MULTINOMIAL",
        signatures=(
            (Data("logits", rank=2), Parameter("samples", minimum=0), Data("seeds", rank=1)),
        ),
        types=tuple((kind, I32) for kind in FLOATS),
        runs_alone=True,  # So that it is never folded: seeds of 0 draw anew in every run.
        infer=_infer_multinomial,
    ),
)
