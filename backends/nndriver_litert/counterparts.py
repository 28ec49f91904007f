"""Nodes that come from one of LiteRT's builtins, and go back to it."""

import math

import numpy as np

from nndriver.formats.tflite import schema
from nndriver.graph.builder import constant
from nndriver.graph.ir import Node, Quantization, Tensor
from nndriver.operators.attributes import (
    Axis,
    Extents,
    Overlaps,
    QuantizedRecurrence,
    RunningSum,
    Slice,
    SlidingFold,
)
from nndriver.operators.quantized_recurrent import SEQUENCE, by_name
from nndriver.operators.scattering import UNSORTED_SEGMENTS
from nndriver.operators.spectral import COMPLEX_PARTS
from nndriver_litert.exporter import Exporter, Translator, Unsupported, ints
from nndriver_litert.movement import sliced

_MAX_WINDOW_RANK = 6


def _with(out: Exporter, node: Node, *parameters: Tensor) -> Tensor:
    return out.op(node.op, [*node.inputs, *parameters], node.output)


def _transform(out: Exporter, node: Node) -> Tensor:
    data, (height, width) = node.inputs[0], node.attributes_as(Extents).values
    if width > 1:
        return _with(out, node, ints((height, width)))
    # LiteRT gets this length wrong. The first bin of the column beside zeros is the same.
    rows = out.reshape(data, (math.prod(data.shape[:-2]), *data.shape[-2:]))
    count, samples, _ = rows.shape
    column = sliced(out, rows, Slice((0, 0, 0), (1, 1, 1), (count, samples, 1)))
    pairs = out.op(node.op, [column, ints((height, 2))], node.output, (count, height, 2))
    bits = out.op("BITCAST", [pairs], constant(0, np.int64), pairs.shape)  # It slices no complex.
    first = sliced(out, bits, Slice((0, 0, 0), (1, 1, 1), (count, height, 1)))
    return out.op("BITCAST", [out.reshape(first, node.output.shape)], node.output)


def _running_sum(out: Exporter, node: Node) -> Tensor:
    options = node.attributes_as(RunningSum)
    flags = {"exclusive": options.exclusive, "reverse": options.reverse}
    return out.op(node.op, [*node.inputs, ints(options.axis)], node.output, None, "Cumsum", **flags)


def _one_hot(out: Exporter, node: Node) -> Tensor:
    (indexes, *values), axis = node.inputs, node.attributes_as(Axis).axis
    inputs = [indexes, ints(node.output.shape[axis]), *values]
    return out.op(node.op, inputs, node.output, None, "OneHot", axis=axis)


def _fold_windows(out: Exporter, node: Node) -> Tensor:
    options, data = node.attributes_as(SlidingFold), node.inputs[0]
    if len(data.shape) > _MAX_WINDOW_RANK:
        raise Unsupported(f"LiteRT's windows have at most {_MAX_WINDOW_RANK} axes")
    window = (constant(x, np.int64) for x in (options.sizes, options.strides, options.dilations))
    function = getattr(schema.ReduceWindowFunction, options.fold)
    inputs = [*node.inputs, *window]
    return out.op(node.op, inputs, node.output, None, "ReduceWindow", reduceFunction=function)


def _suppress(out: Exporter, node: Node) -> list[Tensor]:
    options, count = node.attributes_as(Overlaps), len(node.outputs)
    reals = (options.overlap_threshold, options.score_threshold, options.sigma)[:count]
    inputs = [*node.inputs, ints(node.outputs[0].size), *(constant(x, np.float32) for x in reals)]
    return out.op_with_outputs(f"{node.op}_V{count + 2}", inputs, node.outputs)


def _lstm(out: Exporter, node: Node) -> list[Tensor]:
    tensors, options = by_name(node.op, node.inputs), node.attributes_as(QuantizedRecurrence)
    source, (batch, width) = tensors["input"], tensors["hidden"].shape
    steps = node.outputs[0].size // (batch * width)
    outer = (steps, batch) if options.time_major else (batch, steps)
    tensors["input"] = out.reshape(source, (*outer, source.shape[-1]))
    tensors |= {name: out.variable(tensors[name]) for name in ("hidden", "cell")}
    gates = [Quantization((scale or 1.0,)) for scale in options.gate_scales]
    hidden = Quantization((options.hidden_scale,), options.hidden_zero_point)
    sequence = out.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [*tensors.values()],
        node.outputs[0],
        (*outer, width),
        "UnidirectionalSequenceLSTM",
        fusedActivationFunction=schema.ActivationFunctionType.TANH,
        cellClip=options.cell_clip,
        projClip=options.projection_clip,
        timeMajor=options.time_major,
    )
    out.set_intermediates([Tensor(source.dtype, (0,), each) for each in (*gates, hidden)])

    # A delegate may reorder operators, so whatever reads a state must depend on the layer's output.
    first = sliced(out, sequence, Slice((0, 0, 0), (1, 1, 1), (1, 1, 1)))
    is_done = out.op("CAST", [out.reshape(first, (1, 1))], constant([[True]], bool))
    hidden_state, cell = (
        out.op("SELECT_V2", [is_done, tensors[name], tensors[name]], like)
        for name, like in zip(("hidden", "cell"), node.outputs[1:], strict=True)
    )
    return [sequence, hidden_state, cell]


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(("ATAN2", "SIGN", "SEGMENT_SUM", "WHERE", "ZEROS_LIKE", *COMPLEX_PARTS), _with),
    **dict.fromkeys(UNSORTED_SEGMENTS, lambda out, n: _with(out, n, ints(n.output.shape[0]))),
    "SCATTER_ND": lambda out, node: _with(out, node, ints(node.output.shape)),
    "RFFT2D": _transform,
    **dict.fromkeys(("STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT"), _with),
    "REDUCE_WINDOW": _fold_windows,
    "CUMSUM": _running_sum,
    "ONE_HOT": _one_hot,
    "NON_MAX_SUPPRESSION": _suppress,
    SEQUENCE: _lstm,
}
