"""The numeric contract for one operator."""

import math

import numpy as np

from nndriver.tools.verify.against_litert import relative_l2

_FLOAT_ERRORS = {2: 5 * 2**-10}


def magnitude(tensors):
    """The largest finite float among them."""
    floats = (np.abs(x.value) for x in tensors if x.value.dtype.kind in "fc")
    return max((float(x[np.isfinite(x)].max(initial=0)) for x in floats), default=0.0)


def disagreement(tensors, actual, expected, terms=0.0):
    """Why the arrays are too far apart, or None. A sum may keep the rounding of its `terms`."""
    for tensor, ours, theirs in zip(tensors, actual, expected, strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}"
        if np.array_equal(ours, theirs):
            continue
        if ours.dtype.kind in "fc":
            least_norm = max(1e-2 * terms * math.sqrt(ours.size), 1e-30)
            error = relative_l2(ours, theirs, least_norm)
            if error > _FLOAT_ERRORS.get(ours.dtype.itemsize, 1e-4):
                return f"{error:.3g} in relative L2"
        elif not tensor.kind.scales:
            return f"{np.count_nonzero(ours != theirs)} of {ours.size} elements differ"
        elif (steps := np.abs(ours.astype(np.float64) - theirs).max()) > 1:
            return f"{steps:g} steps"
    return None
