"""Reads the C structs in which LiteRT keeps a builtin's options: see its `builtin_op_data.h`.

LiteRT only appends to a struct, and then raises the operator's version. Each layout here is the
part that version 2.14 has too, so that no byte is read past a struct's end.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.reader import NotModelled

TYPE_NAMES = {
    1: "FLOAT32",
    2: "INT32",
    3: "UINT8",
    4: "INT64",
    6: "BOOL",
    7: "INT16",
    8: "COMPLEX64",
    9: "INT8",
    10: "FLOAT16",
    11: "FLOAT64",
    13: "UINT64",
    16: "UINT32",
    17: "UINT16",
    18: "INT4",
    19: "BFLOAT16",
    20: "INT2",
    21: "UINT4",
}
"""The schema's name for each TfLiteType whose tensors are plain arrays of numbers."""

_MOST_EXTENTS = 8


@dataclass(frozen=True)
class _Kind:
    """A member's type: its format for `struct`, and how its values become the schema's."""

    code: str
    convert: Callable[..., Any] = lambda value: value


def _enum(name: str, members: dict[int, str]) -> _Kind:
    def convert(value: int) -> Any:
        if value not in members:
            raise NotModelled(f"it has the {name} {value}")
        return getattr(getattr(schema, name), members[value])

    return _Kind("i", convert)


def _counted(*values: int) -> list[int]:
    *extents, count = values
    if not 0 <= count <= len(extents):
        raise NotModelled(f"it has {count} extents")
    return extents[:count]


_ACTIVATIONS = dict(enumerate(("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")))
_INT, _FLOAT, _BOOL = _Kind("i"), _Kind("f"), _Kind("?")
_EXTENTS = _Kind(f"{_MOST_EXTENTS + 1}i", _counted)
_TYPE = _enum("TensorType", TYPE_NAMES)

_ACTIVATION = {"fusedActivationFunction": _enum("ActivationFunctionType", _ACTIVATIONS)}
_WINDOW = {"padding": _enum("Padding", {1: "SAME", 2: "VALID"}), "strideW": _INT, "strideH": _INT}
_DILATION = {"dilationWFactor": _INT, "dilationHFactor": _INT}
_VOLUME = {**_WINDOW, "strideD": _INT, **_DILATION, "dilationDFactor": _INT, **_ACTIVATION}
_ASYMMETRIC = {"asymmetricQuantizeInputs": _BOOL}
_LSTM = {**_ACTIVATION, "cellClip": _FLOAT, "projClip": _FLOAT}
_RESIZE = {"alignCorners": _BOOL, "halfPixelCenters": _BOOL}
_KERNEL = _enum("LSTMKernelType", {0: "FULL", 1: "BASIC"})
_WEIGHTS_FORMAT = _enum("FullyConnectedOptionsWeightsFormat", {0: "DEFAULT"})


class Layout:
    """A struct's members in order, by their names in the schema's `<table>Options`."""

    def __init__(self, table: str, newest_version: int, **members: _Kind) -> None:
        self.table, self.newest_version, self.members = table, newest_version, members
        self.size = struct.calcsize("".join(each.code for each in members.values()))

    def read(self, data: bytes) -> dict[str, Any]:
        if len(data) != self.size:
            raise NotModelled(f"its options have {len(data)} bytes, and not {self.size}")
        options, codes = {}, ""
        for name, kind in self.members.items():
            codes += kind.code
            offset = struct.calcsize(codes) - struct.calcsize(kind.code)
            options[name] = kind.convert(*struct.unpack_from(kind.code, data, offset))
        return options


def _pool(newest_version: int) -> Layout:
    members = {**_WINDOW, "filterWidth": _INT, "filterHeight": _INT, **_ACTIVATION}
    return Layout("Pool2D", newest_version, **members)


def _reducer(newest_version: int) -> Layout:
    return Layout("Reducer", newest_version, keepDims=_BOOL)


LAYOUTS = {
    "ADD": Layout("Add", 6, **_ACTIVATION, potScaleInt16=_BOOL),
    "ARG_MAX": Layout("ArgMax", 3, outputType=_TYPE),
    "ARG_MIN": Layout("ArgMin", 3, outputType=_TYPE),
    "AVERAGE_POOL_2D": _pool(3),
    "BATCH_MATMUL": Layout("BatchMatMul", 4, adjX=_BOOL, adjY=_BOOL, **_ASYMMETRIC),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Layout(
        "BidirectionalSequenceLSTM", 3, **_LSTM, mergeOutputs=_BOOL, timeMajor=_BOOL, **_ASYMMETRIC
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": Layout(
        "BidirectionalSequenceRNN",
        3,
        timeMajor=_BOOL,
        **_ACTIVATION,
        mergeOutputs=_BOOL,
        **_ASYMMETRIC,
    ),
    "CAST": Layout("Cast", 9),  # Its kernel goes by the tensors' types.
    "CONCATENATION": Layout("Concatenation", 7, axis=_INT, **_ACTIVATION),
    "CONV_2D": Layout("Conv2D", 8, **_WINDOW, **_ACTIVATION, **_DILATION),
    "CONV_3D": Layout("Conv3D", 1, **_VOLUME),
    "CONV_3D_TRANSPOSE": Layout("Conv3D", 1, **_VOLUME),
    "CUMSUM": Layout("Cumsum", 1, exclusive=_BOOL, reverse=_BOOL),
    "DEPTH_TO_SPACE": Layout("DepthToSpace", 2, blockSize=_INT),
    "DEPTHWISE_CONV_2D": Layout(
        "DepthwiseConv2D", 7, **_WINDOW, depthMultiplier=_INT, **_ACTIVATION, **_DILATION
    ),
    "DIV": Layout("Div", 2, **_ACTIVATION),
    "FULLY_CONNECTED": Layout(
        "FullyConnected",
        14,
        **_ACTIVATION,
        weightsFormat=_WEIGHTS_FORMAT,
        keepNumDims=_BOOL,
        **_ASYMMETRIC,
    ),
    "GATHER": Layout("Gather", 8, axis=_INT, batchDims=_INT),
    "GELU": Layout("Gelu", 3, approximate=_BOOL),
    "L2_NORMALIZATION": Layout("L2Norm", 2, **_ACTIVATION),
    "L2_POOL_2D": _pool(1),
    "LEAKY_RELU": Layout("LeakyRelu", 2, alpha=_FLOAT),
    "LOCAL_RESPONSE_NORMALIZATION": Layout(
        "LocalResponseNormalization", 1, radius=_INT, bias=_FLOAT, alpha=_FLOAT, beta=_FLOAT
    ),
    "LSH_PROJECTION": Layout(
        "LSHProjection", 1, type=_enum("LSHProjectionType", {1: "SPARSE", 2: "DENSE"})
    ),
    "LSTM": Layout("LSTM", 4, **_LSTM, kernelType=_KERNEL, **_ASYMMETRIC),
    "MAX_POOL_2D": _pool(3),
    "MEAN": _reducer(3),
    "MIRROR_PAD": Layout(
        "MirrorPad", 3, mode=_enum("MirrorPadMode", {1: "REFLECT", 2: "SYMMETRIC"})
    ),
    "MUL": Layout("Mul", 8, **_ACTIVATION),
    "ONE_HOT": Layout("OneHot", 1, axis=_INT),
    "PACK": Layout("Pack", 5, valuesCount=_INT, axis=_INT),
    "REDUCE_ALL": _reducer(1),
    "REDUCE_ANY": _reducer(1),
    "REDUCE_MAX": _reducer(3),
    "REDUCE_MIN": _reducer(3),
    "REDUCE_PROD": _reducer(2),
    "RESHAPE": Layout("Reshape", 1, newShape=_EXTENTS),
    "RESIZE_BILINEAR": Layout("ResizeBilinear", 4, **_RESIZE),
    "RESIZE_NEAREST_NEIGHBOR": Layout("ResizeNearestNeighbor", 4, **_RESIZE),
    "RNN": Layout("RNN", 3, **_ACTIVATION, **_ASYMMETRIC),
    "SHAPE": Layout("Shape", 1, outType=_TYPE),
    "SOFTMAX": Layout("Softmax", 4, beta=_FLOAT),
    "SPACE_TO_DEPTH": Layout("SpaceToDepth", 2, blockSize=_INT),
    "SPLIT": Layout("Split", 5, numSplits=_INT),
    "SPLIT_V": Layout("SplitV", 3, numSplits=_INT),
    "SQUEEZE": Layout("Squeeze", 2, squeezeDims=_EXTENTS),
    "STRIDED_SLICE": Layout(
        "StridedSlice",
        8,
        beginMask=_INT,
        endMask=_INT,
        ellipsisMask=_INT,
        newAxisMask=_INT,
        shrinkAxisMask=_INT,
        offset=_BOOL,
    ),
    "SUB": Layout("Sub", 5, **_ACTIVATION, potScaleInt16=_BOOL),
    "SUM": _reducer(2),
    "SVDF": Layout("SVDF", 4, rank=_INT, **_ACTIVATION, **_ASYMMETRIC),
    "TRANSPOSE_CONV": Layout("TransposeConv", 5, **_WINDOW, **_ACTIVATION),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Layout(
        "UnidirectionalSequenceLSTM",
        4,
        **_LSTM,
        timeMajor=_BOOL,
        **_ASYMMETRIC,
        diagonalRecurrentTensors=_BOOL,
    ),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Layout(
        "SequenceRNN", 3, timeMajor=_BOOL, **_ACTIVATION, **_ASYMMETRIC
    ),
    "UNPACK": Layout("Unpack", 6, num=_INT, axis=_INT),
}


def sizes_by_code() -> list[int]:
    sizes = {getattr(schema.BuiltinOperator, name): each.size for name, each in LAYOUTS.items()}
    return [sizes.get(code, 0) for code in range(max(sizes) + 1)]


def read_options(name: str, version: int, data: bytes | None) -> tuple[str | None, dict[str, Any]]:
    """The schema's options table and its fields. `data` is None where LiteRT keeps no struct."""
    if (layout := LAYOUTS.get(name)) is None:
        if data is not None:
            raise NotModelled("the layout of its options is not known")
        return None, {}
    if version > layout.newest_version:
        raise NotModelled(f"the layout of its options is not known for version {version}")
    return layout.table, layout.read(data or b"")
