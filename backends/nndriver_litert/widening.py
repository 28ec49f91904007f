"""Integer types that LiteRT's kernels lack are computed in a wider one, and cast back."""

from dataclasses import replace

import numpy as np

from nndriver.graph.ir import Node, Tensor
from nndriver_litert import elementwise
from nndriver_litert.exporter import Exporter, Translator

_TAKE_ANY_TYPE = ("CAST", "RESHAPE")


def _wide(node: Node, tensor: Tensor) -> Tensor:
    """The tensor itself, or one that holds the same stored values."""
    is_narrow = tensor.dtype.kind in "iu" and tensor.dtype.itemsize < 4
    dtype: type[np.integer]
    if tensor.dtype == np.uint32:
        dtype = np.int64
    elif (
        tensor.dtype == np.uint16
        # Arithmetic takes these for quantized numbers with a scale of 0, and may abort.
        or (is_narrow and tensor.quantization is None and node.op in elementwise.TRANSLATORS)
        or (tensor.dtype == np.bool_ and node.op == "TOP_INDEXES")
    ):
        dtype = np.int32
    else:
        return tensor
    data = None if tensor.data is None else tensor.data.astype(dtype)
    return replace(tensor, dtype=np.dtype(dtype), data=data)


def widened(translate: Translator) -> Translator:
    def translator(out: Exporter, node: Node) -> Tensor | list[Tensor]:
        if node.op in _TAKE_ANY_TYPE:
            return translate(out, node)
        inputs = tuple(
            wide
            if (wide := _wide(node, each)) is each or wide.data is not None
            else out.op("CAST", [each], wide)
            for each in node.inputs
        )
        outputs = tuple(_wide(node, each) for each in node.outputs)
        result = translate(out, replace(node, inputs=inputs, outputs=outputs))
        if outputs == node.outputs:
            return result
        assert isinstance(result, Tensor)
        return out.op("CAST", [result], node.output, result.shape)

    return translator
