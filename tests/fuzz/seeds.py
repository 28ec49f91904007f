"""The valid models that are mutated, each with inputs that it runs on."""

import json
import struct
from functools import cache, partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

import nndriver
from benchmarks.graph_shapes import as_operation_list
from nndriver.formats.tflite import schema
from nndriver.formats.tflite.writer import TfliteWriter
from tests.backends.litert.test_promises import CALLS, late_model, rows_of
from tests.formats.tflite import stateful
from tests.formats.tflite.cases import CASES
from tests.formats.tflite.integer_lstms import integer_lstm
from tests.hal.cases import counting
from tests.operators import test_detection as detection
from tests.operators import test_quantized_lstm as quantized_lstm
from tests.operators import test_regions as regions
from tests.operators.single import FLOAT as REAL
from tests.operators.single import INT, Given, single
from tests.support.models import QU8, noise
from tests.support.nets import BOOL, FLOAT, INT8, INT16, INT32, INT64, built

DEMO = Path(nndriver.__file__).parent / "demo"


def sparse_weights(n, shape=(4, 6)):
    weights, vectors = n.tensor(shape, data=np.arange(1, 4)), schema.SparseIndexVector
    rows = schema.DimensionMetadataT(
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=vectors.Int32Vector,
        arraySegments=schema.Int32VectorT([0, 2] + [3] * (shape[0] - 1)),
        arrayIndicesType=vectors.Uint8Vector,
        arrayIndices=schema.Uint8VectorT([0, 2, 1]),
    )
    n.writer.subgraph.tensors[weights].sparsity = schema.SparsityParametersT(
        traversalOrder=[0, 1], dimMetadata=[schema.DimensionMetadataT(denseSize=shape[0]), rows]
    )
    return n.binary("MUL", n.input((1,)), n.op("DENSIFY", weights))


def _four_bit_weights(n):
    weights = n.tensor((3, 6), (np.int8, 0.1, 0), data=noise((9,), np.int8))
    n.writer.subgraph.tensors[weights].type = schema.TensorType.INT4
    return n.op("FULLY_CONNECTED", n.input((2, 6), INT8), weights, None, table="FullyConnected")


def _free_batch(n):
    x = n.input((-1, 2, 3))
    shape = n.op("SHAPE", x, to=INT32, table="Shape", outType=2)
    batch = n.op("STRIDED_SLICE", shape, [0], [1], [1], table="StridedSlice", shrinkAxisMask=1)
    return n.op("NEG", n.op("RESHAPE", x, n.op("PACK", batch, 6, table="Pack", valuesCount=2)))


def _box_selection(n):
    tensors = n.input((1, 9, 4)), n.input((1, 9, 4)), np.abs(noise((9, 4))) * 0.1 + 0.4
    outputs = n.op("custom:TFLite_Detection_PostProcess", *tensors, count=4)
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    options |= {f"{name}_scale": 5.0 for name in "yxhw"}
    n.last.customOptions = list(flexbuffers.Dumps(options))
    return outputs


def _transposed_with_bias(n):
    x = n.input((1, 4, 5, 3))
    output = n.op("custom:Convolution2DTransposeBias", x, *n.weights(x, (2, 2, 2, 3)))
    n.last.customOptions = list(struct.pack("<3i", 1, 2, 2))
    n.writer.subgraph.tensors[output].shape = [1, 8, 10, 2]
    return output


def _spectrum(n):
    summed = n.op("CUMSUM", n.op("NEG", n.input((4, 8))), 1, table="Cumsum")
    spectrum = n.op("RFFT2D", summed, [4, 8], to=(np.complex64, 0, 0))
    magnitude = n.op("COMPLEX_ABS", spectrum, to=FLOAT)
    found = n.op("WHERE", n.op("GREATER", magnitude, 5.0, to=BOOL), to=INT64)
    return n.op("SQRT", n.op("GATHER_ND", magnitude, found))


def opaque_chain(n):
    """How many distinct values there are depends on the data."""
    diagonal = n.op("MATRIX_DIAG", n.opaque_round(n.op("NEG", n.input((4, 8)))))
    distinct, _ = n.op("UNIQUE", n.op("RESHAPE", diagonal, [-1]), to=[FLOAT, INT32], table="Unique")
    return n.op("SQRT", n.op("ABS", distinct))


def whole_loop(n):
    """Counts up to its input. The constant string keeps the file from being taken apart."""

    def arguments(inner):
        return inner.input((1,)), inner.input((1,))

    def body(inner):
        count, end = arguments(inner)
        return [inner.binary("ADD", count, [1.0]), end]

    word = n.tensor((1,), (np.object_, 0, 0))
    n.writer.subgraph.tensors[word].buffer = len(n.writer.root.buffers)
    n.writer.root.buffers.append(schema.BufferT(data=list(struct.pack("<3i", 1, 12, 15) + b"cat")))
    condition = n.subgraph(lambda inner: inner.op("LESS", *arguments(inner), to=BOOL))
    options = {"condSubgraphIndex": condition, "bodySubgraphIndex": n.subgraph(body)}
    end = n.input((1,), values=[3])
    return [n.op("WHILE", [0.0], end, to=[FLOAT] * 2, table="While", **options)[0], word]


def _plain_branch(n):
    x = n.input((2,))
    then, otherwise = (
        n.subgraph(lambda inner, name=name: inner.op(name, inner.input((2,))))
        for name in ("NEG", "ABS")
    )
    options = {"thenSubgraphIndex": then, "elseSubgraphIndex": otherwise}
    return n.op("IF", n.input((1,), BOOL), x, to=FLOAT, table="If", **options)


def _indexes(n, *values):
    return n.input(np.shape(values), INT32, values)


RARE = {
    "sparse": sparse_weights,
    "four bits": _four_bit_weights,
    "free batch": _free_batch,
    "box selection": _box_selection,
    "transposed with bias": _transposed_with_bias,
    "spectrum": _spectrum,
    "opaque chain": opaque_chain,
    "integer lstm": integer_lstm,
    "whole loop": whole_loop,
    "plain branch": _plain_branch,
    "two signatures": stateful.two_signatures,
    "opaque lstm": stateful.opaque_lstm,
    "int16": lambda n: n.op("EXP", n.input((2, 5), INT16)),
    "range": lambda n: n.op("RANGE", 0, n.input((), INT32, 5), 1),
    "one hot": lambda n: n.op("ONE_HOT", _indexes(n, 0, 2), 3, 1.0, 0.0, to=FLOAT, table="OneHot"),
    "scatter": lambda n: n.op("SCATTER_ND", _indexes(n, [0], [2]), n.input((2,)), [4], to=FLOAT),
    "segments": lambda n: n.op("SEGMENT_SUM", n.input((3, 2)), _indexes(n, 0, 0, 1)),
    "update": lambda n: n.op(
        "DYNAMIC_UPDATE_SLICE", n.input((4, 3)), n.input((1, 3)), _indexes(n, 1, 0)
    ),
}
FILES = {**CASES, **stateful.STATEFUL, **RARE}
FAMILIES = [[*CASES], [*CASES], [*stateful.STATEFUL], [*RARE], ["digits"]]


@cache
def tflite(name):
    if name == "digits":
        content = (DEMO / "digits.tflite").read_bytes()
        main = nndriver.Model.from_tflite(content).main
        inputs = (main.operands[index] for index in main.inputs)
        return content, [noise(each.default_shape, each.type.dtype) for each in inputs]
    return built(FILES[name])


@cache
def with_stated_shapes(name):
    """As a converter writes it. The tests' own files leave computed shapes out."""
    content, inputs = tflite(name)
    root = schema.ModelT.InitFromPackedBuf(content, 0)
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    try:
        interpreter.allocate_tensors()
    except RuntimeError:
        return content, inputs
    details = {each["index"]: each["shape"] for each in interpreter.get_tensor_details()}
    for index, tensor in enumerate(root.subgraphs[0].tensors):
        tensor.shape = details.get(index, tensor.shape)
    return packed(root), inputs


def packed(root):
    writer = TfliteWriter()
    writer.root = root
    return writer.to_bytes()


def _one(name, *operands, to=(REAL,)):
    return lambda: single(name, *operands, to=to)


def _document(make):
    return lambda: (nndriver.Model.from_dict(make()), [])


_IMAGE, _BOX, _ROW = Given(regions.RAMP), Given([[0, 0, 3, 2]]), Given([[1, 2]])
_FILTER, _BIAS = Given(noise((2, 2, 2, 1))), Given([0, 1])
_HAL = {
    "demo": _document(lambda: json.loads((DEMO / "negated_rsqrt.json").read_text())),
    "counting": _document(lambda: counting(dict)),
    "align": _one(*regions.align(_IMAGE, _BOX, [1])),
    "pool": _one(*regions.pool(_IMAGE, _BOX, [1])),
    "transform": _one(*regions.transform(_BOX, Given([[0] * 4]), [0], Given([[5, 5]]))),
    "keypoint": _one(regions.KEYPOINT, Given(noise((1, 4, 4, 2))), _BOX, False, to=[REAL] * 2),
    "suppression": _one(*detection.suppression([[0.8, 0.9, 0.25]]), to=detection.SELECTED),
    "proposals": _one(*detection.proposals(), to=[REAL, REAL, INT]),
    "postprocessing": _one(*detection.postprocessing(), to=detection.SELECTED),
    "quantized lstm": quantized_lstm.EVERYTHING.model,
    "hash": _one("LSH_PROJECTION", _ROW, Given([[1, 2]], (QU8, 1.0)), None, 2, to=[INT]),
    "draw": _one("RANDOM_MULTINOMIAL", _ROW, 5, Given([1, 2], INT), to=[INT]),
    "shuffle": _one("CHANNEL_SHUFFLE", _IMAGE, 2, -2),
    "normalization": _one("INSTANCE_NORMALIZATION", _IMAGE, 2.0, 1.0, 16.0, False),
    "padded": _one("CONV_2D", _IMAGE, _FILTER, _BIAS, 1, 0, 2, 1, 1, 2, 0, False, 1, 2),
    "grouped": _one("GROUPED_CONV_2D", _IMAGE, _FILTER, _BIAS, 1, 1, 1, 1, 0, False),
    "transposed": _one("TRANSPOSE_CONV_2D", _IMAGE, _FILTER, _BIAS, 0, 1, 0, 1, 2, 2, 0, False),
    "scaled": _one("RESIZE_NEAREST_NEIGHBOR", _IMAGE, 1.5, 0.5, False),
    "pooled": _one("AVERAGE_POOL_2D", _IMAGE, 1, 1, 1, 1, 2, 2, 3, 3, 0),
}
_LATE = {
    f"late {number} {name}": partial(late_model, name, arguments, rows_of(name)[0])
    for number, (name, *arguments) in enumerate(CALLS)
}
LIST_FAMILIES = [[*CASES], [*stateful.STATEFUL, *RARE], [*_HAL], [*_LATE]]


@cache
def operation_list(name):
    if name in FILES:
        content, inputs = tflite(name)
        return as_operation_list(nndriver.Model.from_tflite(content)), inputs
    model, inputs = (_HAL | _LATE)[name]()
    return model.source, inputs
