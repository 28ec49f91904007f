"""Reorders a product's constants into the order in which its threads read them."""

import numpy as np

from nndriver.graph.ir import OMITTED, Tensor
from nndriver.model.types import Array
from nndriver_opencl.kernels.tiling.layouts import Layout, Operands

_STORED_AS = {
    Operands.FLOAT: np.float32,
    Operands.HALF: np.float16,
    Operands.BYTE: np.int8,
    Operands.WIDE: np.int32,
}


def sign_offset(tensor: Tensor) -> int:
    """What to subtract to make a signed byte."""
    return 128 if tensor.dtype == np.uint8 else 0


def signed_zero(tensor: Tensor) -> int:
    return tensor.zero_point - sign_offset(tensor)


def packed_weights(weights: Tensor, layout: Layout) -> Array:
    """[block, step, quad, load, thread, 16 bytes], padded with zeros to whole tiles."""
    assert weights.data is not None
    shape, tiling = layout.shape, layout.tiling
    matrix = weights.data.reshape(weights.shape[0], -1)
    steps = layout.chunks * layout.chunk_steps
    padded = np.zeros(
        (4 * layout.channel_blocks * tiling.channel_quads, 4 * steps * layout.step_quads),
        _STORED_AS[shape.operands],
    )
    with np.errstate(over="ignore"):
        padded[: len(matrix), : matrix.shape[1]] = matrix ^ 128 if sign_offset(weights) else matrix
    outer = (layout.channel_blocks, tiling.quads_per_thread, tiling.channel_threads)
    if tiling.tensor_cores:
        # A load is the fragment of one `mma`: two words of depth, for two channels of the quad.
        words = padded.view(np.uint32).reshape(*outer, 2, 2, steps, 4, 2, 2)
        return np.ascontiguousarray(words.transpose(0, 5, 1, 3, 7, 2, 6, 8, 4))
    terms = padded.reshape(*outer, 4, steps, layout.weight_loads, -1)
    # Bytes keep a channel's terms together, for dot products. Others keep a term's channels.
    return np.ascontiguousarray(
        terms.transpose(0, 4, 1, 5, 2, *((3, 6) if shape.bytewise else (6, 3)))
    )


def bias_with_input_zero(bias: Tensor, input_zero: int, weights: Tensor, axis: int) -> Array:
    """So that kernels need not subtract the zero point from each input. `axis` is the channels'."""
    assert weights.data is not None
    others = tuple(each for each in range(len(weights.shape)) if each != axis)
    terms = weights.size // weights.shape[axis]
    folded = -input_zero * (weights.data.sum(others, np.int64) - terms * weights.zero_point)
    return np.asarray(folded if bias is OMITTED else folded + bias.data).astype(np.int32)
