"""A drawn graph as plain data."""

from dataclasses import dataclass, field, replace

import numpy as np

# Types that NumPy lacks are held in the next wider one.
_HELD_AS = {"INT4": "int8", "INT2": "int8", "UINT4": "uint8", "BFLOAT16": "float32"}
_HELD_AS |= {"FLOAT8_E4M3FN": "uint8", "FLOAT8_E5M2": "uint8", "STRING": "object"}
SUB_BYTE_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}


@dataclass(frozen=True)
class Kind:
    """One of the schema's tensor types, with its quantization."""

    type: str
    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    axis: int = 0

    @property
    def dtype(self):
        return np.dtype(_HELD_AS.get(self.type, self.type.lower()))

    @property
    def scale(self):
        return self.scales[0] if self.scales else 0.0

    @property
    def zero_point(self):
        return self.zero_points[0] if self.zero_points else 0

    @property
    def limits(self):
        if bits := SUB_BYTE_BITS.get(self.type):
            low = -(2 ** (bits - 1)) if self.dtype.kind == "i" else 0
            return low, low + 2**bits - 1
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    def quantized(self, scale, zero_point=0):
        return Kind(self.type, (float(np.float32(scale)),), (zero_point,))

    def __str__(self):
        return "q" * bool(self.scales) + self.type.lower() + "[]" * (len(self.scales) > 1)


FLOAT, INT32, INT64, BOOL = map(Kind, ("FLOAT32", "INT32", "INT64", "BOOL"))


@dataclass(eq=False)
class Tensor:
    kind: Kind
    role: str = "computed"
    """Or: input, constant, variable."""
    value: np.ndarray | None = None
    """For a computed tensor, what LiteRT gives."""
    stated_rank: int = 0
    """For a kernel that reads its result's rank from the file."""

    @property
    def shape(self):
        return self.value.shape

    @property
    def rank(self):
        return self.value.ndim

    def real(self):
        """What the stored values stand for, in float64."""
        kind, value = self.kind, self.value.astype(np.float64)
        if len(kind.scales) < 2:
            return (value - kind.zero_point) * (kind.scale or 1)
        along = [-1 if axis == kind.axis else 1 for axis in range(self.rank)]
        return (value - np.reshape(kind.zero_points, along)) * np.reshape(kind.scales, along)


@dataclass(eq=False)
class Step:
    """One operator. An omitted input is None, and an option that is a Graph names a subgraph."""

    name: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    table: str | None = None
    options: dict = field(default_factory=dict)
    intermediates: list[Tensor] = field(default_factory=list)

    @property
    def given(self):
        return [each for each in self.inputs if each is not None]

    def on(self, values):
        """The step with other values for some of its inputs."""
        copies = {x: replace(x, value=values[x]) for x in self.given if x in values}
        return replace(self, inputs=[copies.get(each, each) for each in self.inputs])

    def __str__(self):
        sides = (dict.fromkeys(str(x.kind) for x in side) for side in (self.given, self.outputs))
        return f"{self.name} " + " -> ".join(map(", ".join, sides))


@dataclass(eq=False)
class Graph:
    steps: list[Step]
    inputs: list[Tensor]
    outputs: list[Tensor]
    states_shapes: bool = False
    """Otherwise the file leaves the shapes of computed tensors to the runtime."""
    free_axis: int | None = None
    """The file gives its inputs an extent of 1 on this axis, and they are resized."""

    @classmethod
    def of(cls, steps, **details):
        """Its outputs are the tensors that no step reads."""
        read = dict.fromkeys(each for step in steps for each in step.given)
        written = dict.fromkeys(each for step in steps for each in step.outputs)
        inputs = [x for x in read if x not in written and x.role in ("input", "computed")]
        return cls(steps, inputs, [each for each in written if each not in read], **details)

    @property
    def arrays(self):
        return [each.value for each in self.inputs]
