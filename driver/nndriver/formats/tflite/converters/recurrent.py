"""Recurrent builtins. They update variable tensors in place; here those become outputs."""

from typing import Any

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.converters.registry import converts
from nndriver.formats.tflite.reader import NotModelled, integers
from nndriver.formats.tflite.scope import SourceOperator
from nndriver.operators.quantized_recurrent import SEQUENCE


def _states(source: SourceOperator, *positions: int) -> list[int]:
    return [source.scope.next_value(source.input_tensors[position]) for position in positions]


def _lstm_options(source: SourceOperator, options: Any) -> list[int]:
    builder = source.builder
    return builder.ints(options.fusedActivationFunction) + builder.floats(
        options.cellClip, options.projClip
    )


def _emit(source: SourceOperator, options: Any, inputs: list[int], outputs: list[int]) -> None:
    asymmetric = source.builder.flags(options.asymmetricQuantizeInputs)
    source.builder.emit(source.name, inputs + asymmetric, outputs)


def _is_integer(source: SourceOperator) -> bool:
    first = (source.scope.tensor(index) for index in source.input_tensors[:1])
    return any(source.scope.file.computed(each).type.is_quantized for each in first)


def _integer_lstm(source: SourceOperator, options: Any, time_major: bool) -> None:
    """Five intermediate tensors carry the scales of the gates and of the hidden values."""
    scope, builder, tensors = source.scope, source.builder, source.inputs(24)
    intermediates = integers(source.table.intermediates)
    if len(intermediates) != 5:
        raise NotModelled(f"it has {len(intermediates)} intermediate tensors, and not 5")
    *gates, hidden = (scope.file.computed(scope.tensor(index)) for index in intermediates)
    peephole, projection = (source.operand(tensors[position]).shape for position in (11, 16))
    if peephole and projection and len(set(projection)) > 1:
        raise NotModelled("LiteRT misreads peepholes beside a projection to another width")
    parameters = [
        *builder.floats(options.cellClip, options.projClip, *(each.scale for each in gates)),
        *builder.ints(hidden.zero_point),
        *builder.floats(hidden.scale),
        *builder.flags(time_major),
    ]
    builder.emit(SEQUENCE, tensors + parameters, source.outputs() + _states(source, 18, 19))


@converts("LSTM")
def _lstm(source: SourceOperator) -> None:
    options = source.options("LSTM")
    if options.kernelType != schema.LSTMKernelType.FULL:
        raise NotModelled("it is the basic LSTM kernel")
    if _is_integer(source):
        return _integer_lstm(source, options, time_major=False)
    tensors, outputs = source.inputs(24), source.outputs()
    scratch = source.builder.like(source.operand(outputs[0]))
    inputs = tensors[:20] + _lstm_options(source, options) + tensors[20:]
    _emit(source, options, inputs, [scratch, *_states(source, 18, 19), *outputs])


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _sequence_lstm(source: SourceOperator) -> None:
    options = source.options("UnidirectionalSequenceLSTM")
    if options.diagonalRecurrentTensors:
        raise NotModelled("its recurrent weights are diagonal")
    if _is_integer(source):
        return _integer_lstm(source, options, options.timeMajor)
    tensors = source.inputs(24)
    parameters = _lstm_options(source, options) + source.builder.flags(options.timeMajor)
    _emit(
        source,
        options,
        tensors[:20] + parameters + tensors[20:],
        source.outputs() + _states(source, 18, 19),
    )


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(source: SourceOperator) -> None:
    options, builder = source.options("BidirectionalSequenceLSTM"), source.builder
    inputs = [
        *source.inputs(48),
        *_lstm_options(source, options),
        *builder.flags(options.mergeOutputs, options.timeMajor),
        *(builder.omitted() for _ in range(8)),  # The HAL's layer normalization.
    ]
    _emit(source, options, inputs, source.outputs() + _states(source, 35, 36, 37, 38))


@converts("RNN")
def _rnn(source: SourceOperator) -> None:
    options = source.options("RNN")
    inputs = source.inputs(5) + source.builder.ints(options.fusedActivationFunction)
    _emit(source, options, inputs, _states(source, 4) + source.outputs())


@converts("UNIDIRECTIONAL_SEQUENCE_RNN")
def _sequence_rnn(source: SourceOperator) -> None:
    options = source.options("SequenceRNN")
    inputs = source.inputs(5) + source.builder.ints(
        options.fusedActivationFunction, options.timeMajor
    )
    _emit(source, options, inputs, source.outputs() + _states(source, 4))


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional_rnn(source: SourceOperator) -> None:
    options, builder = source.options("BidirectionalSequenceRNN"), source.builder
    inputs = source.inputs(12) + builder.ints(options.fusedActivationFunction)
    inputs += builder.flags(options.timeMajor, options.mergeOutputs)
    _emit(source, options, inputs, source.outputs() + _states(source, 4, 8))


@converts("SVDF")
def _svdf(source: SourceOperator) -> None:
    options = source.options("SVDF")
    inputs = source.inputs(5) + source.builder.ints(options.rank, options.fusedActivationFunction)
    _emit(source, options, inputs, _states(source, 4) + source.outputs())
