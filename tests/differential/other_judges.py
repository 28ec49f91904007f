"""Where else the right outputs come from, when LiteRT's reference kernel does not give them.

Each judge takes the step, the LiteRT process and our outputs.
"""

import math
from dataclasses import replace

import numpy as np

from tests.differential.files import to_bytes
from tests.differential.graphs import BOOL, FLOAT, INT32, INT64, Graph, Tensor

_BOUNDS = {1: (0, None), 2: (-1, 1), 3: (0, 6)}


def _run(step, litert, kernels="reference"):
    graph = Graph.of([step])
    return litert.run(to_bytes(graph), graph.arrays, kernels)


def _unclamped(array):
    if array.dtype.kind != "f":
        return array
    return np.where(np.abs(array) == np.finfo(array.dtype).max, np.copysign(np.inf, array), array)


def _with_inputs(step, change):
    return replace(step, inputs=[each and change(each) for each in step.inputs])


def stored(kind, real):
    """A NaN becomes the zero point."""
    if not kind.scales:
        return np.asarray(real, kind.dtype)
    with np.errstate(over="ignore"):
        steps = np.rint(np.nan_to_num(np.float64(real)) / kind.scale)
    return np.asarray(np.clip(steps + kind.zero_point, *kind.limits), kind.dtype)


def in_int32(step, litert, ours):
    """LiteRT's int32 kernel, with the result wrapped to its own type."""
    (kind,) = (each.kind for each in step.outputs)
    twin = _with_inputs(step, lambda x: replace(x, kind=INT32, value=x.value.astype(np.int32)))
    twin = replace(twin, outputs=[Tensor(kind if kind == BOOL else INT32)])
    (result,) = _run(replace(twin, options=step.options and {}), litert)
    low, high = _BOUNDS.get(step.options.get("fusedActivationFunction"), (None, None))
    return [np.asarray(result.astype(kind.dtype).astype(np.int64).clip(low, high), kind.dtype)]


def in_float(step, litert, ours):
    """LiteRT's float kernel, on the values that the stored ones stand for."""

    def widened(tensor):
        if not (tensor.kind.scales or tensor.kind.dtype.kind == "f"):
            return tensor
        return replace(tensor, kind=FLOAT, value=np.asarray(tensor.real(), np.float32))

    outputs = [Tensor(FLOAT if each.kind.scales else each.kind) for each in step.outputs]
    options = {name: x for name, x in step.options.items() if name != "quantizedBiasType"}
    twin = replace(_with_inputs(step, widened), outputs=outputs, options=options)
    return [stored(step.outputs[0].kind, _unclamped(_run(twin, litert)[0]))]


def with_int32_parameters(step, litert, ours):
    def narrowed(tensor):
        if tensor is step.inputs[0] or tensor.kind != INT64:
            return tensor
        return replace(tensor, kind=INT32, value=tensor.value.astype(np.int32))

    return _run(_with_inputs(step, narrowed), litert)


def without_nan(step, litert, ours):
    return _run(
        _with_inputs(step, lambda x: replace(x, value=np.asarray(np.nan_to_num(x.value)))), litert
    )


def with_positive_beta(step, litert, ours):
    twin = _with_inputs(step, lambda x: replace(x, value=np.asarray(-x.value)))
    return _run(replace(twin, options={"beta": -step.options["beta"]}), litert)


def in_the_other_layout(step, litert, ours):
    """A recurrent layer with its batch and time axes exchanged."""
    twin = _with_inputs(
        step, lambda x: replace(x, value=x.value.swapaxes(0, 1)) if x.rank == 3 else x
    )
    twin = replace(twin, options=step.options | {"timeMajor": not step.options["timeMajor"]})
    return [each.swapaxes(0, 1) for each in _run(twin, litert)]


def by_formula(formula):
    """`formula` takes the inputs' real values."""

    def judge(step, litert, ours):
        with np.errstate(all="ignore"):
            return [stored(step.outputs[0].kind, formula(*(x.real() for x in step.given)))]

    return judge


def function_of(step):
    def gelu(x):
        if step.options["approximate"]:
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2)))

    return {"EXP": np.exp, "LOG": np.log, "RSQRT": lambda x: x**-0.5, "GELU": gelu}[step.name]


def exact_function(step, litert, ours):
    return by_formula(function_of(step))(step, litert, ours)


def by_element(other):
    """Each element may be LiteRT's or the other judge's."""

    def judge(step, litert, ours):
        (mine,), (result,), (instead,) = ours, step.outputs, other(step, litert, ours)
        is_near = np.abs(mine.astype(np.float64) - result.value) <= bool(result.kind.scales)
        return (
            [np.where(is_near, result.value, instead)] if mine.shape == result.shape else [instead]
        )

    return judge


def where_finite(step, litert, ours):
    """LiteRT's, but for the elements that are infinite or NaN here."""
    pairs = zip(ours, step.outputs, strict=True)
    return [
        np.where(np.isfinite(x), y.value, x) if x.shape == y.shape else y.value for x, y in pairs
    ]


def where_both_finite(step, litert, ours):
    (mine,), (theirs,) = ours, where_finite(step, litert, ours)
    return [np.where(np.isfinite(theirs), theirs, mine) if mine.shape == theirs.shape else theirs]


def unclamped(step, litert, ours):
    """LiteRT's, with infinities in place of the largest finite numbers."""
    return [_unclamped(step.outputs[0].value)]


def sum_of_nothing(step, litert, ours):
    (result,), (*_, bias) = step.outputs, (*step.inputs, None)[:3]
    low, high = _BOUNDS.get(step.options.get("fusedActivationFunction"), (None, None))
    return [
        stored(result.kind, np.full(result.shape, bias.real() if bias else 0.0).clip(low, high))
    ]


def wrapped_power(step, litert, ours):
    return [np.asarray(np.power(*(each.value for each in step.inputs)))]


def unjudged(step, litert, ours):
    return ours


def numpy_local_response(step, litert, ours):
    data, options = step.inputs[0].real(), step.options
    sums, radius = np.zeros(data.shape), options["radius"]
    for at in range(data.shape[3]):
        sums[..., at] = np.square(data[..., max(at - radius, 0) : at + radius + 1]).sum(3)
    return [stored(FLOAT, data / (options["bias"] + options["alpha"] * sums) ** options["beta"])]


def column_spectrum(data, lengths):
    """By the sum that defines it."""
    height = int(lengths[0])
    column = data[..., :height, :1].sum(-1, keepdims=True)
    turns = np.outer(np.arange(height), np.arange(column.shape[-2])) / height
    return np.exp(-2j * np.pi * turns) @ column


def numpy_slice(step, litert, ours):
    data, *bounds = (each.value for each in step.inputs)
    entries = list(zip(*(each.tolist() for each in bounds), strict=True))

    def has(mask, entry):
        return step.options[f"{mask}Mask"] >> entry & 1

    plain = sum(not (has("ellipsis", at) or has("newAxis", at)) for at in range(len(entries)))
    index, axis = [], 0
    for entry, (begin, end, stride) in enumerate(entries):
        if has("ellipsis", entry):
            index, axis = [*index, ...], axis + data.ndim - plain
        elif has("newAxis", entry):
            index.append(None)
        else:
            begin = None if has("begin", entry) else begin
            if step.options["offset"]:
                end += slice(begin, None, stride).indices(data.shape[axis])[0]
                end = None if end < 0 and stride < 0 else max(end, 0)
            taken = slice(begin, None if has("end", entry) else end, stride)
            index, axis = [*index, (begin or 0) if has("shrinkAxis", entry) else taken], axis + 1
    return [np.asarray(data[tuple(index)], data.dtype)]
