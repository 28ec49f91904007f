"""Spectra, ranges, boxes and text."""

import numpy as np

from tests.differential.drawing import NUMBERS, draws
from tests.differential.graphs import FLOAT, INT32, Kind

COMPLEX = ("COMPLEX64", "COMPLEX64", "COMPLEX128")


@draws("RFFT2D")
def spectrum(d):
    lengths = [2 ** d.randint(0, 2), 2 ** d.randint(0, 6)]
    return d.step([d.data(["FLOAT32"], (2, 3, 4)), d.parameter(lengths)], Kind("COMPLEX64"))


@draws("REAL", "IMAG", "COMPLEX_ABS", weight=0.5)
def part(d):
    x = d.data(COMPLEX)
    return d.step([x], Kind("FLOAT64") if x.kind.type == "COMPLEX128" else FLOAT)


@draws("RANGE")
def count(d):
    kind = d.kind(("FLOAT32", "INT32", "INT64"))
    start, step = d.randint(-5, 5), d.choice((1, 1, 2, -1, -3))
    step *= d.choice((1, 0.1, 0.25, 0.7)) if kind == FLOAT else 1
    numbers = np.array([start, start + step * d.choice((d.randint(0, 20), d.uniform(0, 20))), step])
    return d.step([d.tensor(kind, (), each, constant=0.6) for each in numbers], kind)


@draws("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", weight=0.7)
def suppress(d):
    number, is_soft = d.extent(), d.name.endswith("5")
    inputs = [d.floats((number, 4), constant=0), d.tensor(FLOAT, (number,), constant=0)]
    thresholds = [d.choice((0, 0.1, 0.5, 1)), d.choice((-np.inf, 0, 0.5)), d.choice((0, 0.5))]
    inputs += [d.parameter(d.randint(0, 8), INT32)]
    inputs += [d.parameter(each, FLOAT) for each in thresholds[: 2 + is_soft]]
    return d.step(inputs, [INT32, FLOAT, INT32] if is_soft else [INT32, INT32])


@draws("BUCKETIZE", weight=0.3)
def bucketize(d):
    boundaries = sorted(d.uniform(-3, 3) for _ in range(d.randint(1, 4)))
    return d.step([d.data(("FLOAT32", "INT32"))], INT32, "Bucketize", boundaries=boundaries)


@draws("BITCAST", weight=0.3)
def bitcast(d):
    return d.step([d.data(NUMBERS)], Kind(d.choice(("INT8", "INT16", "INT32", "UINT32"))))


@draws("LSH_PROJECTION", weight=0.3)
def project(d):
    x = d.data(("INT32", "FLOAT32"), (1, 2))
    inputs = [d.floats((d.randint(1, 3), d.randint(1, 5))), x, d.floats(x.shape[:1])]
    return d.step(inputs[: d.randint(2, 3)], INT32, "LSHProjection", type=d.randint(1, 2))


@draws("SKIP_GRAM", weight=0.1)
def skip_grams(d):
    options = {"ngramSize": d.randint(1, 2), "maxSkipSize": 1, "includeAllNgrams": d.chance()}
    return d.step([d.tensor(Kind("STRING"), (1,))], Kind("STRING"), "SkipGram", **options)
