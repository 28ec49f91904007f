"""The newest version of each operator whose rules the importer knows, as of LiteRT 2.4."""

_BY_VERSION = {
    2: """COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG
        LOG_SOFTMAX RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE
        SQUEEZE SUM WHERE""",
    3: """ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN
        FLOOR_DIV GELU GREATER GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX
        REDUCE_MIN RELU RELU6 RNN RSQRT SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2
        UNIDIRECTIONAL_SEQUENCE_RNN""",
    4: """BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
        REVERSE_V2 SELECT SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM""",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}
_NEWEST = {name: version for version, names in _BY_VERSION.items() for name in names.split()}

NEWER = " version "
"""In the name of an operator that is newer than that, such as "ADD version 7"."""


def newest_version(name: str) -> int:
    return _NEWEST.get(name, 1)


def versioned_name(name: str, version: int) -> str:
    """A newer version may mean anything, so it gets a name that no converter or pattern matches."""
    return name if version <= newest_version(name) else f"{name}{NEWER}{version}"
