"""Operators that take boxes. An illegal box fails the run, and meanwhile gives zeros."""

import numpy as np

from nndriver.graph import boxes
from nndriver.graph.ir import Node
from nndriver.operators.attributes import Regions
from nndriver_opencl.kernels.arithmetic import rescaled, rounded, saturated
from nndriver_opencl.kernels.syntax import (
    coordinates,
    flat_index,
    float_literal,
    lane,
    value_type,
    vector,
)
from nndriver_opencl.kernels.writer import Emitter, KernelWriter


def _in_region(
    writer: KernelWriter, node: Node, width: int, template: str, **values: object
) -> str | None:
    """Renders a template that begins with `region.cl`, for `width` channels of one bin."""
    (source, corners, batches), output = node.inputs, node.output
    if output.shape[3] % width:
        return None
    options = node.attributes_as(Regions)
    number, *bins, channel = coordinates("i", output.shape)
    axes = [
        {
            "name": name,
            "lanes": lanes,
            "bin": bins[axis],
            "bins": output.shape[1 + axis],
            "extent": source.shape[1 + axis],
            "scale": float_literal(options.scale[axis]),
            "furthest": float_literal(boxes.furthest_corner(source.shape[1 + axis])),
            "samples": options.samples[axis],
        }
        for axis, (name, lanes) in enumerate([("y", "s13"), ("x", "s02")])
    ]

    def pixel(y: str, x: str) -> str:
        return writer.read(source, width, flat_index(["image", y, x, channel], source.shape))

    return writer.render(
        template,
        axes=axes,
        box=writer.read(corners, 4, f"{number} * 4"),
        box_scale=float_literal(corners.scale if corners.quantization else 1),
        image=writer.read(batches, 1, number),
        images=source.shape[0],
        fault=writer.fault(node, boxes.BAD_REGION),
        pixel=pixel,
        kind=value_type(output, width),
        is_float=output.is_float,
        zero_point=source.zero_point,
        width=width,
        **values,
    )


def _align(writer: KernelWriter, node: Node, width: int) -> str | None:
    output = node.output
    totals = [lane("total", width, each) for each in range(width)]
    if output.is_float:
        lanes = [rounded(output, f"{each} / count") for each in totals]
    else:
        divisor = f"(count << {2 * boxes.WEIGHT_BITS - boxes.MEAN_BITS})"
        means = [
            f"(int)(({t} + ({t} < 0 ? -{divisor} : {divisor}) / 2) / {divisor})" for t in totals
        ]
        lanes = [saturated(output, rescaled(each, boxes.mean_multiplier(node))) for each in means]
    return _in_region(
        writer,
        node,
        width,
        "roi_align",
        position_bits=boxes.POSITION_BITS,
        weight_bits=boxes.WEIGHT_BITS,
        result=vector(value_type(output), lanes),
    )


def _pool(writer: KernelWriter, node: Node, width: int) -> str | None:
    lanes = [rounded(node.output, lane("largest", width, each)) for each in range(width)]
    result = vector(value_type(node.output), lanes)
    return _in_region(writer, node, width, "roi_pooling", result=result)


def _transform(writer: KernelWriter, node: Node, width: int) -> str:
    """A whole box is worked out, and a narrower read takes its lanes from that."""
    (corners, deltas, batches, sizes), output = node.inputs, node.output
    number = coordinates("i", output.shape)[0]
    values: dict[str, object] = {"is_float": output.is_float}
    if not output.is_float:
        table = writer.constant(node, "deltas", lambda: boxes.delta_table(deltas))
        lowest, codes = np.iinfo(deltas.dtype).min, table.shape[1]
        entries = [
            writer.read(table, 1, f"delta.s{each} + {each // 2 * codes - lowest}")
            for each in range(4)
        ]
        values |= {"entries": vector("long", entries), "delta_bits": boxes.DELTA_BITS}
    places = [f"(i + {each}) % 4" if width < 4 else str(each) for each in range(width)]
    return writer.render(
        "box_transform",
        scalar=value_type(output),
        box=writer.read(corners, 4, f"{number} * 4"),
        delta=writer.read(deltas, 4, "i / 4 * 4"),
        image=writer.read(batches, 1, number),
        images=sizes.shape[0],
        size=writer.read(sizes, 2, "image * 2"),
        fault=writer.fault(node, boxes.BAD_BOX),
        result=vector(value_type(output), [rounded(output, f"corners[{p}]") for p in places]),
        **values,
    )


EMITTERS: dict[str, Emitter] = {
    "ROI_ALIGN": _align,
    "ROI_POOLING": _pool,
    "AXIS_ALIGNED_BBOX_TRANSFORM": _transform,
}
