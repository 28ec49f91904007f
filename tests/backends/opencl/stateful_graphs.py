"""Graphs with variables. Each takes data, indexes and then its variables, and returns them last."""

from dataclasses import replace

import numpy as np

from nndriver.graph.builder import NodeBuilder, constant
from nndriver.graph.ir import OMITTED, Graph, Tensor, Variable
from nndriver.graph.passes import simplify
from nndriver.operators.attributes import Axis, Gather, Transpose
from nndriver_reference import ReferenceBackend
from tests.support.models import assert_agree, noise, refused

SHAPE = (40, 40)


def floats(*shape):
    return Tensor(np.dtype(np.float32), shape)


def graph_of(step):
    """`step(n, x, pick, a, b)` gives the results and then new values for `a` and perhaps `b`."""

    def build():
        n, x, a, b = NodeBuilder(0), *(floats(*SHAPE) for _ in range(3))
        indexes = Tensor(np.dtype(np.int32), (SHAPE[0],))
        results, news = step(
            n, x, lambda rows: n.add("GATHER", [rows, indexes], rows, SHAPE, Gather(0)), a, b
        )
        graph = simplify(Graph((x, indexes, a, b), tuple(n.nodes), (*results, *news)))
        olds = [each if each in graph.inputs else None for each in (a, b)]
        pairs = zip(olds, [*news, None], strict=False)
        return replace(graph, variables=tuple(Variable(*each) for each in pairs if any(each)))

    return build


def product(n, x):
    return n.add("FULLY_CONNECTED", [x, constant(noise(SHAPE) / 8, x.dtype), OMITTED], x, SHAPE)


def accumulate(n, x, pick, a, b):
    return [product(n, a), product(n, pick(x))], [n.apply("ADD", a, x)]


def use_the_new_value(n, x, pick, a, b):
    new = n.apply("ADD", a, product(n, n.apply("NEG", product(n, x))))
    doubled = n.apply("ADD", new, new)
    return [product(n, doubled)], [doubled]


def scale_then_use(n, x, pick, a, b):
    new = n.apply("MUL", n.apply("ADD", a, pick(x)), 0.5)
    return [product(n, new)], [new]


def add_then_use(n, x, pick, a, b):
    new = n.apply("ADD", a, x)
    return [product(n, new)], [new]


def fault_after_the_update(n, x, pick, a, b):
    new = n.apply("ADD", a, x)
    return [pick(new)], [new]


def read_the_old_value_last(n, x, pick, a, b):
    new = n.apply("ADD", a, x)
    return [n.apply("SUB", product(n, new), a)], [new]


def shift(n, x, pick, a, b):
    parts = [n.take(x, 0, range(1)), n.take(a, 0, range(SHAPE[0] - 1))]
    return [], [n.add("CONCATENATION", parts, a, SHAPE, Axis(0))]


def transpose(n, x, pick, a, b):
    return [], [n.apply("ADD", n.add("TRANSPOSE", [a], a, SHAPE, Transpose((1, 0))), x)]


def swap(n, x, pick, a, b):
    return [pick(x)], [n.apply("ADD", b, x), n.apply("NEG", a)]


def overwrite_from_a_read_only_one(n, x, pick, a, b):
    return [pick(b)], [product(n, n.apply("ADD", b, x))]


def return_a_view(n, x, pick, a, b):
    new = n.apply("ADD", a, x)
    return [n.add("RESHAPE", [new], new, (new.size,))], [new]


def _patch(n, operand, x):
    rows, starts = n.take(x, 0, range(3)), n.cast(n.apply("MUL", n.take(x, 0, range(1)), 30), "i")
    inputs = [operand, rows, n.take(n.reshape(starts, (-1,)), 0, range(2))]
    return n.add("DYNAMIC_UPDATE_SLICE", inputs, operand, SHAPE)


def _patch_rows(n, operand, x):
    chosen = n.apply("GREATER", n.take(x, 1, range(1)), 0)
    return n.apply("SELECT", chosen, n.take(x, 0, range(1)), operand)


def patch_then_use(n, x, pick, a, b):
    picked = pick(x)
    news = [_patch(n, a, x), _patch_rows(n, b, x)]
    return [picked, n.apply("ADD", *news)], news


def patch_before_a_fault(n, x, pick, a, b):
    news = [_patch(n, a, x), _patch_rows(n, b, x)]
    return [pick(n.apply("ADD", *news))], news


def patch_and_read_the_old_value(n, x, pick, a, b):
    new = _patch(n, a, x)
    return [n.apply("SUB", new, a)], [new]


STEPS = {
    step.__name__: (graph_of(step), copies)
    for step, copies in {
        accumulate: 0,
        add_then_use: 0,
        overwrite_from_a_read_only_one: 0,
        patch_then_use: 0,
        patch_before_a_fault: 2,
        patch_and_read_the_old_value: 1,
        swap: 1,
        scale_then_use: 1,
        use_the_new_value: 1,
        fault_after_the_update: 1,
        read_the_old_value_last: 1,
        shift: 1,
        transpose: 1,
        return_a_view: 1,
    }.items()
}
"""Each with the number of new values that lone kernels cannot write in place."""


def _on_device(argument):
    return None if isinstance(argument, np.ndarray) else argument


def assert_streams_agree(backend, graph):
    """Three steps in place, each after one that is refused if any can be. Gives the workload."""
    workload, judge = backend.compile(graph), ReferenceBackend().compile(graph)
    expected = {each: noise(SHAPE, seed=9 + n) for n, each in enumerate(graph.variables)}
    held = {each: backend.device_tensor(np.dtype(np.float32), SHAPE) for each in graph.variables}
    for each, tensor in held.items():
        tensor.write(expected[each])

    def inputs(state, seed, first_index=0):
        olds = {each.old: value for each, value in state.items()}
        indexes = np.arange(SHAPE[0], dtype=np.int32)[::-1] + first_index
        return [
            olds.get(t, noise(SHAPE, seed=seed) if t.is_float else indexes) for t in graph.inputs
        ]

    targets = [{each.new: held[each] for each in held}.get(t) for t in graph.outputs]
    bound = workload.bind([*map(_on_device, inputs(held, 0))], targets)
    for seed in range(3):
        if not all(each.is_float for each in graph.inputs):
            with refused("out of range"):
                workload.run_on_device(inputs(held, seed, first_index=1), targets)
            assert_agree([each.read() for each in held.values()], expected.values())
        wanted = judge.run(inputs(expected, seed))
        assert_agree(workload.run(inputs(expected, seed)), wanted)
        arguments = inputs(held, seed)
        if seed:
            others = iter(bound([each for each in arguments if not _on_device(each)]))
            results = [target or next(others) for target in targets]
        else:
            results = workload.run_on_device(arguments, targets)
        assert_agree(
            [r if t is None else t.read() for r, t in zip(results, targets, strict=True)], wanted
        )
        expected |= {each: wanted[graph.outputs.index(each.new)] for each in held if each.new}
    return workload
