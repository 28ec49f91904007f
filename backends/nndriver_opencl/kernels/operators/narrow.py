"""Weights that stay narrow on the device and are widened in registers, and the gather of them.

A cell is one 32-bit word of each of four neighbouring rows. See `PanelPacking`.
"""

from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.operators.attributes import NarrowWeights
from nndriver_opencl.kernels.operators.movement import checked_index
from nndriver_opencl.kernels.packing import PanelPacking
from nndriver_opencl.kernels.syntax import ceil_div, coordinates, vector
from nndriver_opencl.kernels.tiling.layouts import PANEL_QUADS
from nndriver_opencl.kernels.writer import KernelWriter, Target

PRODUCT, GATHER = "WEIGHT_ONLY_FULLY_CONNECTED", "WEIGHT_ONLY_GATHER"
_SIGN_BITS = {8: 0x80, 4: 0x88, 2: 0xAA}


def refusal(node: Node) -> str | None:
    narrow, scales = node.attributes_as(NarrowWeights), node.inputs[2]
    blocks = 1 if scales is OMITTED else scales.shape[1]
    if narrow.depth % 4 or not node.inputs[1].size:
        return "its rows of weights are not a positive multiple of 4 long"
    if blocks > 1 and narrow.depth // blocks % max(32 // narrow.encoding.bits, 8):
        return "its blocks of weights are too short or uneven"
    return None


def splits_its_input(node: Node, target: Target) -> bool:
    """A half holds a small integer exactly, so tensor cores can then match float32 arithmetic."""
    if node.op != PRODUCT or target.half or not target.hardware.has_tensor_cores:
        return False
    scales, zeros = node.inputs[2:4]
    is_integer = not node.attributes_as(NarrowWeights).encoding.is_float
    return is_integer and zeros is OMITTED and scales.size == node.inputs[1].shape[0]


def splitter(writer: KernelWriter) -> str:
    """A function from the bits of four floats, and the exponent of their row, to eight halves."""
    return writer.function("split", "int4", "int4 bits, int exponent", writer.render("split"))


class NarrowMatrix:
    """Expressions that load and widen a node's weights, for four rows at a time."""

    def __init__(self, writer: KernelWriter, node: Node) -> None:
        narrow, (weights, scales, zeros) = node.attributes_as(NarrowWeights), node.inputs[1:4]
        encoding, self._writer = narrow.encoding, writer
        self.bits, self.depth, self.rows = encoding.bits, narrow.depth, weights.shape[0]
        self.word_terms = 32 // self.bits
        self.words = ceil_div(self.depth, self.word_terms)
        self.blocks = 1 if scales is OMITTED else scales.shape[1]
        is_signed = encoding.is_signed and not encoding.is_float
        flips = _SIGN_BITS[self.bits] if is_signed else 0
        self._weights = writer.packed(weights, PanelPacking(self.rows, self.words, flips))
        self.scales, self.zeros = (
            None
            if each is OMITTED
            else writer.packed(each, PanelPacking(self.rows, self.blocks, as_floats=True))
            for each in (scales, zeros)
        )
        body = writer.render("widen", encoding=encoding, offset=is_signed << self.bits - 1)
        self._widen = writer.function("widen", "float4", "uint4 cell, uint term", body)

    def cell(self, quad: str, word: str) -> str:
        """Past the end of the rows it repeats their last word, which then meets only zeros."""
        return self._four("uint4", self._weights, self.words, quad, word)

    def of_block(self, table: Tensor, quad: str, term: str) -> str:
        """The `scales` or `zeros` that apply to that term of the rows."""
        block = f"({term}) / {self.depth // self.blocks}u" if self.blocks > 1 else "0u"
        return self._four("float4", table, self.blocks, quad, block)

    def widened(self, cell: str, term: int, zeros: str, scales: str | None) -> str:
        """That term of each word of the cell. Without `scales`, it is left unscaled."""
        value = f"{self._widen}(TENSORS, {cell}, {term})"
        value = f"({value} - {zeros})" if self.zeros else value
        return f"{value} * {scales}" if self.scales and scales else value

    def of_row(self, row: str, term: str, width: int) -> str:
        """Neighbouring real values of one row."""
        words = []
        for each in (f"({term} + {lane % width})" for lane in range(4)):
            word = self._one(self._weights, self.words, row, f"{each} / {self.word_terms}u")
            words.append(f"{word} >> {each} % {self.word_terms}u * {self.bits}u")
        scale, zero = (
            self._one(table, self.blocks, row, f"{term} / {self.depth // self.blocks}u")
            if table
            else ""
            for table in (self.scales, self.zeros)
        )
        return f"({self.widened(vector('uint', words), 0, zero, scale)}).s{'0123'[:width]}"

    def _four(self, kind: str, tensor: Tensor, columns: int, quad: str, column: str) -> str:
        line = f"({quad}) / {PANEL_QUADS}u * {columns}u + min({column}, {columns - 1}u)"
        index = f"({line}) * {PANEL_QUADS}u + ({quad}) % {PANEL_QUADS}u"
        return f"((const __global {kind}*){self._writer.pointer(tensor)})[{index}]"

    def _one(self, tensor: Tensor, columns: int, row: str, column: str) -> str:
        panel = 4 * PANEL_QUADS
        index = f"({row} / {panel}u * {columns}u + {column}) * {panel}u + {row} % {panel}u"
        return self._writer.read(tensor, 1, index)


def emit_gather(writer: KernelWriter, node: Node, width: int) -> str:
    matrix, indexes = NarrowMatrix(writer, node), node.inputs[0]
    number, term = coordinates("i", (indexes.size, matrix.depth))
    declaration = checked_index(writer, node, indexes, "row", number, matrix.rows)
    return f"{declaration}\nreturn {matrix.of_row('row', term, width)};"
