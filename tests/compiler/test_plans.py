"""Placement, fallback, late shapes and requests."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nndriver
from nndriver.compiler.plans import MAX_PLANS
from nndriver.engine.device import LocalDevice
from tests.support.backends import Picky
from tests.support.models import (
    F32,
    I32,
    NONE,
    PER_CHANNEL,
    QU8,
    SAME,
    Builder,
    negation,
    noise,
    refused,
)


def two_branches():
    b = Builder()
    x = b.input([3])
    left, right = (b.op("RSQRT", b.op("NEG", x)) for _ in range(2))
    return b.model(b.op("ADD", left, right, NONE))


def test_refused_operations_fall_back_with_few_crossings():
    first, second = Picky(refuses={"RSQRT"}), Picky()
    prepared = LocalDevice({"first": first, "second": second}).prepare(two_branches())
    assert prepared.placement == ["first", "second", "first", "second", "first"]
    assert (first.compiled, second.compiled) == ([["NEG", "NEG"], ["ADD"]], [["RSQRT", "RSQRT"]])
    assert prepared.execute([np.float32([-1, -4, -16])])[0].tolist() == [2, 1, 0.5]


def test_compute_is_strict_and_a_refusal_has_its_reason():
    device = LocalDevice({"picky": Picky(refuses={"RSQRT"})})
    assert device.get_supported_operations(two_branches()) == [True, False, True, False, True]
    with refused(r"operation 1 \(RSQRT\).*picky: RSQRT is not to my taste", "GENERAL_FAILURE"):
        device.prepare(two_branches())


def test_an_operation_is_supported_only_with_its_activation_and_layout():
    for dimensions in ([1, 2, 2, 2], [0, 2, 2, 2]):
        b = Builder()
        model = b.model(b.op("MAX_POOL_2D", b.input(dimensions), SAME, 1, 1, 1, 1, 1, True))
        for op in ("CLAMP", "TRANSPOSE"):
            assert LocalDevice({"picky": Picky({op})}).get_supported_operations(model) == [False]


def test_failed_compilation_hands_over_and_warns():
    device = LocalDevice({"broken": Picky(fails=lambda graph: True), "sound": Picky()})
    with pytest.warns(nndriver.FallbackWarning, match="broken failed.*the compiler crashed"):
        assert device.prepare(two_branches()).placement == ["sound"] * 5


def test_failed_compilation_for_a_late_shape_hands_over():
    small_only = Picky(fails=lambda graph: graph.inputs[0].size > 2)
    prepared = LocalDevice({"small": small_only, "any": Picky()}).prepare(negation([0]))
    prepared.execute([np.float32([1])])
    assert prepared.placement == ["small"]
    with pytest.warns(nndriver.FallbackWarning):
        assert prepared.execute([np.float32([1, 2, 3])])[0].tolist() == [-1, -2, -3]
    assert prepared.placement == ["any"]


def test_failed_compilation_with_no_fallback_leaves_other_shapes_working():
    small_only = Picky(fails=lambda graph: graph.inputs[0].size > 2)
    prepared = LocalDevice({"small": small_only}).prepare(negation([0]))
    with refused("the compiler crashed", "GENERAL_FAILURE"):
        prepared.execute([np.float32([1, 2, 3])])
    assert prepared.execute([np.float32([1])])[0].tolist() == [-1]


def test_plans_are_reused_and_the_least_recent_is_dropped():
    backend = Picky()
    prepared = LocalDevice({"picky": backend}).prepare(negation([0]))

    def compiles(size):
        before = len(backend.compiled)
        assert prepared.execute([np.ones(size, np.float32)])[0].tolist() == [-1] * size
        return len(backend.compiled) > before

    assert all(compiles(size) for size in range(1, MAX_PLANS + 1))
    assert [compiles(size) for size in (1, 99, 1, 2)] == [False, True, False, True]


def test_parameters_that_arrive_as_inputs(device):
    b, x = Builder(), noise((2, 3))
    prepared = device.prepare(b.model(b.op("MEAN", b.input([2, 3]), b.input([1], I32), 0)))
    axes = np.zeros(1, np.int32)
    for axis in (0, 1, 0):
        axes[0] = axis
        np.testing.assert_allclose(prepared.execute([x, axes])[0], x.mean(axis), atol=1e-6)
    with refused(r"operation 0 \(MEAN\): axis 2 is out of range"):
        prepared.execute([x, np.int32([2])])


def test_a_shape_that_is_computed(device):
    b, x = Builder(), noise((12,))
    data, shape = b.op("NEG", b.input([12])), b.op("NEG", b.input([2], I32))
    prepared = device.prepare(b.model(b.op("NEG", b.op("RESHAPE", data, shape))))
    for rows in (3, 6):
        (output,) = prepared.execute([x, np.int32([-rows, 1])])
        np.testing.assert_array_equal(output, x.reshape(rows, -1))


def test_an_omitted_input(device):
    b, x = Builder(), noise((2, 3))
    prepared = device.prepare(b.model(b.op("TRANSPOSE", b.input([2, 3]), b.input([2], I32))))
    np.testing.assert_array_equal(prepared.execute([x, None])[0], x.T)
    with refused("its input is omitted"):
        prepared.execute([None, None])


def test_empty_tensors(device):
    b = Builder()
    empty = b.op("NEG", b.input([0, 2]))
    joined = b.op("CONCATENATION", empty, b.input([1, 2]), 0)
    prepared = device.prepare(b.model(empty, joined, b.op("PAD", empty, [[1, 0], [0, 0]])))
    outputs = prepared.execute([np.zeros((0, 2), np.float32), np.float32([[1, 2]])])
    assert outputs[0].shape == (0, 2)
    assert [each.tolist() for each in outputs[1:]] == [[[1, 2]], [[0, 0]]]


def test_outputs_belong_to_the_caller(device):
    b = Builder()
    view, constant = b.op("RESHAPE", b.input([2]), [2]), b.op("NEG", b.constant([5]))
    prepared, x = device.prepare(b.model(view, constant)), np.float32([1, 2])
    for _ in range(2):
        outputs = prepared.execute([x])
        assert [each.tolist() for each in outputs] == [[1, 2], [-5]]
        for output in outputs:
            output[:] = 0


def test_strided_and_big_endian_inputs(device):
    prepared, x = device.prepare(negation([3, 2])), noise((2, 3)).T
    for given in (x, x.astype(">f4")):
        np.testing.assert_array_equal(prepared.execute([given])[0], -x)


def test_many_threads_on_one_model(device):
    prepared = device.prepare(negation([0]))

    def check(turn):
        x = noise((1000 + turn % 2,), seed=turn)
        np.testing.assert_array_equal(prepared.execute([x])[0], -x)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, range(200)))


def test_unknown_backend():
    with refused("unknown backend 'cuda'; there are .*reference"):
        nndriver.open(["cuda"])


def test_closing_a_device_releases_its_models():
    with nndriver.open("reference") as device:
        prepared = device.prepare(negation())
    with refused("released"):
        prepared.execute([noise((4,))])
    with refused("closed", "DEVICE_UNAVAILABLE"):
        device.prepare(negation())


def test_quantized_weights_are_widened_without_a_kernel():
    b, backend = Builder(), Picky()
    stored = b.constant([[1, 2], [3, 4]], PER_CHANNEL, channel_quant={"scales": [0.5, 3]})
    real = b.op("DEQUANTIZE", stored, to=(F32,))
    shifted = b.op("DEQUANTIZE", b.constant([3], QU8, 0.25, 5), to=(F32,))
    total = b.op("ADD", b.op("ADD", b.input([2, 2]), real, NONE), shifted, NONE)
    (output,) = LocalDevice({"picky": backend}).prepare(b.model(total)).execute([noise((2, 2)) * 0])
    assert output.tolist() == [[0, 0.5], [8.5, 11.5]]
    assert backend.compiled == [["ADD", "ADD"]]


def test_inputs_and_outputs_keep_the_model_order(device):
    b = Builder()
    _, x, y = (b.input([1]) for _ in range(3))
    first, second = b.op("SUB", y, x, NONE), b.op("NEG", x)
    outputs = device.prepare(b.model(second, first)).execute([*np.float32([[9], [1], [4]])])
    assert [each.item() for each in outputs] == [-1, 3]


def test_both_of_numpys_names_for_int64(device):
    b = Builder(extended=True)
    prepared = device.prepare(b.model(b.op("NEG", b.input([2], "TENSOR_INT64"))))
    for dtype in (np.int64, np.longlong):
        assert prepared.execute([np.array([1, -2], dtype)])[0].tolist() == [-1, 2]
