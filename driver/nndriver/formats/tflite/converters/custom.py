"""Custom operators that many published models use."""

import struct
from dataclasses import replace

from flatbuffers import flexbuffers

from nndriver.errors import invalid
from nndriver.formats.tflite.converters.registry import converts
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.model.subgraph import Operand
from nndriver.model.types import Lifetime, OperandType

_REAL = Operand(OperandType.TENSOR_FLOAT32, None, Lifetime.TEMPORARY_VARIABLE)
_DETECTION_DEFAULTS = {"detections_per_class": 100, "use_regular_nms": False}
_DETECTION_COUNTS = (
    "max_detections",
    "max_classes_per_detection",
    "detections_per_class",
    "num_classes",
)
_DETECTION_REALS = (
    "nms_score_threshold",
    "nms_iou_threshold",
    "y_scale",
    "x_scale",
    "h_scale",
    "w_scale",
)


@converts("custom:Convolution2DTransposeBias")
def _transposed_convolution_with_bias(source: SourceOperator) -> None:
    """MediaPipe's operator. Its options are a C struct, and its padding codes are the HAL's."""
    window = struct.unpack_from("<3i", source.scope.file.custom_options(source.table))
    builder = source.builder
    shape = builder.omitted(OperandType.TENSOR_INT32)
    source.emit(
        "TRANSPOSE_CONV_2D",
        [*source.inputs(3), shape, *builder.ints(*window, 0), *builder.flags(False)],
    )


@converts("custom:TFLite_Detection_PostProcess")
def _detection(source: SourceOperator) -> None:
    builder, inputs = source.builder, source.inputs(3)
    for position, index in enumerate(inputs):
        if source.operand(index).type.is_quantized:
            inputs[position] = builder.like(_REAL)
            builder.emit("DEQUANTIZE", [index], [inputs[position]])
    options = _DETECTION_DEFAULTS | flexbuffers.Loads(
        source.scope.file.custom_options(source.table)
    )
    for name in {*_DETECTION_COUNTS, *_DETECTION_REALS} - options.keys():
        raise invalid(f"its option {name} is missing")
    inputs += builder.ints(*(options[name] for name in _DETECTION_COUNTS))
    inputs += builder.flags(options["use_regular_nms"])
    inputs += builder.floats(*(options[name] for name in _DETECTION_REALS))
    # The outputs are float32, whatever the file says.
    outputs = source.outputs()
    for index in outputs:
        builder.operands[index] = replace(
            source.operand(index), type=_REAL.type, scale=0.0, zero_point=0
        )
    builder.emit("TFLITE_DETECTION_POSTPROCESS", inputs, outputs)
