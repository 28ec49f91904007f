"""A front reads messages exactly as Protocol Buffers does, or leaves them to the worker."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from nndriver.server.frontends.fields import NotSplit, split_execute, split_infer
from nndriver.v1.driver_pb2 import ExecuteRequest, Tensor
from nndriver.v1.inference_pb2 import ModelInferRequest


def rejoined_execute(message):
    split = split_execute(message)
    request = ExecuteRequest.FromString(split.rest)
    for tensor, data in zip(request.inputs, split.tensors, strict=True):
        tensor.data = bytes(data)
    return request


def rejoined_infer(message):
    split = split_infer(message)
    request = ModelInferRequest.FromString(split.rest)
    request.id = split.id.decode()
    request.raw_input_contents.extend(map(bytes, split.tensors))
    return request


INPUTS = [Tensor(dtype="uint8", shape=[3], data=b"abc"), Tensor(omitted=True)]
CASES = [
    (rejoined_execute, ExecuteRequest(handle="h", inputs=INPUTS, timeout_ns=-1)),
    (rejoined_infer, ModelInferRequest(model_name="m", id="7", raw_input_contents=[b"ab", b""])),
]
DAMAGE = st.lists(
    st.tuples(st.integers(0, 50), st.integers(0, 2), st.binary(max_size=3)), max_size=3
)


def parsed(parse, message):
    try:
        return parse(message)
    except DecodeError:
        return None


@pytest.mark.parametrize(("rejoined", "whole"), CASES)
def test_a_plain_request_is_split(rejoined, whole):
    assert rejoined(whole.SerializeToString()) == whole


@pytest.mark.parametrize(("rejoined", "whole"), CASES)
@settings(max_examples=400, deadline=None)
@given(DAMAGE)
def test_a_damaged_request_means_the_same_as_without_a_front(rejoined, whole, damage):
    message = bytearray(whole.SerializeToString())
    for at, length, other in damage:
        message[at : at + length] = other
    try:
        result = parsed(rejoined, bytes(message))
    except NotSplit:
        return
    assert result == parsed(type(whole).FromString, bytes(message))
