"""Products and lookups on narrow weights, which LiteRT is given without widening them."""

from dataclasses import replace

import numpy as np

from nndriver.graph.builder import constant
from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.model.narrow import Encoding, unpack
from nndriver.operators.attributes import NarrowWeights
from nndriver_litert.exporter import REAL, Exporter, Translator, Unsupported, ints

_LEAST_ROUNDING_WEIGHTS = 2**16
"""Fewer are widened, which takes little memory and spares the data its rounding."""
_BLOCK_MULTIPLE = 32


def _fully_connected(out: Exporter, node: Node) -> Tensor:
    """LiteRT's only kernels for narrow weights round the data to 8 bits."""
    options, (data, weights, scales, zero_points, bias) = (
        node.attributes_as(NarrowWeights),
        node.inputs,
    )
    encoding, depth, units = options.encoding, options.depth, weights.shape[0]
    if not options.may_round_data or units * depth < _LEAST_ROUNDING_WEIGHTS:
        raise Unsupported("it would round the data to 8 bits")
    if encoding not in (Encoding.INT8, Encoding.INT4) or zero_points is not OMITTED:
        raise Unsupported("it takes only symmetric weights of 8 and 4 bits")
    assert weights.data is not None and scales.data is not None
    if depth * encoding.bits % 8 or not np.all((scales.data > 0) & np.isfinite(scales.data)):
        raise Unsupported("XNNPACK needs rows of whole bytes, and positive scales")
    has_plain_blocks = (
        scales.dtype == np.float16 and depth // scales.shape[1] % _BLOCK_MULTIPLE == 0
    )
    if scales.shape[1] > 1 and not (encoding is Encoding.INT4 and has_plain_blocks):
        raise Unsupported(f"only 4-bit weights may have blocks, of {_BLOCK_MULTIPLE} or a multiple")
    matrix = out.narrow_matrix(encoding, depth, weights.data, scales.data)
    rows = out.reshape(data, (data.size // depth, depth))
    return out.op(
        "FULLY_CONNECTED",
        [rows, matrix, bias],
        REAL,
        (rows.shape[0], units),
        "FullyConnected",
        asymmetricQuantizeInputs=True,
    )


def _gather(out: Exporter, node: Node) -> Tensor:
    """Only the rows that are taken are widened, through a table of what each byte holds."""
    options, (indexes, weights, scales, zero_points) = (
        node.attributes_as(NarrowWeights),
        node.inputs,
    )
    encoding, depth, count = options.encoding, options.depth, indexes.size
    if encoding.is_float or depth * encoding.bits % 8:
        raise Unsupported("it takes only integer weights, in rows of whole bytes")

    def take(source: Tensor, rows: Tensor, *trailing: int) -> Tensor:
        return out.op("GATHER", [source, rows], source, (*rows.shape, *trailing), "Gather")

    assert weights.data is not None
    flat, every_byte = out.reshape(indexes, (count,)), np.arange(256, dtype=np.uint8)[:, None]
    stored = replace(weights, dtype=every_byte.dtype, data=weights.data.view(np.uint8))
    codes = out.op("CAST", [take(stored, flat, stored.shape[1])], ints(0), (count, stored.shape[1]))
    table = constant(unpack(encoding, depth, every_byte.view(encoding.dtype)), np.float32)
    blocks = scales.shape[1]
    real = out.reshape(take(table, codes, table.shape[1]), (count, blocks, depth // blocks))
    for name, each in (("SUB", zero_points), ("MUL", scales)):
        if each is not OMITTED:
            numbers = out.reshape(take(each, flat, blocks), (count, blocks, 1))
            real = out.op(name, [real, numbers], real, None, name.title())
    return real


TRANSLATORS: dict[str, Translator] = {
    "WEIGHT_ONLY_FULLY_CONNECTED": _fully_connected,
    "WEIGHT_ONLY_GATHER": _gather,
}
