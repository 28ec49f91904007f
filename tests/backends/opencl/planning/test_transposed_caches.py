"""A decoder whose keys lie head by head, and whose values lie with their positions last."""

import numpy as np
import pytest

import nndriver
from nndriver.backend import residency
from nndriver.engine.device import LocalDevice
from nndriver_opencl.planning.schedule import schedule
from tests.backends.opencl.planning.test_transformers import GPU
from tests.engine.test_step_batches import Crowd
from tests.support.backends import Picky
from tests.support.decoders import sign
from tests.support.models import noise
from tests.support.nets import FLOAT, INT32, built
from tests.support.transformers import stacked_attention

SPAN, HEADS, DEPTH = 10, 6, 8


@pytest.fixture(autouse=True)
def caches_are_large(monkeypatch):
    monkeypatch.setattr(residency, "DEVICE_VARIABLE_BYTES", 64)


def decoder(groups, joins_masks):
    def step(n):
        x, position = n.input((1, HEADS, 1, DEPTH)), n.input((1,), INT32)
        mask, real = n.input((1, 1, 1, SPAN)), n.op("CAST", position, to=FLOAT)

        def updated(shape, axis):
            parts = [real if each == axis else np.float32([0]) for each in range(4)]
            joined = n.op("CONCATENATION", *parts, to=FLOAT, table="Concatenation", axis=0)
            heads = n.op("SLICE", x, [0, axis, 0, 0], [1, groups, 1, DEPTH])
            new = n.op("RESHAPE", heads, [*shape[:axis], 1, *shape[axis + 1 :]])
            return n.op("DYNAMIC_UPDATE_SLICE", n.input(shape), new, n.op("CAST", joined, to=INT32))

        k, v = updated((1, groups, SPAN, DEPTH), 2), updated((1, groups, DEPTH, SPAN), 3)
        y = stacked_attention(n, x, k, v, mask, (1, SPAN, HEADS, groups, DEPTH), joins_masks)
        n.end_subgraph([y, k, v])
        sign(n, {"decode": (0, ["x", "position", "mask", "k", "v"], ["y", "k", "v"])})
        return [y, k, v]

    return nndriver.Model.from_tflite(built(step)[0])


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize(("groups", "joins_masks"), [(2, False), (2, True), (1, True)])
def test_attention_waits_for_no_patch_and_no_cache_is_copied(groups, joins_masks, batch):
    backend, graphs = Picky(), []
    compile_graph = backend.compile
    backend.compile = lambda graph: graphs.append(graph) or compile_graph(graph)
    prepared = LocalDevice({"picky": backend}).prepare(decoder(groups, joins_masks), feedback=True)
    if batch > 1:
        prepared.request([]).model.executable.at_batch(batch, None, of_streams=True)
    scheduled = schedule(graphs[-1], GPU)
    *others, attention, keys, values = scheduled.kernels
    assert attention.group.anchor.inputs[0].shape == (batch, 1, HEADS, DEPTH)
    assert len(scheduled.patched) == 2
    assert {keys.output, values.output} == {each.new for each in scheduled.variables}
    assert all(each.output.size < keys.output.size for each in others)


def test_batched_steps_patch_a_column_of_each_stream_s_values(opencl_backend, reference):
    crowd = Crowd({"opencl": opencl_backend}, reference, decoder(2, False), feedback=True)

    def inputs():
        seed = crowd.random.integers(1000)
        x, mask = noise((1, HEADS, 1, DEPTH), seed=seed), noise((1, 1, 1, SPAN), seed=seed)
        return [x, np.int32([seed % (SPAN + 2) - 1]), mask]

    crowd.inputs = inputs
    streams = crowd.join(4)
    for some in (streams, streams[:2], streams[1:], streams):
        assert crowd.together(some) == [len(some)]
