"""A composite becomes one operation only where its body computes that operation."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import nndriver
from nndriver.formats.tflite import schema
from tests.formats.tflite.test_narrow_weights import Form
from tests.support import transformers
from tests.support.litert import run_litert
from tests.support.models import assert_agree
from tests.support.nets import Net, built

SHAPE = (2, 4, 4, 6, 2, 4)  # Equal extents, so that only the names of axes tell them apart.


def composite(n, name, shapes, body, attributes, arguments=None):
    result = n.op("STABLEHLO_COMPOSITE", *(arguments or map(n.input, shapes)))
    operator = n.last
    index = n.subgraph(lambda inner: body(inner, *map(inner.input, shapes)))
    stored = attributes if isinstance(attributes, bytes) else flexbuffers.Dumps(attributes)
    operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    operator.builtinOptions2 = schema.StableHLOCompositeOptionsT(
        name=name, decompositionSubgraphIndex=index, compositeAttributes=list(stored)
    )
    return result


def norm(body=transformers.rms_norm, name="odml.rms_norm", attributes=None):
    stated = {"epsilon": 0.25} if attributes is None else attributes
    return lambda n: composite(n, name, [(1, 5, 5), (5,)], body, stated)


def attention(attributes, shape=SHAPE, mask=(2, 1, 4, 4), swaps=False, **options):
    def body(n, q, k, v, given=None):
        return transformers.attention(n, q, *((v, k) if swaps else (k, v)), given, shape, **options)

    shapes = transformers.attention_shapes(shape, mask)
    return lambda n: composite(n, "odml.scaled_dot_product_attention", shapes, body, attributes)


def one_plus_gain(n, x, gain):
    return transformers.rms_norm(n, x, n.binary("ADD", gain, 1.0))


def activated(n, x, gain):
    result = transformers.rms_norm(n, x, gain)
    n.last.builtinOptions.fusedActivationFunction = 1
    return result


def squared_again_and_again(n, x, gain):
    x = n.op("TANH", x)
    for _ in range(38):
        x = n.binary("MUL", x, x)
    return x


RECOGNIZED = {
    "norm": norm(),
    "attention": attention({"scale": 0.25}),
    "default scale": attention({}, mask=None, scale=0.5),
    "capped": attention({"scale": 0.3, "logit_cap": 0.7}, mask=(1, 6, 1, 4), scale=0.3, cap=0.7),
    "one step": attention({"scale": 0.25}, (1, 1, 7, 3, 3, 4), (1, 1, 1, 7)),
    "one group": attention({"scale": 0.25}, (1, 2, 7, 3, 1, 4), (1, 1, 2, 7)),
}
INLINED = {
    "another name": norm(name="odml.other"),
    "another epsilon": norm(attributes={"epsilon": 0.5}),
    "damaged attributes": norm(attributes=b"\xff\x24\x01"),
    "one plus gain": norm(one_plus_gain),
    "another axis": norm(lambda n, x, gain: transformers.rms_norm(n, x, gain, axes=1)),
    "an activation": norm(activated),
    "a huge formula": norm(squared_again_and_again),
    "another scale": attention({"scale": 0.3}),
    "an unstated cap": attention({"scale": 0.25}, cap=2.0),
    "a cap that is only stated": attention({"scale": 0.25, "logit_cap": 2.0}),
    "heads grouped otherwise": attention({"scale": 0.25}, interleaves=False),
    "keys for values": attention({"scale": 0.25}, swaps=True),
    "a temperature": attention({"scale": 0.25}, beta=0.5),
}


@pytest.mark.parametrize("name", RECOGNIZED | INLINED)
def test_the_body_decides(reference, name):
    content, inputs = built((RECOGNIZED | INLINED)[name])
    model = nndriver.Model.from_tflite(content)
    types = [operation.type for operation in model.main.operations]
    assert (types in (["RMS_NORM"], ["ATTENTION"])) == (name in RECOGNIZED)
    assert_agree(reference.prepare(model).execute(inputs), run_litert(content, inputs))


def test_bodies_that_differ_in_one_constant_are_told_apart(reference):
    def other(n, x, gain):
        return transformers.rms_norm(n, x, gain, epsilon=4.0)

    content, inputs = built(lambda n: [norm()(n), norm(other)(n), norm()(n)])
    model = nndriver.Model.from_tflite(content)
    assert [each.type for each in model.main.operations].count("RMS_NORM") == 2
    assert_agree(reference.prepare(model).execute(inputs), run_litert(content, inputs))


def test_weights_stay_narrow_through_a_composite_that_is_inlined(reference):
    def body(n, x, weights):
        return n.op("FULLY_CONNECTED", x, weights, None, table="FullyConnected")

    net = Net()
    x, (weights, real) = net.input((2, 64)), Form("INT4", "block").write(net)
    result = composite(net, "odml.other", [(2, 64), (6, 64)], body, {}, [x, weights])
    model = nndriver.Model.from_tflite(net.to_bytes(result))
    assert model.main.operations[0].type == "WEIGHT_ONLY_FULLY_CONNECTED"
    assert_agree(reference.prepare(model).execute(net.arrays), [np.float32(net.arrays[0] @ real.T)])


def test_at_other_shapes_the_body_itself_runs(reference):
    """Averaging over an axis of 1 as well is an RMS norm only while that axis is 1."""
    content, _ = built(norm(lambda n, x, gain: transformers.rms_norm(n, x, gain, axes=[0, 2])))
    assert len(nndriver.Model.from_tflite(content).main.operations) == 1
    net = Net()
    x, gain = net.input((3, 5, 5)), net.input((5,))
    expected = run_litert(
        net.to_bytes(transformers.rms_norm(net, x, gain, axes=[0, 2])), net.arrays
    )
    model = nndriver.Model.from_tflite(content, input_shapes=[np.shape(x) for x in net.arrays])
    assert_agree(reference.prepare(model).execute(net.arrays), expected)
