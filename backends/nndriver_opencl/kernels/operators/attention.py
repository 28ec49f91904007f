"""Attention with an online softmax, so that its scores never reach device memory.

Where there are too few queries to fill the device, the keys are split into parts. Each part then
stores its weighted sum, its largest score and its sum of powers, and another node merges those.
"""

from dataclasses import replace

from nndriver.graph.ir import OMITTED, Node, Tensor
from nndriver.operators.attributes import Attention
from nndriver_opencl.kernels.operators import update
from nndriver_opencl.kernels.syntax import (
    ceil_div,
    coordinates,
    float_literal,
    strides_of,
    weighted_sum,
)
from nndriver_opencl.kernels.tiling.attention import (
    AttentionShape,
    best_tile,
    divide_keys,
    key_parts,
)
from nndriver_opencl.kernels.writer import Kernel, KernelWriter
from nndriver_opencl.targets.hardware import Hardware

OPERATOR, MERGE = "ATTENTION", "MERGE_ATTENTION"
_DEEPEST, _TYPICAL_TILE = 256, 32
_MOST_MERGED_IN_LOADS = 8
"""Parts that the next product can merge as it loads them, within its registers."""


def refusal(node: Node) -> str | None:
    depths = [each.shape[3] for each in node.inputs[1:3]]
    if any(depth % 4 or depth > _DEEPEST for depth in depths) or not node.inputs[1].size:
        return f"its heads are not a multiple of 4 wide, from 4 to {_DEEPEST}, or have no keys"
    return None


def shape_of(node: Node) -> AttentionShape:
    query, _, value, _ = node.inputs
    batches, queries, heads, depth = query.shape
    parts = node.output.shape[3] if len(node.output.shape) == 5 else 1
    _, keys, groups, value_depth = value.shape
    return AttentionShape(
        batches * heads, queries, keys, depth, value_depth, parts, heads // groups
    )


def expanded(node: Node, hardware: Hardware, half: bool) -> list[Node]:
    parts, (*rows, depth) = _parts(shape_of(node), hardware, half), node.output.shape
    if parts == 1:
        return [node]
    partial = replace(node.output, shape=(*rows, parts, depth + 4))
    return [replace(node, outputs=(partial,)), replace(node, op=MERGE, inputs=(partial,))]


def _parts(shape: AttentionShape, hardware: Hardware, half: bool) -> int:
    """Fewer than would fill the device, where one more chunk of keys saves the merge its step."""
    parts = key_parts(shape, hardware, half)
    if not shape.has_few_queries or parts <= _MOST_MERGED_IN_LOADS:
        return parts
    own, fewer = (
        divide_keys(replace(shape, parts=count), hardware.within_persistent_kernel()).chunks
        for count in (parts, _MOST_MERGED_IN_LOADS)
    )
    return _MOST_MERGED_IN_LOADS if fewer <= own + 1 else parts


def reads_of(node: Node, tensor: Tensor) -> int:
    """About how many elements of that input the kernel reads."""
    shape = shape_of(node)
    passes = shape.queries if shape.has_few_queries else ceil_div(shape.queries, _TYPICAL_TILE)
    of_keys = shape.keys * shape.widest * passes
    counts = (
        shape.queries * shape.depth * shape.parts,
        of_keys,
        of_keys,
        shape.queries * shape.keys,
    )
    return shape.heads * sum(
        n for n, each in zip(counts, node.inputs, strict=True) if each is tensor
    )


def emit_merge(writer: KernelWriter, node: Node, width: int) -> str:
    (source,), depth = node.inputs, node.output.shape[3]
    return writer.render("merge_parts", source=source, depth=depth, width=width)


def _functions(writer: KernelWriter, node: Node, shape: AttentionShape) -> dict[str, str]:
    """By the names that the templates use. `head` counts through all batches."""
    (query, key, value, mask), options = node.inputs, node.attributes_as(Attention)
    heads, groups = query.shape[2], key.shape[2]
    batch, head = coordinates("head", (query.shape[0], heads))
    previews = {x.output: x for x in writer.group.nodes if x.attributes is update.PREVIEW}
    functions = {}
    for name, tensor, own in (
        ("query", query, head),
        ("key", key, f"{head} / {heads // groups}u"),
        ("value", value, f"{head} / {heads // groups}u"),
    ):
        position = [batch, "row", own, "quad * 4"]
        index, preview = weighted_sum(position, strides_of(tensor.shape)), previews.get(tensor)
        body = preview and update.updated_at(writer, preview, 4, position, index)
        body = body or f"return {writer.read(tensor, 4, index)};"
        functions[name] = writer.function(
            name, "float4", "uint head, uint row, uint quad", body, large=True
        )

    score = f"product * {float_literal(options.scale)}"
    if options.logit_cap:
        cap = float_literal(options.logit_cap)
        score = f"{cap} * tanh({score} / {cap})"
    functions["score"] = writer.function("score", "float", "float product", f"return {score};")
    added = "0"
    if mask is not OMITTED:
        strides = [s * (n > 1) for n, s in zip(mask.shape, strides_of(mask.shape), strict=True)]
        added = writer.read(mask, 1, weighted_sum([batch, head, "row", "key"], strides))
    functions["mask"] = writer.function(
        "mask", "float", "uint head, uint row, uint key", f"return {added};", large=True
    )
    place = [batch, "row", head, "part"][: len(node.output.shape) - 1]
    index = weighted_sum(place, strides_of(node.output.shape)[:-1])
    functions["place"] = writer.function(
        "place", "uint", "uint head, uint row, uint part", f"return {index};"
    )
    return functions


def attention_kernel(writer: KernelWriter, node: Node) -> Kernel:
    shape, hardware = shape_of(node), writer.hardware
    writer.is_latency_bound = shape.has_few_queries
    values = {"shape": shape, **_functions(writer, node, shape)}
    tile = None if shape.has_few_queries else best_tile(shape, hardware, writer.target.half)
    if tile is not None:
        assert not hardware.persistent or tile.group_size == hardware.group_size
        local = {"tile": ("long4", ceil_div(tile.local_bytes, 32))}
        return writer.finish(
            tile.template, tile.groups, tile.group_size, local, tile=tile, **values
        )
    division = divide_keys(shape, hardware)
    local = {
        "maxima": ("float", division.heads * division.teams),
        "partial_sums": ("float4", division.local_quads),
    }
    return writer.finish(
        "one_query", division.groups, division.group_size, local, division=division, **values
    )
