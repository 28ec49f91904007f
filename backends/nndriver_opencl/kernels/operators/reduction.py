"""Pools and reductions over axes. A short one is a loop; a long one is shared by a work group."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nndriver.graph.builder import NodeBuilder
from nndriver.graph.ir import Node, Tensor
from nndriver.graph.quantized import Summation
from nndriver.operators.attributes import Reduce, Window
from nndriver_opencl.kernels.arithmetic import (
    rescaled,
    rounded,
    saturated,
    sort_key,
    steps,
    wrapping,
)
from nndriver_opencl.kernels.syntax import (
    ceil_div,
    coordinates,
    float_literal,
    lane,
    literal,
    merged_axes,
    power_of_two_at_most,
    strides_of,
    value_type,
    vector,
    vector_of,
    weighted_sum,
    widest,
)
from nndriver_opencl.kernels.writer import Kernel, KernelWriter
from nndriver_opencl.targets.hardware import Hardware

LONGEST_INLINE = 16
"""A longer reduction has a kernel of its own."""
_LONGEST_FOR_ONE_GROUP = 4096
_IN_PARTS = {
    "AVERAGE_POOL_2D": "MEAN",
    "MAX_POOL_2D": "REDUCE_MAX",
    **{op: op for op in ("MEAN", "REDUCE_SUM", "REDUCE_MAX", "REDUCE_MIN")},
}
"""What gives the same result if it is applied to equal parts, and then to their results."""


@dataclass(frozen=True)
class Fold:
    """Scalar expressions. All but `identity` may use the output's index `i`."""

    kind: str
    identity: str
    term: str
    """What the input element `x`, term number `r`, contributes."""
    combine: str
    """Two partial totals, `a` and `b`, as one."""
    finish: str
    """The output's stored value, from the whole total `a`."""


def term_count(node: Node) -> int:
    """How many elements make one output, or 0 if the node is no reduction."""
    if node.op not in REDUCTIONS:
        return 0
    if isinstance(node.attributes, Window):
        return math.prod(node.attributes.size)
    return math.prod(node.inputs[0].shape[axis] for axis in node.attributes_as(Reduce).axes)


def _sum_type(node: Node) -> str:
    source = node.inputs[0]
    if source.is_float:
        return "float"
    return "int" if term_count(node).bit_length() + 8 * source.dtype.itemsize < 31 else "long"


def _covered(node: Node) -> str:
    """How many elements of the window at `i` lie inside the image."""
    window, image = node.attributes_as(Window), node.inputs[0].shape[1:3]
    counts = []
    for axis, position in enumerate(coordinates("i", node.output.shape)[1:3]):
        start = f"((int){position} * {window.stride[axis]} - {window.before[axis]})"
        counts.append(f"(min({start} + {window.size[axis]}, {image[axis]}) - max({start}, 0))")
    return f"({' * '.join(counts)})"


def _average_pool(node: Node) -> Fold:
    count = _covered(node)
    if node.output.is_float:
        return Fold("float", "0", "x", "a + b", f"a / {count}")
    finish = f"(int)((a + (a < 0 ? -1 : 1) * ({count} / 2)) / {count})"
    return Fold(_sum_type(node), "0", "x", "a + b", finish)


def _l2_pool(node: Node) -> Fold:
    return Fold("float", "0", "x * x", "a + b", f"sqrt(a / {_covered(node)})")


def _extreme(name: str) -> Callable[[Node], Fold]:
    def fold(node: Node) -> Fold:
        output = node.output
        if output.is_float:
            return Fold(
                "float",
                "-INFINITY" if name == "max" else "INFINITY",
                "x",
                f"{name}_or_nan(a, b)",
                "a",
            )
        limits = np.iinfo(output.dtype)
        identity = literal(output, limits.min if name == "max" else limits.max)
        return Fold(value_type(output), identity, "x", f"{name}(a, b)", "a")

    return fold


def _summation(averages: bool) -> Callable[[Node], Fold]:
    def fold(node: Node) -> Fold:
        output, count = node.output, term_count(node)
        if averages and output.quantization is None and not output.is_float:
            finish = f"({value_type(output)})(a / {count})"
            return Fold("long", "0", "x", "(long)((ulong)a + (ulong)b)", finish)
        if output.quantization is None:
            finish = f"a / {float_literal(count)}" if averages else "a"
            return Fold(value_type(output), "0", "x", wrapping(output, "a", "+", "b"), finish)
        plan = Summation.of(node, count, divisor=count if averages else 1)
        finish = saturated(output, rescaled(f"(int)(a >> {plan.shift})", plan.multiplier))
        return Fold(_sum_type(node), "0", steps(node.inputs[0], "x"), "a + b", finish)

    return fold


def _position_of(largest: bool) -> Callable[[Node], Fold]:
    """Value and position share one integer, so that the largest also tells the first position."""

    def fold(node: Node) -> Fold:
        source = node.inputs[0]
        key = (
            sort_key(source, "x")
            if largest
            else sort_key(source, "-x" if source.is_float else "~x")
        )
        term = f"upsample((int)({key}), ~r)"
        return Fold("long", "LONG_MIN", term, "max(a, b)", "~(uint)a")

    return fold


REDUCTIONS: dict[str, Callable[[Node], Fold]] = {
    "AVERAGE_POOL_2D": _average_pool,
    "L2_POOL_2D": _l2_pool,
    "MAX_POOL_2D": _extreme("max"),
    "MEAN": _summation(averages=True),
    "REDUCE_SUM": _summation(averages=False),
    "REDUCE_PROD": lambda node: Fold(
        value_type(node.output), "1", "x", wrapping(node.output, "a", "*", "b"), "a"
    ),
    "REDUCE_MAX": _extreme("max"),
    "REDUCE_MIN": _extreme("min"),
    "REDUCE_ANY": lambda node: Fold("int", "0", "x", "a | b", "a"),
    "REDUCE_ALL": lambda node: Fold("int", "1", "x", "a & b", "a"),
    "ARGMAX": _position_of(largest=True),
    "ARGMIN": _position_of(largest=False),
}


def expanded(node: Node, hardware: Hardware) -> list[Node]:
    """A long reduction with few outputs takes two steps, or it would leave most of a GPU idle."""
    source, count, axes = node.inputs[0], term_count(node), _whole_axes(node)
    is_few = 0 < node.output.size <= hardware.compute_units and count > _LONGEST_FOR_ONE_GROUP
    if not (hardware.is_gpu and is_few and node.op in _IN_PARTS and source.dtype == np.float32):
        return [node]
    choices = range(min(math.isqrt(count), 1024), LONGEST_INLINE, -1)
    parts = next((each for each in choices if count % each == 0), None)
    if not parts or not axes or math.prod(source.shape[axes[0] : axes[-1] + 1]) != count:
        return [node]
    build, op = NodeBuilder(node.origin), _IN_PARTS[node.op]
    divided = build.reshape(source, (math.prod(source.shape[: axes[0]]), parts, count // parts, -1))
    build.deliver(build.reduce(op, build.reduce(op, divided, 2), 1), node.output)
    return build.nodes


def _whole_axes(node: Node) -> tuple[int, ...]:
    """Those that it reduces to one element."""
    if isinstance(window := node.attributes, Window):
        is_global = window.size == node.inputs[0].shape[1:3] and window.before == (0, 0)
        return (1, 2) if is_global and node.output.shape[1:3] == (1, 1) else ()
    return node.attributes_as(Reduce).axes


def _adjacent_outputs(node: Node) -> int:
    """How many consecutive outputs read consecutive inputs."""
    shape = node.inputs[0].shape
    if isinstance(node.attributes, Window):
        return shape[3]
    reduced = [axis for axis in node.attributes_as(Reduce).axes if shape[axis] != 1]
    return math.prod(shape[max(reduced, default=-1) + 1 :])


def _locate(node: Node, source: Tensor) -> list[str]:
    """Statements that set `inside` and `index` for term `r` of the output at `i`."""
    strides = strides_of(source.shape)
    if isinstance(window := node.attributes, Window):
        image, *position, channel = coordinates("i", node.output.shape)
        y, x = (
            f"{position[axis]} * {window.stride[axis]}u + {tap} - {window.before[axis]}u"
            for axis, tap in enumerate(coordinates("r", window.size))
        )
        return [
            f"const uint y = {y}, x = {x};",
            f"const bool inside = y < {source.shape[1]}u && x < {source.shape[2]}u;",
            f"const uint index = inside ? {weighted_sum([image, 'y', 'x', channel], strides)} : 0;",
        ]
    reduced = node.attributes_as(Reduce).axes
    kept = [axis for axis in range(len(source.shape)) if axis not in reduced]
    parts = []
    for name, axes in (("i", kept), ("r", reduced)):
        extents, walk = merged_axes([source.shape[a] for a in axes], [strides[a] for a in axes])
        parts.append(weighted_sum(coordinates(name, extents), walk))
    return ["const bool inside = true;", f"const uint index = {' + '.join(parts)};"]


def _functions(writer: KernelWriter, node: Node, width: int) -> dict[str, str]:
    """The fold as functions on vectors, by the names that the templates use."""
    fold, source, output = REDUCTIONS[node.op](node), node.inputs[0], node.output
    total = vector_of(fold.kind, width)

    def on_lanes(stem: str, returns: str, expression: str, **types: str) -> str:
        parameters = ", ".join(
            ["uint i, uint r", *(f"{kind} {name}" for name, kind in types.items())]
        )
        scalar = writer.function(f"{stem}_element", returns, parameters, f"return {expression};")
        calls = [
            f"{scalar}(TENSORS, i + {each}, r, {', '.join(lane(n, width, each) for n in types)})"
            for each in range(width)
        ]
        wide = [
            "uint i, uint r",
            *(f"{vector_of(kind, width)} {name}" for name, kind in types.items()),
        ]
        body = f"return {vector(returns, calls)};"
        return writer.function(stem, vector_of(returns, width), ", ".join(wide), body)

    identity = f"({total})({fold.identity})"
    contribution = on_lanes("contribution", fold.kind, fold.term, x=value_type(source))
    term = [
        *(_locate(node, source) if source.size else ["const bool inside = false;"]),
        f"const {value_type(source, width)} element = {writer.read(source, width, 'index')};",
        f"const {total} value = {contribution}(TENSORS, i, r, element);",
        f"return inside ? value : {identity};",
    ]
    return {
        "total_type": total,
        "identity": identity,
        "term": writer.function("term", total, "uint i, uint r", "\n".join(term)),
        "combine": on_lanes("combine", fold.kind, fold.combine, a=fold.kind, b=fold.kind),
        "finish": on_lanes("finish", value_type(output), rounded(output, fold.finish), a=fold.kind),
    }


def emit(writer: KernelWriter, node: Node, width: int) -> str | None:
    if _adjacent_outputs(node) % width:
        return None
    return writer.render(
        "short_reduction", count=term_count(node), **_functions(writer, node, width)
    )


def reduction_kernel(writer: KernelWriter, node: Node) -> Kernel:
    hardware, count, adjacent = writer.hardware, term_count(node), _adjacent_outputs(node)
    width = widest(adjacent)
    items = node.output.size // width
    size = hardware.reducing_group_size
    # Enough slices to fill the device, and to keep each running float sum short.
    groups = hardware.resident_groups if hardware.persistent else 8 * hardware.compute_units
    wanted = max(groups * size // items, count // 1024)
    if adjacent == 1 and hardware.is_gpu and count >= 64:
        wanted = max(wanted, 32)  # Neighbouring threads then read neighbouring elements.
    slices = power_of_two_at_most(min(wanted, count // 2, size))
    functions = _functions(writer, node, width)
    return writer.finish(
        "reduction",
        ceil_div(items, size // slices),
        size,
        {"totals": (functions["total_type"], size)},
        items=items,
        width=width,
        count=count,
        slices=slices,
        slices_adjacent=adjacent == 1,
        result_type=value_type(node.output, width),
        **functions,
    )
