"""The Fourier transform of real signals, and the parts of complex numbers."""

from nndriver.errors import require
from nndriver.model.types import shape_text
from nndriver.operators.attributes import Extents
from nndriver.operators.declaration import (
    C64,
    F32,
    I32,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    same_shape,
)

COMPLEX_PARTS = ("REAL", "IMAG", "COMPLEX_ABS")


def _infer_transform(call: Call) -> Inferred:
    shape, lengths = call.shape(), call.parameters["lengths"]
    require(len(shape) >= 2, f"it needs two axes to transform, but has shape {shape_text(shape)}")
    require(
        len(lengths) == 2 and all(n > 0 and n.bit_count() == 1 for n in lengths),
        f"the lengths must be two powers of two, and not {lengths}",
    )
    return Inferred(((*shape[:-2], lengths[0], lengths[1] // 2 + 1),), Extents(tuple(lengths)))


OPERATORS = (
    Operator(
        name="RFFT2D",
        signatures=((Data("input"), Parameter("lengths", (I32,), rank=1)),),
        types=(),
        extended_types=((F32, C64),),
        infer=_infer_transform,
    ),
    *(
        Operator(
            name=name,
            signatures=((Data("input"),),),
            types=(),
            extended_types=((C64, F32),),
            infer=same_shape,
        )
        for name in COMPLEX_PARTS
    ),
)
