"""Builtins that keep their inputs, and only turn options into parameters."""

from dataclasses import replace

import numpy as np

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.converters import retyping
from nndriver.formats.tflite.converters.registry import activation, converts, without_activation
from nndriver.formats.tflite.reader import NotModelled, integers
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.model.subgraph import bytes_of
from nndriver.model.types import Lifetime, OperandType
from nndriver.operators.declaration import F32, I32
from nndriver.operators.elementwise import COMPARISONS
from nndriver.operators.randomized import DENSE, SPARSE
from nndriver.operators.scattering import UNSORTED_SEGMENTS
from nndriver.operators.spectral import COMPLEX_PARTS

_SAME_NAME = (
    *COMPARISONS,
    *(
        "ABS",
        "CAST",
        "CEIL",
        "COS",
        "EXP",
        "FLOOR",
        "HARD_SWISH",
        "LOG",
        "LOGISTIC",
        "NEG",
        "ROUND",
    ),
    *("RELU", "RELU6", "RELU_0_TO_1", "RSQRT", "SIN", "SQRT", "SQUARE", "TANH"),
    *(
        "ADD_N",
        "FLOOR_DIV",
        "FLOOR_MOD",
        "MAXIMUM",
        "MINIMUM",
        "POW",
        "PRELU",
        "SQUARED_DIFFERENCE",
    ),
    *("LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR"),
    *("BROADCAST_TO", "EXPAND_DIMS", "FILL", "PAD", "RANK", "SHAPE", "TILE", "TRANSPOSE"),
    *("HASHTABLE_LOOKUP", "SLICE", "SPLIT_V"),
    "SPACE_TO_BATCH_ND",
    *("ATAN2", "SIGN", "ZEROS_LIKE", "RFFT2D", *COMPLEX_PARTS),
    *("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"),
    *("SCATTER_ND", "WHERE", *UNSORTED_SEGMENTS),
)
_RENAMED = {
    "ARG_MAX": "ARGMAX",
    "ARG_MIN": "ARGMIN",
    "RELU_N1_TO_1": "RELU1",
    "REVERSE_V2": "REVERSE",
    "SELECT": "SELECT_ROWS",
    "SELECT_V2": "SELECT",
}
_PROJECTIONS = {schema.LSHProjectionType.SPARSE: SPARSE, schema.LSHProjectionType.DENSE: DENSE}


def _with(source: SourceOperator, parameters: list[int], kind: str | None = None) -> None:
    source.emit(kind or source.name, source.inputs() + parameters)


@converts(*_SAME_NAME, *_RENAMED)
def _same_operands(source: SourceOperator) -> None:
    _with(source, [], _RENAMED.get(source.name))


@converts("ADD", "SUB", "MUL", "DIV")
def _arithmetic(source: SourceOperator) -> None:
    options, inputs = source.options(source.name.title()), source.inputs(2)
    # The HAL's DIV floors.
    truncates = source.name == "DIV" and source.operand(inputs[0]).type is I32
    kind = "TRUNCATE_DIV" if truncates else source.name
    source.emit(kind, inputs + source.builder.ints(activation(options)))


@converts("QUANTIZE")
def _quantize(source: SourceOperator) -> None:
    (data,), (result,) = source.inputs(1), source.outputs()
    given, wanted = source.operand(data), source.operand(result)
    if wanted.type is I32 and given.type.is_quantized and not given.channels:
        return retyping.requantize_to_int32(source, data, result)
    real = retyping.dequantized_int32(source, data) if given.type is I32 else data
    source.builder.emit("QUANTIZE", [real], [result])


@converts("ELU", "LEAKY_RELU")
def _with_alpha(source: SourceOperator) -> None:
    _with(
        source,
        source.builder.floats(1 if source.name == "ELU" else source.options("LeakyRelu").alpha),
    )


@converts("GELU")
def _gelu(source: SourceOperator) -> None:
    _with(source, source.builder.flags(source.options("Gelu").approximate))


@converts("MEAN")
def _mean(source: SourceOperator) -> None:
    _with(source, source.builder.ints(source.options("Reducer").keepDims))


@converts("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
def _reduction(source: SourceOperator) -> None:
    keeps = source.builder.flags(source.options("Reducer").keepDims)
    _with(source, keeps, "REDUCE_SUM" if source.name == "SUM" else None)


@converts("CUMSUM")
def _running_sum(source: SourceOperator) -> None:
    options = source.options("Cumsum")
    _with(source, source.builder.flags(options.exclusive, options.reverse))


@converts("SOFTMAX")
def _softmax(source: SourceOperator) -> None:
    (data,), builder, beta = source.inputs(1), source.builder, source.options("Softmax").beta
    if beta <= 0:  # The HAL's is positive.
        factors = [data, builder.constant(F32, beta)]
        data, beta = retyping.computed(builder, "MUL", factors + builder.ints(0), F32), 1
    source.emit("SOFTMAX", [data, *builder.floats(beta)])


@converts("LOG_SOFTMAX")
def _log_softmax(source: SourceOperator) -> None:
    (data,), (result,), builder = source.inputs(1), source.outputs(), source.builder
    parameters = builder.floats(1) + builder.ints(-1)
    if source.operand(data).default_shape:
        return builder.emit(source.name, [data, *parameters], [result])
    # A scalar becomes a row of one. LiteRT takes it too, but may crash on it.
    source.scope.file.runs_alike_in_litert = False
    row, logarithms = (builder.like(source.operand(each)) for each in (data, result))
    builder.emit("EXPAND_DIMS", [data, *builder.ints(0)], [row])
    builder.emit(source.name, [row, *parameters], [logarithms])
    builder.emit("SQUEEZE", [logarithms, builder.constant(I32, [0])], [result])


@converts("L2_NORMALIZATION")
def _l2_normalization(source: SourceOperator) -> None:
    without_activation(source.options("L2Norm"))
    _with(source, [])


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(source: SourceOperator) -> None:
    options, builder = source.options("LocalResponseNormalization"), source.builder
    _with(
        source,
        builder.ints(options.radius) + builder.floats(options.bias, options.alpha, options.beta),
    )


@converts("CONCATENATION")
def _concatenation(source: SourceOperator) -> None:
    options = source.options("Concatenation")
    without_activation(options)
    _with(source, source.builder.ints(options.axis))


@converts("PACK")
def _pack(source: SourceOperator) -> None:
    source.emit("PACK", source.builder.ints(source.options("Pack").axis) + source.inputs())


@converts("UNPACK")
def _unpack(source: SourceOperator) -> None:
    _with(source, source.builder.ints(source.options("Unpack").axis))


@converts("SPLIT")
def _split(source: SourceOperator) -> None:
    axis, data = source.inputs(2)
    source.emit("SPLIT", [data, axis, *source.builder.ints(source.options("Split").numSplits)])


@converts("RESHAPE")
def _reshape(source: SourceOperator) -> None:
    data, shape = source.inputs(2)
    given = source.operand(shape)
    # A computed shape is a vector, whatever the file says of it.
    if given.lifetime is Lifetime.NO_VALUE or (
        given.lifetime.is_constant and len(given.shape or ()) != 1
    ):
        extents = integers(source.options("Reshape").newShape)
        # Old converters wrote a scalar's shape as [0].
        shape = source.builder.constant(
            OperandType.TENSOR_INT32, () if extents == (0,) else extents
        )
    source.emit("RESHAPE", [data, shape])


@converts("SQUEEZE")
def _squeeze(source: SourceOperator) -> None:
    axes = integers(source.options("Squeeze").squeezeDims)
    _with(source, [source.builder.constant(OperandType.TENSOR_INT32, axes)])


@converts("STRIDED_SLICE")
def _strided_slice(source: SourceOperator) -> None:
    options, builder = source.options("StridedSlice"), source.builder
    masks = (options.beginMask, options.endMask, options.shrinkAxisMask)
    _with(
        source,
        builder.ints(*masks, options.ellipsisMask, options.newAxisMask)
        + builder.flags(options.offset),
    )


@converts("GATHER")
def _gather(source: SourceOperator) -> None:
    options, (data, indexes) = source.options("Gather"), source.inputs(2)
    axis, batch_axes = source.builder.ints(options.axis, options.batchDims)
    source.emit("GATHER", [data, axis, retyping.wide_indexes(source.builder, indexes), batch_axes])


@converts("GATHER_ND")
def _gather_nd(source: SourceOperator) -> None:
    data, indexes = source.inputs(2)
    source.emit("GATHER_ND", [data, retyping.wide_indexes(source.builder, indexes)])


@converts("EMBEDDING_LOOKUP")
def _lookup(source: SourceOperator) -> None:
    try:
        with source.builder.attempt():
            _with(source, [])
    except NotModelled:
        indexes = source.scope.read(source.input_tensors[0])
        source.emit(source.name, [indexes, retyping.float_weights(source, 1)])


@converts("TOPK_V2")
def _top(source: SourceOperator) -> None:
    (data, count), (values, indexes), builder = source.inputs(2), source.outputs(), source.builder
    inputs, wanted = [data, retyping.wide_indexes(builder, count)], source.operand(indexes)
    if wanted.type is not OperandType.TENSOR_INT16:
        return builder.emit("TOPK_V2", inputs, [values, indexes])
    wide = builder.like(replace(wanted, type=I32))
    builder.emit("TOPK_V2", inputs, [values, wide])
    builder.emit("CAST", [wide], [indexes])


@converts("LSH_PROJECTION")
def _lsh_projection(source: SourceOperator) -> None:
    kind = source.options("LSHProjection").type
    if kind not in _PROJECTIONS:
        raise NotModelled(f"it has the projection type {kind}")
    source.emit(source.name, source.inputs(3) + source.builder.ints(_PROJECTIONS[kind]))


@converts("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def _by_block_size(source: SourceOperator) -> None:
    _with(
        source, source.builder.ints(source.options(source.name.title().replace("_", "")).blockSize)
    )


@converts("BATCH_TO_SPACE_ND")
def _batch_to_space(source: SourceOperator) -> None:
    data, block, crops = source.inputs(3)
    source.emit("BATCH_TO_SPACE_ND", [data, block, *source.builder.flags(False), crops])


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(source: SourceOperator) -> None:
    options = source.options(source.name.title().replace("_", ""))
    _with(source, source.builder.flags(options.alignCorners, options.halfPixelCenters))


@converts("PADV2")
def _pad_with_value(source: SourceOperator) -> None:
    _with(source, [], "PAD_V2" if len(source.input_tensors) == 3 else "PAD")


@converts("MIRROR_PAD")
def _mirror_pad(source: SourceOperator) -> None:
    _with(source, source.builder.ints(source.options("MirrorPad").mode))


@converts("DENSIFY")
def _densify(source: SourceOperator) -> None:
    """Constants are already dense when they are read."""
    source.scope.operands[source.output_tensors[0]] = source.inputs(1)[0]


@converts("DEQUANTIZE")
def _dequantize(source: SourceOperator) -> None:
    (index,), (target,) = source.inputs(1), source.outputs()
    stored, result = source.operand(index), source.operand(target)
    halves = stored.lifetime.is_constant and stored.type is OperandType.TENSOR_FLOAT16
    if not halves or result.type is not OperandType.TENSOR_FLOAT32:
        source.builder.emit("DEQUANTIZE", [index], [target])
        return
    # Half-precision weights are a way of storing, not an operation of the model.
    source.scope.file.charge.add(2 * len(stored.data), "its weights in float32")
    data = bytes_of(stored.value().astype(np.float32))
    source.builder.operands[target] = replace(
        result, shape=stored.shape, lifetime=Lifetime.CONSTANT_COPY, data=data
    )


@converts("DYNAMIC_UPDATE_SLICE")
def _update_slice(source: SourceOperator) -> None:
    (operand, update, starts), builder = source.inputs(3), source.builder
    if (wide := source.operand(starts)).type is OperandType.TENSOR_INT64:
        # Starts are clamped anyway, so those past int32 may saturate.
        for name, bound in (("MAXIMUM", 0), ("MINIMUM", np.iinfo(np.int32).max)):
            inputs, starts = [starts, builder.constant(wide.type, [bound])], builder.like(wide)
            builder.emit(name, inputs, [starts])
        inputs, starts = [starts], builder.like(replace(wide, type=OperandType.TENSOR_INT32))
        builder.emit("CAST", inputs, [starts])
    source.emit(source.name, [operand, update, starts])
