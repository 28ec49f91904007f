"""Reads a worker's RelayedResult, and lays its response out around the tensors in the pool."""

import numpy as np

from nndriver.model.types import Array
from nndriver.server.calls.inference.outputs import Answer
from nndriver.server.frontends.fields import Part, delimited, infer_response
from nndriver.server.frontends.shared_memory.front_slot import REFUSALS
from nndriver.transport import wire
from nndriver.transport.memory import regions
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.inference_pb2 import ModelInferResponse
from nndriver.v1.local_pb2 import RelayedResult

# Each function also gives how many bytes of the pool the outputs take.


def execute_parts(result: RelayedResult, pool: Array, offset: int) -> tuple[list[Part], int]:
    """Joined, they are the serialized ExecuteResponse."""
    response, size = pb.ExecuteResponse.FromString(_response_of(result)), 0
    parts: list[Part] = []
    for tensor in response.outputs:
        data: list[Part] = []
        if tensor.HasField("place"):
            start, length = tensor.place.offset, wire.view_placed_tensor(tensor, pool).nbytes
            data = delimited(pb.Tensor.DATA_FIELD_NUMBER, [pool[start : start + length].data])
            size += length
            tensor.ClearField("place")
        parts += delimited(response.OUTPUTS_FIELD_NUMBER, [tensor.SerializeToString(), *data])
    response.ClearField("outputs")
    return [*parts, response.SerializeToString()], size


def infer_parts(result: RelayedResult, pool: Array, offset: int) -> tuple[list[Part], int]:
    """Joined, they are the serialized ModelInferResponse, without its id."""
    response = _response_of(result)
    outputs, end = regions(pool, result.output_sizes, offset)
    return infer_response(response, outputs), end - offset


def infer_answer(result: RelayedResult, pool: Array, offset: int) -> tuple[Answer, int]:
    """As `InferenceService.infer` gives it, but the outputs may be views of the pool."""
    response = ModelInferResponse.FromString(_response_of(result))
    outputs, end = regions(pool, result.output_sizes, offset)
    outputs += [np.frombuffer(each, np.uint8) for each in response.raw_output_contents]
    response.ClearField("raw_output_contents")
    return (response.SerializeToString(), outputs), end - offset


def _response_of(result: RelayedResult) -> bytes:
    if refusal := REFUSALS.get(result.refusal):
        raise refusal(result.failure.message)
    if result.HasField("failure"):
        raise wire.decode_failure(result.failure)
    return result.response
