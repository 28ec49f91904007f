"""Android's pass rule. It is stricter here in one thing: int32 is compared exactly."""

from collections.abc import Sequence

import numpy as np

from nndriver.model.types import Array, OperandType, shape_text
from nndriver.tools.conformance.cases import Case
from nndriver.tools.conformance.example import Example

_FLOAT32 = 1e-5, 5 * 2**-23
_FLOAT16 = 5 * 2**-10, 5 * 2**-10
_MOBILENET_STEPS = 3


def departure(case: Case, example: Example, outputs: Sequence[Array]) -> str | None:
    """The first way in which the outputs are wrong, or None."""
    expected, main = example.expected(), case.document["main"]
    if len(outputs) != len(expected):
        return f"there are {len(outputs)} outputs, not {len(expected)}"
    for position, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        operand = main["operands"][main["outputs"][position]]
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            found = f"it is {_describe(actual)}, not {_describe(wanted)}"
        elif operand.get("ignored"):
            found = None
        elif share := case.document.get("expected_multinomial_tolerance"):
            found = _sampling_error(actual, np.asarray(example.inputs()[0], np.float64), share)
        else:
            found = _value_error(actual, wanted, *_tolerance(case, OperandType[operand["type"]]))
        if found:
            return f"output {position}: {found}"
    return None


def _describe(array: Array) -> str:
    return f"{array.dtype} {shape_text(array.shape)}"


def _tolerance(case: Case, kind: OperandType) -> tuple[float, float]:
    """The absolute and the relative tolerance."""
    if kind.is_quantized:
        return _MOBILENET_STEPS if "mobilenet" in case.name and kind.dtype.itemsize == 1 else 1, 0
    if kind.dtype.kind != "f":
        return 0, 0
    has_half = any(OperandType.TENSOR_FLOAT16.name in types for _, types in case.forms)
    return _FLOAT16 if has_half or case.document.get("relaxed") else _FLOAT32


def _value_error(actual: Array, wanted: Array, absolute: float, relative: float) -> str | None:
    actual, wanted = (each.astype(np.float64).ravel() for each in (actual, wanted))
    wrong = np.flatnonzero(~np.isclose(actual, wanted, relative, absolute))
    if not wrong.size:
        return None
    first = wrong[0]
    return (
        f"{wrong.size} of {wanted.size} elements are wrong; "
        f"element {first} is {actual[first]:.10g}, not {wanted[first]:.10g}"
    )


def _sampling_error(samples: Array, logits: Array, tolerance: float) -> str | None:
    classes = logits.shape[1]
    if samples.min() < 0 or samples.max() >= classes:
        return f"a sample is not among the {classes} classes"
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares = np.array([np.bincount(row, minlength=classes) / row.size for row in samples])
    gap = np.abs(shares - weights / weights.sum(axis=1, keepdims=True)).max()
    return None if gap <= tolerance else f"the share of a class is {gap:.3g} from its probability"
