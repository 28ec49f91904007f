"""Reorders weights into the order in which a kernel's threads read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np

from nndriver.backend.weights import PIECE_BYTES, Packing, Verbatim
from nndriver.graph.ir import OMITTED, Graph, Tensor
from nndriver.model.types import Array
from nndriver_opencl.kernels.tiling.layouts import PANEL_QUADS, Layout, Operands

_LEAST_STORED_BYTES = 4096
"""A smaller constant is not worth a place in the weight store, and lies with its plan's tables."""

_PANEL_ROWS = 4 * PANEL_QUADS
# Weights of this size take the common layout if their tiling reads whole cache lines of it, and so
# loses nothing. Those of the second size always do, since a copy for each batch size costs more.
_COMMON_FROM_BYTES, _ALWAYS_COMMON_FROM_BYTES = 2**18, 2**21

_STORED_AS: dict[str, type[np.generic]] = {
    Operands.FLOAT: np.float32,
    Operands.HALF: np.float16,
    Operands.BYTE: np.int8,
    Operands.WIDE: np.int32,
}


class Weight(NamedTuple):
    """How to make a weight for the store, with none of its data."""

    number: int
    """Its position among the `stored_constants` of the graph."""
    packing: Packing


def stored_constants(graph: Graph) -> list[Tensor]:
    """The graph's constants that belong in the weight store."""
    read = dict.fromkeys(tensor for node in graph.nodes for tensor in node.inputs)
    return [each for each in read if each.data is not None and each.nbytes >= _LEAST_STORED_BYTES]


def sign_offset(tensor: Tensor) -> int:
    """What to subtract to make a signed byte."""
    return 128 if tensor.dtype == np.uint8 else 0


def signed_zero(tensor: Tensor) -> int:
    return tensor.zero_point - sign_offset(tensor)


@dataclass(frozen=True)
class MatrixPacking:
    """A product's weights as [block, step, quad, load, thread, 16 bytes], padded with zeros.

    A block is the channels of one work group, so each tiling has its own layout. In the common
    layout, which every tiling can read, a block is a panel, and one step of zeros ends the whole.
    """

    operands: str
    channels: int
    quads_per_thread: int
    channel_threads: int
    steps: int
    step_quads: int
    tensor_cores: bool
    is_common: bool

    @classmethod
    def of(cls, weights: Tensor, layout: Layout) -> "MatrixPacking":
        tiling, channels = layout.tiling, weights.shape[0]
        whole_lines = tiling.tensor_cores or tiling.channel_threads % PANEL_QUADS == 0
        is_large = weights.nbytes >= (
            _COMMON_FROM_BYTES if whole_lines else _ALWAYS_COMMON_FROM_BYTES
        )
        is_common = is_large and -channels % (4 * PANEL_QUADS) <= channels // 4  # Little padding.
        fewest_steps = -(-layout.shape.depth_quads // layout.step_quads)
        return cls(
            layout.shape.operands,
            channels,
            1 if is_common else tiling.quads_per_thread,
            PANEL_QUADS if is_common else tiling.channel_threads,
            fewest_steps if is_common else layout.chunks * layout.chunk_steps,
            layout.step_quads,
            tiling.tensor_cores,
            is_common,
        )

    @property
    def blocks(self) -> int:
        return -(-self.channels // self._block_channels)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_STORED_AS[self.operands])

    @property
    def nbytes(self) -> int:
        return (self.blocks * self.steps + self.is_common) * self._step_bytes

    def pack(self, data: Array) -> Iterator[Array]:
        """Several blocks at a time, or some steps of one block if that is large."""
        matrix, step_terms = data.reshape(self.channels, -1), 4 * self.step_quads
        most_steps = max(PIECE_BYTES // self._step_bytes, 1)
        channels = self._block_channels * max(most_steps // self.steps, 1)
        for channel in range(0, self.channels, channels):
            for step in range(0, self.steps, most_steps):
                steps = min(most_steps, self.steps - step)
                terms = slice(step * step_terms, (step + steps) * step_terms)
                yield self._pack_part(matrix[channel : channel + channels, terms], steps)
        if self.is_common:
            yield np.zeros(self._step_bytes, np.uint8)

    @property
    def _block_channels(self) -> int:
        return 4 * self.quads_per_thread * self.channel_threads

    @property
    def _step_bytes(self) -> int:
        return self._block_channels * 4 * self.step_quads * self.dtype.itemsize

    def _pack_part(self, part: Array, steps: int) -> Array:
        blocks = -(-len(part) // self._block_channels)
        whole = (blocks * self._block_channels, 4 * steps * self.step_quads)
        padded = part ^ 128 if part.dtype == np.uint8 else part
        if (padded.shape, padded.dtype) != (whole, self.dtype) or not padded.flags.c_contiguous:
            given, padded = padded, np.zeros(whole, self.dtype)
            with np.errstate(over="ignore"):
                padded[: len(part), : part.shape[1]] = given
        outer = (blocks, self.quads_per_thread, self.channel_threads)
        if self.tensor_cores:
            # A load is the fragment of one `mma`: two words of depth, for two channels of the quad.
            words = padded.view(np.uint32).reshape(*outer, 2, 2, steps, 4, 2, 2)
            return np.ascontiguousarray(words.transpose(0, 5, 1, 3, 7, 2, 6, 8, 4))
        if self.operands == Operands.BYTE:  # A word of one channel's terms makes a dot product.
            padded = padded.view(np.uint32)
        terms = padded.reshape(*outer, 4, steps, self.dtype.itemsize, -1)
        return np.ascontiguousarray(terms.transpose(0, 4, 1, 5, 2, 6, 3))


@dataclass(frozen=True)
class DepthwisePacking:
    """Each byte of a depthwise filter, less its zero point, in one half of a 32-bit word.

    Even channels take the low half and odd ones the high half.
    """

    channels: int
    nbytes: int
    zero_point: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int32)

    def pack(self, data: Array) -> Iterator[Array]:
        shifts = np.arange(self.channels, dtype=np.uint32) % 2 * 16
        taps, most_taps = data.reshape(-1, self.channels), max(PIECE_BYTES // shifts.nbytes, 1)
        for first in range(0, len(taps), most_taps):
            halves = taps[first : first + most_taps].astype(np.int16) - self.zero_point
            yield np.ascontiguousarray(halves.view(np.uint16).astype(np.uint32) << shifts)


@dataclass(frozen=True)
class PanelPacking:
    """Rows of 32-bit words as [panel, word, row], with 32 rows to a panel, padded with zeros.

    It is the one layout of narrow weights and of their scales, which every kernel can read.
    """

    rows: int
    words: int
    flips: int = 0
    """The bits of each byte to invert, which makes signed fields unsigned."""
    as_floats: bool = False
    """Each element becomes a float32."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.as_floats else np.uint32)

    @property
    def nbytes(self) -> int:
        return -(-self.rows // _PANEL_ROWS) * _PANEL_ROWS * self.words * 4

    def pack(self, data: Array) -> Iterator[Array]:
        most_rows = _PANEL_ROWS * max(PIECE_BYTES // (_PANEL_ROWS * self.words * 4), 1)
        for first in range(0, self.rows, most_rows):
            part = data[first : first + most_rows]
            part = np.ascontiguousarray(part, np.float32 if self.as_floats else None).view(np.uint8)
            missing = (0, -len(part) % _PANEL_ROWS), (0, 4 * self.words - part.shape[1])
            part = np.pad(part, missing) if np.any(missing) else part
            words = part.view(np.uint32).reshape(-1, _PANEL_ROWS, self.words).transpose(0, 2, 1)
            yield np.bitwise_xor(words, np.uint32(self.flips * 0x01010101), order="C")


Reordering = MatrixPacking | DepthwisePacking | PanelPacking

PACKINGS = {kind.__name__: kind for kind in (Verbatim, *get_args(Reordering))}
"""By the names under which cached plans record them."""


def bias_with_input_zero(bias: Tensor, input_zero: int, weights: Tensor, axis: int) -> Array:
    """So that kernels need not subtract the zero point from each input. `axis` is the channels'."""
    assert weights.data is not None
    others = tuple(each for each in range(len(weights.shape)) if each != axis)
    terms = weights.size // weights.shape[axis]
    folded = -input_zero * (weights.data.sum(others, np.int64) - terms * weights.zero_point)
    return np.asarray(folded if bias is OMITTED else folded + bias.data).astype(np.int32)
