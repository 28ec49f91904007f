"""What backends must agree on in the operators that take boxes. See docs/numerics.md."""

import numpy as np

from nndriver.errors import require
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import Multiplier
from nndriver.model.types import UNKNOWN, Array

BAD_BOX = "a box has its corners the wrong way round, or its batch index is out of range"
BAD_REGION = (
    "a region has its corners the wrong way round or outside the feature map, "
    "or its batch index is out of range"
)

POSITION_BITS = 32
"""The fraction bits of a position in a feature map. Integers round alike on every device."""
WEIGHT_BITS = 14
MEAN_BITS = 16
DELTA_BITS = 24
FURTHEST_PEAK = 1.5
"""In pixels, from a heatmap's largest value."""


def flat_peak(heatmaps: Tensor) -> float:
    """Where a fitted quadratic's relative determinant is smaller, the largest value is the peak."""
    return 1e-3 if heatmaps.dtype == np.float16 else 1e-5


def check_count(node: Node, count: int) -> None:
    """Fails the run if the model declares another number of rows than the node has selected."""
    declared = node.outputs[0].shape[0]
    require(
        declared in (UNKNOWN, count),
        f"operation {node.origin} ({node.op}): "
        f"it selects {count} boxes, but its outputs declare {declared}",
    )


def furthest_corner(extent: int) -> float:
    """The largest legal corner. Scaling may push one on the edge past it, by a float16 rounding."""
    return float(np.float32(extent * (1 + 2**-10)))


def mean_multiplier(node: Node) -> Multiplier:
    """Rescales the mean of ROI_ALIGN's samples, which has MEAN_BITS of fraction, to its output."""
    return Multiplier.of(node.inputs[0].scale / node.output.scale / 2**MEAN_BITS)


def delta_table(deltas: Tensor) -> Array:
    """For each stored delta from the lowest: itself, and its exponential, in fixed point.

    They saturate only far beyond where any box would leave the largest image.
    """
    codes = np.iinfo(deltas.dtype)
    real = (np.arange(codes.min, codes.max + 1) - deltas.zero_point) * deltas.scale
    table = np.stack([np.clip(real, -(2**19), 2**19), np.exp(np.minimum(real, 14.5))])
    return np.asarray(np.rint(table * 2**DELTA_BITS), np.int64)
