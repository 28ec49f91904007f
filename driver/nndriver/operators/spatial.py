"""Operators that pad, resize and rearrange images."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from nndriver.errors import require
from nndriver.model.types import OperandType
from nndriver.operators.attributes import Blocks, Mirror, Pad, Resize, Shuffle
from nndriver.operators.declaration import (
    FLOATS_AND_QUANT8,
    NCHW,
    QI16,
    Call,
    Data,
    Inferred,
    Operator,
    Parameter,
    flag,
    float_scalar,
    index_tensor,
    keeps_quantization,
    resolve_axis,
    uniform,
    with_optional,
)
from nndriver.operators.movement import INPUT, WITH_INT32, mover


def _margins(call: Call, name: str, count: int) -> list[list[int]]:
    """A parameter that has a [before, after] pair for each of `count` axes."""
    pairs: list[list[int]] = call.parameters[name]
    require(
        len(pairs) == count and all(len(pair) == 2 and min(pair) >= 0 for pair in pairs),
        f"{name} must be {count} pairs of numbers that are not negative, not {pairs}",
    )
    return pairs


def _infer_pad(call: Call) -> Inferred:
    shape, kind = call.shape(), call.inputs[0].type
    pairs = _margins(call, "paddings", len(shape))
    value = call.parameters.get("value")
    if value is not None and kind.dtype.kind in "iu":
        limits = np.iinfo(kind.dtype)
        require(limits.min <= value <= limits.max, f"the pad value {value} is not a {kind.dtype}")
    if len(call.inputs) > 1:
        require(math.prod(call.shape(1)) == 1, "the pad value must be a single element")
    result = tuple(extent + sum(pair) for extent, pair in zip(shape, pairs, strict=True))
    return Inferred((result,), Pad(tuple(before for before, _ in pairs), value))


def _infer_mirror_pad(call: Call) -> Inferred:
    shape, repeats_edge = call.shape(), call.parameters["mode"] == 1
    pairs = _margins(call, "paddings", len(shape))
    require(
        all(max(pair) < max(n + repeats_edge, 1) for n, pair in zip(shape, pairs, strict=True)),
        f"the paddings {pairs} are wider than there is to mirror",
    )
    before = tuple(before for before, _ in pairs)
    return replace(_infer_pad(call), attributes=Mirror(before, repeats_edge))


def _infer_space_to_depth(call: Call) -> Inferred:
    batch, height, width, depth = call.shape()
    block = call.parameters["block_size"]
    require(
        height % block == width % block == 0,
        f"block size {block} does not divide the height {height} and the width {width}",
    )
    shape = (batch, height // block, width // block, depth * block * block)
    return Inferred((shape,), Blocks((block, block)))


def _infer_depth_to_space(call: Call) -> Inferred:
    batch, height, width, depth = call.shape()
    block = call.parameters["block_size"]
    require(depth % block**2 == 0, f"blocks of {block} by {block} do not divide the depth {depth}")
    shape = (batch, height * block, width * block, depth // block**2)
    return Inferred((shape,), Blocks((block, block)))


def _infer_shuffle(call: Call) -> Inferred:
    shape, groups = call.shape(), call.parameters["groups"]
    axis = resolve_axis(call.parameters["axis"], len(shape))
    require(shape[axis] % groups == 0, f"{groups} groups do not divide {shape[axis]} channels")
    return Inferred((shape,), Shuffle(axis, groups))


def _block_shape(call: Call) -> list[int]:
    block: list[int] = call.parameters["block_shape"]
    require(
        0 < len(block) < len(call.shape())
        and (call.extended or len(block) == 2)
        and min(block) > 0,
        f"the block shape {block} needs one positive size for each spatial axis",
    )
    return block


def _infer_batch_to_space(call: Call) -> Inferred:
    block = _block_shape(call)
    batch, *rest = call.shape()
    require(
        batch % math.prod(block) == 0,
        f"the block shape {block} does not divide the batch of {batch}",
    )
    crops = (
        _margins(call, "crops", len(block)) if call.parameters["crops"] else [[0, 0]] * len(block)
    )
    space = [rest[axis] * size - sum(crops[axis]) for axis, size in enumerate(block)]
    require(min(space) >= 0, f"the crops {crops} are larger than the image")
    shape = (batch // math.prod(block), *space, *rest[len(block) :])
    return Inferred((shape,), Blocks(tuple(block), tuple(before for before, _ in crops)))


def _infer_space_to_batch(call: Call) -> Inferred:
    block = _block_shape(call)
    batch, *rest = call.shape()
    pairs = _margins(call, "paddings", len(block))
    padded = [rest[axis] + sum(pair) for axis, pair in enumerate(pairs)]
    space, remainders = zip(*map(divmod, padded, block), strict=True)
    require(not any(remainders), f"the block shape {block} does not divide the padded {padded}")
    shape = (batch * math.prod(block), *space, *rest[len(block) :])
    return Inferred((shape,), Blocks(tuple(block), tuple(before for before, _ in pairs)))


def _infer_resize(call: Call, is_bilinear: bool) -> Inferred:
    parameters = call.parameters
    batch, height, width, depth = call.shape()
    options = Resize(parameters["align_corners"], parameters["half_pixel_centers"])
    may_have_both = call.extended and not is_bilinear  # LiteRT's rule.
    require(
        may_have_both or not (options.align_corners and options.half_pixel_centers),
        "align_corners and half_pixel_centers exclude each other",
    )
    if "width_scale" in parameters:
        scales = np.array([parameters["height_scale"], parameters["width_scale"]], np.float32)
        require(np.all((scales > 0) & (scales < 2**31)), "the scales must be above 0")
        size = [int(each) for each in scales * np.array([height, width], np.float32)]
    else:
        size = (
            parameters["size"]
            if "size" in parameters
            else [parameters["height"], parameters["width"]]
        )
    require(
        len(size) == 2 and (min(height, width, *size) > 0 or (call.extended and min(size) == 0)),
        f"an image of {height} by {width} cannot be resized to {size}",
    )
    return Inferred(((batch, *size, depth),), options)


def _resize(name: str) -> Operator:
    options = (flag("align_corners"),), (flag("half_pixel_centers"),)
    by_size = (_IMAGE, Parameter("width"), Parameter("height"))
    by_scale = (_IMAGE, float_scalar("width_scale"), float_scalar("height_scale"))
    return mover(
        name,
        partial(_infer_resize, is_bilinear=name == "RESIZE_BILINEAR"),
        *with_optional(by_size, (NCHW,), *options),
        *with_optional(by_scale, (NCHW,), *options),
        extended=(_IMAGE, index_tensor("size"), *options[0], *options[1]),
    )


def _padding(operator: Operator) -> Operator:
    """The fill depends on the zero point, which must therefore be the same on both sides."""
    return replace(operator, check_quantization=keeps_quantization)


_IMAGE = Data("input", rank=4)
_PADDINGS = index_tensor("paddings", rank=2)
_VALUE = Parameter("value", (OperandType.FLOAT32, OperandType.FLOAT16, OperandType.INT32))
_BLOCK_SHAPE = index_tensor("block_shape")
_BY_BLOCK_SIZE = with_optional((_IMAGE, Parameter("block_size", minimum=1)), (NCHW,))

OPERATORS = (
    _padding(mover("PAD", _infer_pad, (INPUT, _PADDINGS), max_rank=4)),
    _padding(
        mover(
            "PAD_V2",
            _infer_pad,
            (INPUT, _PADDINGS, _VALUE),
            extended=(INPUT, _PADDINGS, Data("value")),
            max_rank=4,
            lowers_to="PAD",
        )
    ),
    mover(
        "MIRROR_PAD",
        _infer_mirror_pad,
        (INPUT, _PADDINGS, Parameter("mode", choices=(0, 1))),
        kinds=WITH_INT32,
    ),
    mover("SPACE_TO_DEPTH", _infer_space_to_depth, *_BY_BLOCK_SIZE),
    mover("DEPTH_TO_SPACE", _infer_depth_to_space, *_BY_BLOCK_SIZE),
    mover(
        "CHANNEL_SHUFFLE",
        _infer_shuffle,
        (INPUT, Parameter("groups", minimum=1), Parameter("axis")),
        max_rank=4,
    ),
    mover(
        "BATCH_TO_SPACE_ND",
        _infer_batch_to_space,
        *with_optional((_IMAGE, _BLOCK_SHAPE), (NCHW,)),
        extended=(INPUT, _BLOCK_SHAPE, NCHW, index_tensor("crops", rank=2, default=())),
    ),
    _padding(
        mover(
            "SPACE_TO_BATCH_ND",
            _infer_space_to_batch,
            *with_optional((INPUT, _BLOCK_SHAPE, _PADDINGS), (NCHW,)),
        )
    ),
    replace(_resize("RESIZE_BILINEAR"), extended_types=uniform((*FLOATS_AND_QUANT8, QI16), 2)),
    _resize("RESIZE_NEAREST_NEIGHBOR"),
)
