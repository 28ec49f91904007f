"""The random choices from which an operator's operands are made, and the table of operators."""

import math
from random import Random

import numpy as np

from tests.differential.graphs import FLOAT, INT32, INT64, Kind, Step, Tensor

DRAWERS = {}
"""By the schema's name of an operator: a function from a Draw to a Step, and its weight."""

REAL = ("FLOAT32", "FLOAT32", "FLOAT32", "INT8", "INT8", "UINT8", "INT16", "INT16")
NUMBERS = (*REAL, "INT32", "INT32", "INT64")
ANY = (*NUMBERS, "BOOL", "FLOAT16")
RARE = ("FLOAT64", "UINT16", "UINT32", "UINT64", "COMPLEX64", "COMPLEX128", "STRING")
ONLY_STORED = ("INT4", "UINT4", "INT2", "BFLOAT16", "FLOAT8_E4M3FN", "FLOAT8_E5M2")
"""Python cannot pass these to LiteRT, so only constants have them."""
_EVERY_TYPE = (*dict.fromkeys(ANY), *RARE)
_QUANTIZED = ("INT8", "UINT8", "INT16", "INT4", "UINT4", "INT2")
_SPECIAL = (math.inf, -math.inf, math.nan, -0.0, 0.0)
_MOST_ELEMENTS = 600


def draws(*names, weight=1.0):
    def register(drawer):
        DRAWERS.update(dict.fromkeys(names, (drawer, weight)))
        return drawer

    return register


class Draw(Random):
    """The seeded source of one graph."""

    def __init__(self, seed):
        super().__init__(seed)
        self._arrays = np.random.default_rng(self.getrandbits(64))
        self.name = ""
        """The operator that is being drawn."""
        self.earlier = []
        """The tensors of the steps so far, which `data` and `partner` prefer to new ones."""

    def chance(self, probability=0.5):
        return self.random() < probability

    def between(self, low, high):
        """Log-uniform."""
        return low * (high / low) ** self.random()

    def step(self, inputs, outputs, table=None, **options):
        kinds = outputs if isinstance(outputs, list) else [outputs]
        return Step(self.name, list(inputs), [*map(Tensor, kinds)], table, options)

    def kind(self, likely=ANY):
        return self.kind_of(self.choice(_EVERY_TYPE if self.chance(0.12) else likely))

    def kind_of(self, name):
        kind = Kind(name)
        return self.quantize(kind) if name in _QUANTIZED and self.chance(0.92) else kind

    def quantize(self, kind, reach=None):
        """`reach` is about the width of the range of real values."""
        low, high = kind.limits
        reach = reach or (self.between(1e-3, 1e4) if self.chance(0.1) else self.between(1, 30))
        scale = reach / (high - low)
        scale = 2.0 ** round(math.log2(scale)) if self.chance(0.15) else scale
        if self.chance(0.95 if high > 255 else 0.2):
            return kind.quantized(scale, (low + high + 1) // 2)
        return kind.quantized(scale, self.choice((low, *[self.randint(low, high)] * 4)))

    def rescaled(self, kind):
        """The kind for a result that may have a scale of its own."""
        return self.quantize(kind) if kind.scales and self.chance(0.85) else kind

    def moved(self, kind):
        """The kind for a result that converters give its input's scale."""
        return self.quantize(kind) if kind.scales and self.chance(0.05) else kind

    def extent(self):
        if self.chance(0.025):
            return 0
        return self.choice((8, 16, 17, 33, 70)) if self.chance(0.08) else self.randint(1, 5)

    def shape(self, rank=None):
        if rank is None:
            rank = self.choice((0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5, self.randint(5, 8)))
        shape = [self.extent() for _ in range(rank)]
        while math.prod(filter(None, shape)) > _MOST_ELEMENTS:
            shape[self.randrange(rank)] = 1
        return tuple(shape)

    def axis(self, rank):
        return self.randrange(-rank, rank) if rank and self.chance(0.98) else self.randint(-2, 2)

    def activation(self):
        return self.choice((0, 0, 0, 0, 1, 1, 2, 3, self.randint(0, 5)))

    def values(self, kind, shape):
        random, dtype = self._arrays, kind.dtype
        if dtype.kind == "O":
            return np.array([b"", b"a", b"a b c", b"\xff"], object)[
                random.integers(0, 4, shape), ...
            ]
        if dtype.kind == "b":
            return np.asarray(random.random(shape) < 0.6)
        if dtype.kind in "iu":
            low, high = kind.limits
            if self.chance(0.1 if kind.scales else 0.85):
                reach = self.choice((3, 9, 100))
                low, high = max(low, kind.zero_point - reach), min(high, kind.zero_point + reach)
            return random.integers(low, high, shape, dtype, endpoint=True)
        real = np.asarray(random.standard_normal(shape) * self.choice((1, 1, 1, 4, 0.01, 50)))
        if self.chance(0.15):  # Ties, for whatever rounds or sorts.
            real = np.asarray(np.rint(real * 2) / 2 + 0.0)
        if real.size and self.chance(0.03):
            real.flat[self.randrange(real.size)] = self.choice(_SPECIAL)
        if dtype.kind == "c":
            real = real + 1j * random.standard_normal(shape)
        if kind.type == "BFLOAT16":
            return np.asarray(np.asarray(real, dtype).view(np.uint32) >> 16 << 16).view(dtype)
        return np.asarray(real, dtype)

    def tensor(self, kind, shape, values=None, constant=0.25):
        """A new input or constant."""
        values = self.values(kind, shape) if values is None or kind.type == "STRING" else values
        is_constant = kind.type in ONLY_STORED or self.chance(constant)
        value = np.array(values, kind.dtype).reshape(shape)
        return Tensor(kind, "constant" if is_constant else "input", value)

    def data(self, likely=ANY, rank=None):
        """An operator's main operand: most often the latest tensor that suits."""
        ranks = [rank] if isinstance(rank, int) else rank or range(9)
        for each in reversed(self.earlier if self.chance(0.9) else []):
            if each.rank in ranks and each.kind.type in likely:
                return each
        shape = self.shape(None if rank is None else self.choice(ranks))
        return self.tensor(self.kind(likely), shape, constant=0.04)

    def partner(self, data, shape=None):
        """A second operand, which broadcasts with the first unless it is given a shape."""
        wanted = data.shape if shape is None else shape
        same = [x for x in self.earlier if (x.kind.type, x.shape) == (data.kind.type, wanted)]
        if same and self.chance():
            return self.choice(same)
        shape = self.broadcasting(data.shape) if shape is None else shape
        return self.tensor(self.rescaled(data.kind), shape)

    def broadcasting(self, shape):
        if self.chance(0.4):
            return shape
        other = [self.extent() % 4 if n == 1 else self.choice((1, n)) for n in shape]
        return (2, *other) if self.chance(0.15) else tuple(other[self.randint(0, len(other)) :])

    def indexes(self, shape, limit, kind=None):
        """Below `limit`, but for a rare one that is out of range."""
        values = np.asarray(self._arrays.integers(0, np.maximum(limit, 1), shape))
        if values.size and self.chance(0.03):
            values.flat[0] = self.choice((-1, int(np.max(limit, initial=0))))
        rare = Kind("INT16") if self.chance(0.2) else INT64
        return self.tensor(kind or (rare if self.chance(0.3) else INT32), shape, values, 0.4)

    def parameter(self, values, kind=None):
        """A shape, an axis or the like. A few arrive only with the run."""
        return self.tensor(kind or self.parameter_kind(), np.shape(values), values, constant=0.85)

    def parameter_kind(self):
        return INT64 if self.chance(0.1) else INT32

    def number(self, value):
        """One integer, which converters write as a scalar or as a vector."""
        return self.parameter([value] if self.chance(0.3) else value)

    def floats(self, shape, spread=1.0, constant=0.9):
        """Finite weights."""
        return self.tensor(FLOAT, shape, self._arrays.standard_normal(shape) * spread, constant)
