"""Arrays in the memory that a device reads fastest."""

import numpy as np
import pytest

from nndriver_opencl.runtime.memory import is_pinned
from tests.support.models import negation, noise, refused


def test_it_is_an_input_like_any_other(device):
    array, values = device.host_array((3, 5), np.float32), noise((3, 5))
    assert array.dtype == np.float32
    assert not array.any()
    array[...] = values
    np.testing.assert_array_equal(device.prepare(negation([3, 5])).execute([array])[0], -values)


def test_opencl_uploads_straight_from_it(opencl):
    array = opencl.host_array((4, 6), "uint8")
    assert is_pinned(array)
    assert is_pinned(array[1:3])


@pytest.mark.parametrize(("shape", "dtype"), [((), "int32"), ((0, 2), "float32"), (3, object)])
def test_odd_arrays(opencl, shape, dtype):
    np.testing.assert_array_equal(
        opencl.host_array(shape, dtype), np.zeros(shape, dtype), strict=True
    )


@pytest.mark.parametrize(("shape", "dtype"), [((-1,), "int8"), ((2,), "word"), ((2**40,), "int8")])
def test_impossible_arrays(reference, shape, dtype):
    with refused("no such array|over the limit"):
        reference.host_array(shape, dtype)
