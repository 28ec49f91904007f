"""The .tflite format as it is found, and operators that the driver does not model."""

import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from flatbuffers import flexbuffers

import nndriver
from nndriver.formats.tflite import schema
from tests.fuzz.seeds import opaque_chain
from tests.support.litert import run_litert
from tests.support.models import assert_agree, noise, refused
from tests.support.nets import FLOAT, INT8, INT16, INT32, Net, built, check_against_litert
from tests.support.service import running_service


@pytest.fixture(params=["reference", "opencl"])
def with_fallback(request):
    request.getfixturevalue(request.param)
    return nndriver.open([request.param, "litert"])


def test_half_precision_weights_are_folded(device):
    def build(n):
        weights = n.op("DEQUANTIZE", n.constant(noise((3,)), (np.float16, 0, 0)), to=FLOAT)
        return n.binary("MUL", n.input((3,)), weights)

    assert len(check_against_litert(device, build)[0].placement) == 1


def test_outputs_that_are_inputs_constants_or_repeated(device):
    def build(n):
        x = n.input((3,))
        negated = n.op("NEG", x)
        return [negated, x, n.constant(noise((2,))), negated]

    check_against_litert(device, build)


def test_block_sparse_weights(reference):
    def level(**fields):
        return schema.DimensionMetadataT(**fields)

    def build(n):
        weights = n.tensor((4, 6), data=np.arange(1, 13))
        n.writer.subgraph.tensors[weights].sparsity = schema.SparsityParametersT(
            traversalOrder=[0, 1, 2, 3],
            blockMap=[0, 1],
            dimMetadata=[
                level(denseSize=2),
                level(
                    format=schema.DimensionType.SPARSE_CSR,
                    arraySegmentsType=schema.SparseIndexVector.Int32Vector,
                    arraySegments=schema.Int32VectorT([0, 2, 3]),
                    arrayIndicesType=schema.SparseIndexVector.Uint8Vector,
                    arrayIndices=schema.Uint8VectorT([0, 2, 1]),
                ),
                level(denseSize=2),
                level(denseSize=2),
            ],
        )
        return n.binary("MUL", n.input((4, 6), values=np.ones(24)), n.op("DENSIFY", weights))

    (dense,) = check_against_litert(reference, build)[1]
    assert dense[1].tolist() == [3, 4, 0, 0, 7, 8]


def test_four_bit_weights(device):
    def build(n):
        weights = n.tensor((3, 6), (np.int8, 0.1, 0), data=noise((9,), np.int8))
        n.writer.subgraph.tensors[weights].type = schema.TensorType.INT4
        return n.op("FULLY_CONNECTED", n.input((2, 6), INT8), weights, None, table="FullyConnected")

    check_against_litert(device, build)


def test_buffers_after_the_flatbuffer_and_old_opcodes(reference):
    net = Net()
    net.end_subgraph(net.binary("SUB", net.input((2,), values=[5, 7]), [0.0, 0.0]))
    net.writer.root.operatorCodes[0].builtinCode = 0
    buffer = net.writer.root.buffers[1]
    buffer.data, buffer.offset, buffer.size = None, 4096, 8
    content = net.writer.to_bytes().ljust(4096, b"\0") + struct.pack("<2f", 1, 2)
    prepared = reference.prepare(nndriver.Model.from_tflite(content))
    assert prepared.execute(net.arrays)[0].tolist() == [4, 5]
    with refused("truncated"):
        nndriver.Model.from_tflite(content[:-1])


def test_shapes_computed_from_a_free_batch_cost_no_kernel(device):
    def build(n):
        x = n.input((-1, 2, 3))
        shape = n.op("SHAPE", x, to=INT32, table="Shape", outType=2)
        batch = n.op("STRIDED_SLICE", shape, [0], [1], [1], table="StridedSlice", shrinkAxisMask=1)
        return n.op("NEG", n.op("RESHAPE", x, n.op("PACK", batch, 6, table="Pack", valuesCount=2)))

    prepared = device.prepare(nndriver.Model.from_tflite(built(build)[0]))
    for batch in (1, 4, 1):
        x = noise((batch, 2, 3))
        (output,), timing = prepared.execute_timed([x], kernels=True)
        np.testing.assert_array_equal(output, -x.reshape(batch, 6))
        assert {position for each in timing.kernels for position in each.operations} <= {3, 4}


@pytest.mark.parametrize(("padding", "size"), [(1, 2), (1, 3), (2, 3)])
def test_mediapipes_transposed_convolution(device, padding, size):
    def build(n):
        x = n.input((1, 4, 5, 3))
        output = n.op("custom:Convolution2DTransposeBias", x, *n.weights(x, (2, size, size, 3)))
        n.last.customOptions = list(struct.pack("<3i", padding, 2, 2))
        spare = 0 if padding == 1 else size - 2
        n.writer.subgraph.tensors[output].shape = [1, 8 + spare, 10 + spare, 2]
        return output

    content, inputs = built(build)
    outputs = device.prepare(nndriver.Model.from_tflite(content)).execute(inputs)
    assert_agree(outputs, run_litert(content, inputs, OpResolverType.AUTO))


def box_selection(per_class, classes_per_box):
    def build(n):
        anchors = np.abs(noise((60, 4))) * 0.1 + 0.4
        tensors = n.input((1, 60, 4)), n.input((1, 60, 4)), anchors
        outputs = n.op("custom:TFLite_Detection_PostProcess", *tensors, count=4)
        options = {
            **{"max_detections": 6, "max_classes_per_detection": classes_per_box, "num_classes": 3},
            **{"use_regular_nms": per_class, "nms_score_threshold": 0.1, "nms_iou_threshold": 0.5},
            **{"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0},
        }
        n.last.customOptions = list(flexbuffers.Dumps(options))
        return outputs

    return build


@pytest.mark.parametrize(("per_class", "classes_per_box"), [(False, 1), (False, 2), (True, 1)])
@pytest.mark.parametrize("backend", ["reference", "litert"])
def test_box_selection(request, backend, per_class, classes_per_box):
    build = box_selection(per_class, classes_per_box)
    assert check_against_litert(request.getfixturevalue(backend), build)[1][3].item() == 6


@pytest.mark.parametrize("options", [(False, 1), (False, 2), (False, 5), (True, 1), (True, 2)])
def test_slots_without_a_box_show_nothing_of_an_earlier_run(reference, options):
    content, (boxes, scores) = built(box_selection(*options))
    model, few = nndriver.Model.from_tflite(content), np.zeros_like(scores)
    few[0, 7] = 0.2, 0.9, 0.5, 0.3
    prepared = nndriver.open(["litert"]).prepare(model)
    assert prepared.execute([boxes, scores])[3].item() == 6
    outputs, expected = (
        prepared.execute([boxes, few]),
        reference.prepare(model).execute([boxes, few]),
    )
    assert not outputs[0][0, -1].any()
    assert_agree(outputs, expected)


def test_opaque_operators_run_on_litert_between_the_others(with_fallback):
    prepared, _ = check_against_litert(with_fallback, opaque_chain)
    assert [name == "litert" for name in prepared.placement] == [0, 1, 1, 0, 1, 0, 0]


@pytest.mark.parametrize("stated", [[4, 8], [], [9]])
def test_what_follows_an_opaque_operator_is_not_judged_by_a_stale_shape(litert, stated):
    def build(n):
        rounded = n.opaque_round(n.input((4, 8)))
        n.writer.subgraph.tensors[rounded].shape = stated
        return [n.op("NEG", rounded), n.opaque_round(rounded)]

    check_against_litert(litert, build)


def test_a_type_that_the_driver_lacks_makes_the_operator_opaque(with_fallback, reference):
    def build(n):
        return n.op("REDUCE_PROD", n.input((2, 2), INT16), [1], table="Reducer")

    assert check_against_litert(with_fallback, build)[0].placement == ["litert"]
    with refused("needs the litert backend: it does not take", "GENERAL_FAILURE"):
        reference.prepare(nndriver.Model.from_tflite(built(build)[0]))


def test_strings_and_hash_tables_over_grpc():
    string, resource = (np.object_, 0, 0), (np.int32, 0, 0)

    def table(n):
        handle = n.op("HASHTABLE", to=resource, table="Hashtable", keyDtype=5, valueDtype=4)
        n.writer.subgraph.tensors[handle].type = schema.TensorType.RESOURCE
        return handle

    def fill(n):
        keys = n.tensor((2,), string)
        packed = struct.pack("<4i", 2, 16, 19, 23) + b"catdog\0"
        n.writer.subgraph.tensors[keys].buffer = len(n.writer.root.buffers)
        n.writer.root.buffers.append(schema.BufferT(data=list(packed)))
        n.op("HASHTABLE_IMPORT", table(n), keys, n.constant([7, 9], (np.int64, 0, 0)), count=0)
        return []

    net = Net()
    net.op("CALL_ONCE", to=[], table="CallOnce", initSubgraphIndex=net.subgraph(fill))
    net.inputs.append(words := net.tensor((3,), string))
    missing = net.constant([-1], (np.int64, 0, 0))
    content = net.to_bytes(
        [net.op("HASHTABLE_FIND", table(net), words, missing, to=net.kinds[missing]), words]
    )
    with running_service("-c", "reference,litert") as (address, _):
        prepared = nndriver.connect(address, timeout=60).prepare(
            nndriver.Model.from_tflite(content)
        )
        numbers, echoed = prepared.execute([["cat", "dog", "émeu"]])
    assert numbers.tolist() == [7, -1, -1]
    assert echoed.tolist() == [b"cat", b"dog", "émeu".encode()]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FlexErf", "FlexErf needs TensorFlow's Flex delegate"),
        ("edgetpu-custom-op", "compiled for an Edge TPU"),
        ("Mystery", "no kernel for a custom operator among: Mystery"),
    ],
)
def test_an_operation_that_nobody_can_run_is_named(name, message):
    content, _ = built(lambda n: n.op(f"custom:{name}", n.op("NEG", n.input((3,)))))
    device, model = nndriver.open("litert,reference"), nndriver.Model.from_tflite(content)
    assert device.get_supported_operations(model) == [True, False]
    with refused(f"operation 1 .*{message}", "GENERAL_FAILURE"):
        device.prepare(model)


def test_every_truncation_is_refused(reference):
    content, _ = built(lambda n: n.conv(n.input((1, 3, 3, 1)), (2, 1, 1, 1)))
    for length in range(0, len(content) - 32, 7):
        with refused("not a .tflite|truncated"):
            reference.prepare(nndriver.Model.from_tflite(content[:length]))


@pytest.mark.parametrize(
    ("name", "constants", "bad"),
    [("GATHER", [noise((3, 2))], 3), ("GATHER", [noise((3, 2))], -1), ("FLOOR_DIV", [[7]], 0)],
)
def test_an_illegal_value_fails_only_that_run(device, name, constants, bad):
    content, inputs = built(lambda n: n.op(name, *constants, n.input((2,), INT32, [1, 2])))
    prepared = device.prepare(nndriver.Model.from_tflite(content))
    with refused("(?i)out of (range|bounds)|zero|by 0|positive"):
        prepared.execute([np.int32([1, bad])])
    assert_agree(prepared.execute(inputs), run_litert(content, inputs))
