"""Sliding windows: the parameters and geometry that convolutions and pools share."""

from nndriver.errors import require
from nndriver.operators.attributes import Pair, Window
from nndriver.operators.declaration import Call, Parameter, Signature

SAME, VALID = 1, 2

_EXPLICIT = tuple(
    Parameter(f"pad_{side}", minimum=0) for side in ("left", "right", "top", "bottom")
)
_IMPLICIT = (Parameter("padding_scheme", choices=(0, SAME, VALID)),)
PADDINGS: tuple[Signature, ...] = (_EXPLICIT, _IMPLICIT)
STRIDES = (Parameter("stride_width", minimum=1), Parameter("stride_height", minimum=1))
DILATIONS = (
    Parameter("dilation_width", minimum=1, default=1),
    Parameter("dilation_height", minimum=1, default=1),
)


def slide(call: Call, size: Pair, is_pool: bool = False) -> tuple[Window, Pair]:
    """The window over the first input, and the height and width of the result."""
    parameters = call.parameters
    _, height, width, _ = call.shape()
    stride = parameters["stride_height"], parameters["stride_width"]
    dilation = parameters.get("dilation_height", 1), parameters.get("dilation_width", 1)
    require(min(size) > 0, "the filter must not be empty")

    before, positions = [], []
    for axis, (extent, sides) in enumerate(
        [(height, ("top", "bottom")), (width, ("left", "right"))]
    ):
        reach = (size[axis] - 1) * dilation[axis] + 1
        if "padding_scheme" not in parameters:
            head, tail = (parameters[f"pad_{side}"] for side in sides)
        elif parameters["padding_scheme"] == SAME:
            missing = max((extent - 1) // stride[axis] * stride[axis] + reach - extent, 0)
            head, tail = missing // 2, missing - missing // 2
        else:
            head = tail = 0
        padded = head + extent + tail
        # LiteRT gives an empty image if the window overhangs by less than two strides.
        # Past that it refuses a filter, and a pool that is too wide loses its height too.
        overhang = 2 * stride[axis] - 1 if call.extended else 0
        is_far_past = reach > padded + overhang
        require(
            not is_far_past or (is_pool and call.extended),
            f"a window of {reach} does not fit a padded extent of {padded}",
        )
        require(extent or (call.extended and reach > padded), "the image must not be empty")
        require(padded < 2**31, f"a padded extent of {padded} is too large")
        before.append(head)
        positions.append(max((padded - reach) // stride[axis] + 1, 0))
    window = Window(size, stride, dilation, (before[0], before[1]))
    return window, (0, 0) if is_far_past else (positions[0], positions[1])
