"""Where we do not follow LiteRT's reference kernel, why, and what judges us there instead."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.differential import other_judges as judges
from tests.differential.graphs import FLOAT, INT64, SUB_BYTE_BITS


@dataclass(frozen=True)
class Departure:
    reason: str
    operators: list[str]
    """Empty for any."""
    applies: Callable
    judge: Callable

    def covers(self, step):
        return (not self.operators or step.name in self.operators) and self.applies(step)


DEPARTURES = []
LAYERS = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL"
COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
LSTMS = "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM"
EXTREMES = """MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN MAX_POOL_2D REDUCE_WINDOW STABLEHLO_MAXIMUM
    STABLEHLO_MINIMUM STABLEHLO_REDUCE_WINDOW STABLEHLO_SCATTER"""


def departs(operators, judge):
    """Lists a test of where an exception applies. Its docstring is the reason."""

    def register(applies):
        DEPARTURES.append(Departure(applies.__doc__, operators.split(), applies, judge))
        return applies

    return register


def _weights(step):
    return step.inputs[1].kind


def _has(step, test):
    return any(x.kind.dtype.kind in "fc" and test(x.value).any() for x in step.given)


# Our own choices, which docs/numerics.md describes.


@departs(LAYERS, judges.in_float)
def is_hybrid(step):
    """LiteRT rounds float data to 8 bits beside narrow weights, and we do not."""
    is_narrow = any(each.kind.scales or each.kind.type == "FLOAT16" for each in step.given)
    return step.outputs[0].kind == FLOAT and is_narrow


@departs(EXTREMES, judges.where_finite)
def meets_nan(step):
    """LiteRT drops a NaN or not by its position, and we pass it on."""
    return _has(step, np.isnan)


@departs("ARG_MAX ARG_MIN TOPK_V2", judges.unjudged)
def sorts_nan(step):
    """LiteRT places a NaN by its position, and we let it win."""
    return _has(step, np.isnan)


@departs("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", judges.unjudged)
def has_equal_scores(step):
    """LiteRT orders equal scores as its heap happens to, and we take the earlier box."""
    scores = step.inputs[1].value
    return len(np.unique(scores)) < scores.size or np.isnan(scores).any()


@departs("CAST", judges.without_nan)
def casts_nan(step):
    """LiteRT casts a NaN to the largest integer, and we to 0."""
    return _has(step, np.isnan)


@departs("QUANTIZE", judges.by_formula(lambda x: x))
def quantizes_past_int32(step):
    """LiteRT casts a NaN or a huge value to int32, which is undefined."""
    kind = step.outputs[0].kind
    return not np.all(np.abs(step.inputs[0].real() / kind.scale) + abs(kind.zero_point) < 2**30)


@departs("TRANSPOSE_CONV CONV_3D_TRANSPOSE", judges.where_finite)
def spreads_nan(step):
    """We pad the filter with zeros, through which a NaN or an infinity reaches further."""
    return _has(step, lambda x: ~np.isfinite(x))


# LiteRT's arithmetic is wrong.


@departs("", judges.unclamped)
def overflows(step):
    """LiteRT clamps an infinite result to the largest finite number."""
    result = step.outputs[0].value
    is_float = len(step.outputs) == 1 and result.dtype.kind == "f" and step.given[0].value.size
    return is_float and np.any(np.abs(result) == np.finfo(result.dtype).max)


@departs("LOCAL_RESPONSE_NORMALIZATION", judges.numpy_local_response)
def normalizes(step):
    """The reference kernel leaves out the last neighbour."""
    return True


@departs("MAXIMUM MINIMUM SELECT SELECT_V2 CONCATENATION", judges.in_float)
def has_unequal_scales(step):
    """LiteRT copies stored values between unequal scales."""
    return len({each.kind for each in step.given + step.outputs if each.kind.scales}) > 1


@departs(COMPARISONS, judges.by_element(judges.in_float))
def compares_coarsely(step):
    """LiteRT compares quantized values to 1/256, and overflows from a scale of 1."""
    first, second = step.inputs
    is_close = first.kind.scales and np.any(np.abs(first.real() - second.real()) <= 2 / 256)
    return is_close or max(first.kind.scale, second.kind.scale) >= 1


@departs(f"MUL {COMPARISONS}", judges.in_int32)
def has_no_scale(step):
    """LiteRT takes plain 8- and 16-bit integers for quantized ones with a scale of 0."""
    kind = step.inputs[0].kind
    return kind.type in ("INT8", "UINT8", "INT16") and not kind.scales


@departs("SUM FULLY_CONNECTED BATCH_MATMUL", judges.sum_of_nothing)
def sums_nothing(step):
    """LiteRT's sum of nothing is a stored 0, whatever the zero point and the bias."""
    return not step.inputs[0].value.size


@departs(COMPARISONS, judges.in_float)
def compares_stored_values(step):
    """LiteRT ignores the scales of int16 operands."""
    return step.inputs[0].kind.type == "INT16" and has_unequal_scales(step)


@departs("MUL", judges.in_int32)
def has_negative_bound(step):
    """For uint32, LiteRT's lower bound of -1 wraps."""
    return step.outputs[0].kind.type == "UINT32" and step.options["fusedActivationFunction"] == 2


@departs("PRELU", judges.in_float)
def has_wide_slopes(step):
    """LiteRT reads int16 slopes as int8."""
    return _weights(step).type == "INT16"


@departs("DIV", judges.by_element(judges.in_float))
def shifts_too_far(step):
    """LiteRT's shift is out of range for a quotient under one step, or over 2^14 steps."""
    (first, second), scale = step.inputs, step.outputs[0].kind.scale
    with np.errstate(all="ignore"):
        steps = np.abs(first.real() / second.real() / scale)
    return scale and np.any((steps < 1) | (steps > 2**14))


@departs("EXP LOG RSQRT GELU", judges.by_element(judges.exact_function))
def has_steep_chord(step):
    """LiteRT's int16 table wraps where the function rises by half the range in 128 inputs."""
    (data,), result = step.inputs, step.outputs[0].kind
    if data.kind.type != "INT16" or not result.scales:
        return False
    chords = 128 * data.kind.scale * np.arange(-3, 4)
    with np.errstate(all="ignore"):
        near = judges.function_of(step)(data.real()[..., None] + chords) / result.scale
        return not np.all(np.abs(np.diff(near)) < 2**14)


@departs("POW", judges.wrapped_power)
def overflows_int32(step):
    """LiteRT casts a power past int32 from a float, which is undefined. We wrap."""
    with np.errstate(all="ignore"):
        size = np.abs(np.power(*(each.real() for each in step.inputs)))
    return step.outputs[0].kind.type == "INT32" and np.any(size >= 2**31)


@departs("LOG_SOFTMAX", judges.in_float)
def cuts_off(step):
    """LiteRT's cut-off for the lowest result is early, and overflows at a scale under 2^-13."""
    (result,), scale = step.outputs, step.inputs[0].kind.scale
    return scale and np.any(result.value == result.kind.limits[0])


@departs("SUM MEAN ABS LEAKY_RELU RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1", judges.in_float)
def has_huge_result(step):
    """LiteRT's rescaled result wraps from 2^31 steps on."""
    scale = step.outputs[0].kind.scale
    return scale and np.abs(step.inputs[0].real()).sum() >= 2**29 * scale


@departs("ADD SUB", judges.in_float)
def has_tiny_output_scale(step):
    """LiteRT's last multiplier must be under 1, which an output's scale this small breaks."""
    kind = step.outputs[0].kind
    room = 2**14 if kind.type == "INT16" else 2**19
    return kind.scales and max(each.kind.scale for each in step.inputs) >= room * kind.scale


@departs("SOFTMAX", judges.with_positive_beta)
def has_negative_beta(step):
    """With a negative beta, LiteRT's powers overflow."""
    return step.options["beta"] < 0 and step.outputs[0].kind == FLOAT


@departs("SOFTMAX", judges.in_float)
def has_own_output_scale(step):
    """The reference kernel assumes the usual output scale."""
    kind = step.outputs[0].kind
    return kind.type == "UINT8" and (kind.scale, kind.zero_point) != (1 / 256, 0)


@departs(LAYERS, judges.in_float)
def has_asymmetric_weights(step):
    """LiteRT ignores the zero point of signed weights."""
    return _weights(step).dtype == np.int8 and _weights(step).zero_point


@departs("RFFT2D RESIZE_BILINEAR", judges.where_both_finite)
def transforms_nan(step):
    """Which outputs an infinity or a NaN reaches depends on which terms have a weight of 0."""
    return spreads_nan(step)


@departs("RFFT2D", judges.by_formula(judges.column_spectrum))
def transforms_one_column(step):
    """With a second length of 1, LiteRT transforms nothing and makes up imaginary parts."""
    return step.inputs[1].value[1] == 1


@departs("MUL", judges.by_element(judges.in_float))
def has_huge_product(step):
    """LiteRT's rescaled product wraps from 2^31 steps on."""
    (first, second), scale = step.inputs, step.outputs[0].kind.scale
    return scale and np.any(np.abs(first.real() * second.real()) >= 2**30 * scale)


@departs(LAYERS, judges.in_float)
def has_huge_multiplier(step):
    """LiteRT's rescaled sum wraps from 2^31 steps on."""
    data, result = step.inputs[2 * (step.name == "TRANSPOSE_CONV")], step.outputs[0].kind
    most = np.abs(data.real()).max(initial=0) * np.abs(step.inputs[1].real()).sum()
    return result.scales and most + np.abs(step.given[-1].real()).sum() >= 2**29 * result.scale


@departs(LSTMS, judges.unjudged)
def has_no_activation(step):
    """With no activation, LiteRT's output is made from scratch memory, and not from the cell."""
    return step.options["fusedActivationFunction"] == 0 and step.outputs[0].kind == FLOAT


@departs("BIDIRECTIONAL_SEQUENCE_LSTM", judges.in_the_other_layout)
def merges_batches(step):
    """Batch-major, LiteRT misplaces the merged outputs of all items but the first."""
    return step.options["mergeOutputs"] and not step.options["timeMajor"]


@departs("BIDIRECTIONAL_SEQUENCE_RNN", judges.in_the_other_layout)
def ignores_second_input(step):
    """Batch-major, LiteRT's backward layer reads the first input in place of the second."""
    return not step.options["timeMajor"] and step.inputs[9] and not step.inputs[10]


@departs("BIDIRECTIONAL_SEQUENCE_RNN", judges.unjudged)
def repeats_the_sequence(step):
    """LiteRT's hybrid kernel repeats a time-major sequence, and mixes up its inputs and sums."""
    options = step.options
    is_odd = options["timeMajor"] or options["asymmetricQuantizeInputs"] or step.inputs[9]
    return is_hybrid(step) and is_odd


# LiteRT misreads an operand, or leaves its output unwritten.


@departs("RESHAPE TRANSPOSE SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", judges.with_int32_parameters)
def has_wide_parameters(step):
    """LiteRT reads int64 parameters as int32, or ignores them."""
    return any(each.kind == INT64 for each in step.inputs[1:])


@departs("EMBEDDING_LOOKUP", judges.in_float)
def looks_up_odd_rows(step):
    """LiteRT misreads uint4 and float16 tables, and rows that start inside a byte."""
    table = step.inputs[1]
    bits = SUB_BYTE_BITS.get(table.kind.type, 8)
    return table.kind.type in ("UINT4", "FLOAT16") or table.value[:1].size * bits % 8


@departs("DEPTHWISE_CONV_2D", judges.in_float)
def has_packed_weights(step):
    """LiteRT does not unpack int4 weights for int16 data."""
    return (step.inputs[0].kind.type, _weights(step).type) == ("INT16", "INT4")


@departs("SELECT SELECT_V2", judges.by_formula(np.where))
def selects_one_element(step):
    """For one element, LiteRT keeps whatever shape the file states."""
    return all(each.value.size == 1 for each in step.given)


@departs("STRIDED_SLICE", judges.numpy_slice)
def slices_by_offset(step):
    """With an offset, LiteRT sizes the output by `end` alone, though it copies another amount."""
    return step.options["offset"]


@departs("STRIDED_SLICE", judges.numpy_slice)
def shrinks_backwards(step):
    """LiteRT leaves the output unwritten if a shrunk axis has a negative stride."""
    strides = enumerate(step.inputs[3].value)
    return any(stride < 0 and step.options["shrinkAxisMask"] >> at & 1 for at, stride in strides)


@departs("STRIDED_SLICE", judges.numpy_slice)
def has_empty_ellipsis(step):
    """LiteRT gives an axis to an ellipsis that stands for none."""
    masks = step.options["ellipsisMask"] | step.options["newAxisMask"]
    plain = step.inputs[1].value.size - masks.bit_count()
    return step.options["ellipsisMask"] and plain == step.inputs[0].rank
