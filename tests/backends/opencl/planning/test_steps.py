"""How the steps of a persistent kernel divide a large GPU."""

import numpy as np
import pytest

from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.ir import OMITTED, Graph
from nndriver.model.narrow import Encoding
from nndriver_opencl.planning.schedule import schedule
from nndriver_opencl.targets.hardware import Hardware
from tests.backends.opencl.transformers import Matrix, floats
from tests.support.models import noise

GPU = Hardware(True, 132, 1024, 48 * 1024, True, True, resident_groups=132)


def test_like_products_of_one_input_run_side_by_side():
    n, x = NodeBuilder(0), floats(128, 384)
    q, k, v = (Matrix(Encoding.INT8, 384, 384).times(n, x) for _ in range(3))
    last = Matrix(Encoding.INT8, 384, 384).times(n, v)
    *three, fourth = schedule(Graph((x,), tuple(n.nodes), (q, k, v, last)), GPU).kernels
    assert sum(each.groups for each in three) <= GPU.resident_groups < 3 * fourth.groups


@pytest.mark.parametrize(("half", "threads"), [(False, 256), (True, 512)])
def test_float32_products_get_smaller_groups(half, threads):
    n, x, weights = NodeBuilder(0), floats(128, 64), constant(noise((64, 64)), np.float32)
    y = x
    for _ in range(2):
        y = n.add("FULLY_CONNECTED", [y, weights, OMITTED], x, x.shape)
    kernels = schedule(Graph((x,), tuple(n.nodes), (y,), half), GPU).kernels
    assert [each.group_size for each in kernels] == [threads, threads]
