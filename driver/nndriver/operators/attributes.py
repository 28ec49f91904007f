"""The typed attributes of graph nodes. Pairs are (height, width); axes are never negative."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from nndriver.model.content import Content
from nndriver.model.narrow import Encoding

Pair = tuple[int, int]


@dataclass(frozen=True)
class Clamp:
    """CLAMP. The bounds are real values, and may be infinite."""

    low: float
    high: float


@dataclass(frozen=True)
class Window:
    """Convolutions and pools."""

    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    """Padding at the top and the left. The output's shape implies the rest."""


@dataclass(frozen=True)
class VolumeWindow:
    """CONV_3D and CONV_3D_TRANSPOSE. Each field is (depth, height, width)."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]


@dataclass(frozen=True)
class Progression:
    """RANGE."""

    start: float
    delta: float


@dataclass(frozen=True)
class Extents:
    """The result of BROADCAST_ARGS, and the lengths of RFFT2D's transform."""

    values: tuple[int, ...]


@dataclass(frozen=True)
class Reduce:
    axes: tuple[int, ...]
    """Ascending and distinct."""


@dataclass(frozen=True)
class RunningSum:
    """CUMSUM."""

    axis: int
    exclusive: bool
    reverse: bool


@dataclass(frozen=True)
class Softmax:
    axis: int
    beta: float


@dataclass(frozen=True)
class Top:
    """TOPK_V2."""

    later_first: bool
    """How equals are ordered: the HAL puts the later one first, and LiteRT the earlier."""


@dataclass(frozen=True)
class Axis:
    axis: int


@dataclass(frozen=True)
class Pad:
    before: tuple[int, ...]
    """For each axis. The output's shape implies the padding after."""
    value: float | None = None
    """As stored. None is the value of the node's second input, or without one, a real zero."""


@dataclass(frozen=True)
class Transpose:
    permutation: tuple[int, ...]


@dataclass(frozen=True)
class Blocks:
    """Operators that move blocks between space and depth or batch."""

    size: tuple[int, ...]
    """For each spatial axis."""
    before: tuple[int, ...] = ()
    """What is cropped from, or padded to, the start of each spatial axis."""


@dataclass(frozen=True)
class Coefficient:
    """The alpha of ELU and LEAKY_RELU. For GELU, non-zero asks for the tanh approximation."""

    value: float


@dataclass(frozen=True)
class Cast:
    """CAST works on stored values. Floats are truncated, and saturate."""

    wraps: bool
    """Whether an integer that does not fit wraps, as in LiteRT, or saturates, as in the HAL."""


@dataclass(frozen=True)
class Slice:
    """For each axis of the input: the first index, the step, and how many are taken."""

    start: tuple[int, ...]
    step: tuple[int, ...]
    count: tuple[int, ...]


@dataclass(frozen=True)
class Gather:
    axis: int
    batch_axes: int = 0


@dataclass(frozen=True)
class Spacing:
    """STABLEHLO_PAD and DILATE: how many values go around each axis, and between its elements.

    A negative margin crops.
    """

    before: tuple[int, ...]
    after: tuple[int, ...]
    between: tuple[int, ...]


@dataclass(frozen=True)
class SlidingFold:
    """REDUCE_WINDOW, whose second input starts each fold."""

    fold: str
    """ADD, MUL, MINIMUM or MAXIMUM."""
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    spacing: Spacing
    """It has been applied by the time that a backend sees the node."""


@dataclass(frozen=True)
class IndexedWindows:
    """STABLEHLO_GATHER and STABLEHLO_SCATTER. Each vector of indexes is the start of a window."""

    window_axes: tuple[int, ...]
    """Of the result or the updates. Their other axes are those of the indexes."""
    dropped_axes: tuple[int, ...]
    """Of the input. A window is one element thick there, and lacks them."""
    index_map: tuple[int, ...]
    """The input's axis for each element of a vector."""
    vector_axis: int
    fold: str = ""


@dataclass(frozen=True)
class Mirror:
    before: tuple[int, ...]
    repeats_edge: bool


@dataclass(frozen=True)
class Resize:
    align_corners: bool
    half_pixel_centers: bool


@dataclass(frozen=True)
class Dense:
    """FULLY_CONNECTED."""

    asymmetric_inputs: bool = False
    """How LiteRT would quantize float data to meet quantized weights."""


@dataclass(frozen=True)
class NarrowWeights:
    """WEIGHT_ONLY_FULLY_CONNECTED (data, weights, scales, zero points, bias), and
    WEIGHT_ONLY_GATHER (indexes, weights, scales, zero points).

    A weight stands for (stored - zero point) * scale. Scales and zero points are constants of
    [rows, blocks], whose blocks divide a row evenly. Float weights have neither.
    """

    encoding: Encoding
    depth: int
    """How many weights a row has."""
    may_round_data: bool = False
    """The model lets a product round its data to 8 bits first, as dynamic-range files do."""


@dataclass(frozen=True)
class Norm:
    """RMS_NORM (data, gain) and LAYER_NORM (data, gain, bias), over the last axis."""

    epsilon: float
    """Added to the mean square, under the root."""


@dataclass(frozen=True)
class Attention:
    """ATTENTION: softmax(scale * queries . keys + mask) . values, which is [B, T, H, E].

    Queries are [B, T, H, D], keys [B, S, G, D] and values [B, S, G, E]. Head h reads group
    h // (H / G). The optional mask has rank 4, and broadcasts to [B, H, T, S].
    """

    scale: float
    logit_cap: float = 0.0
    """Unless it is 0, a scaled score x becomes cap * tanh(x / cap) before the mask is added."""


@dataclass(frozen=True)
class MatrixProduct:
    transpose_first: bool
    transpose_second: bool
    asymmetric_inputs: bool


@dataclass(frozen=True)
class LocalResponse:
    axis: int
    radius: int
    bias: float
    alpha: float
    beta: float


@dataclass(frozen=True)
class Recurrence:
    activation: int
    """0 none, 1 RELU, 2 RELU1, 3 RELU6, 4 TANH or 6 LOGISTIC."""
    time_major: bool
    merge_outputs: bool
    cell_clip: float
    projection_clip: float
    rank: int
    asymmetric_inputs: bool


@dataclass(frozen=True)
class QuantizedRecurrence:
    """QUANTIZED_LSTM and QUANTIZED_SEQUENCE_LSTM. A clip of 0 is none."""

    cell_clip: float
    projection_clip: float
    gate_scales: tuple[float, ...]
    """Of what enters the layer normalization of the input, forget, cell and output gate."""
    hidden_scale: float
    hidden_zero_point: int
    time_major: bool = False


@dataclass(frozen=True)
class Normalization:
    gamma: float
    beta: float
    epsilon: float


@dataclass(frozen=True)
class Shuffle:
    axis: int
    groups: int


@dataclass(frozen=True)
class Projection:
    """LSH_PROJECTION."""

    dense: bool
    offsets: bool
    """Whether each function's signature is moved into a range of its own."""


@dataclass(frozen=True)
class Regions:
    """ROI_ALIGN and ROI_POOLING."""

    scale: tuple[float, float]
    """From a box's coordinates to the feature map's, as float32 values."""
    samples: Pair = (0, 0)
    """The points that ROI_ALIGN averages in a bin. 0 is one for each pixel that the bin spans."""


@dataclass(frozen=True)
class Keypoints:
    channels_first: bool


@dataclass(frozen=True)
class Suppression:
    """BOX_WITH_NMS_LIMIT."""

    score_threshold: float
    limit: int | None
    """For each image."""
    kernel: Literal["hard", "linear", "gaussian"]
    overlap_threshold: float
    sigma: float
    lowered_score_threshold: float


@dataclass(frozen=True)
class Overlaps:
    """NON_MAX_SUPPRESSION, whose outputs are indexes, their scores if it has three, and a count."""

    overlap_threshold: float
    score_threshold: float
    sigma: float
    """Unless it is 0, an overlap x under the threshold scales a score by exp(-x² / 2 sigma)."""


@dataclass(frozen=True)
class Proposals:
    stride: tuple[float, float]
    candidate_limit: int | None
    limit: int | None
    overlap_threshold: float
    min_size: float
    channels_first: bool


@dataclass(frozen=True)
class Detection:
    """DETECTION_POSTPROCESSING, and its .tflite form."""

    max_detections: int
    classes_per_detection: int
    detections_per_class: int
    class_count: int
    per_class: bool
    """Whether boxes suppress each other only within a class."""
    score_threshold: float
    overlap_threshold: float
    scales: tuple[float, ...]
    """Of y, x, height and width."""
    first_label: int = 0
    """What the first class after the background is called."""


@dataclass(frozen=True, init=False)
class Opaque:
    """A .tflite file whose inputs and outputs are the node's."""

    shared_content: Content = field(repr=False)
    """The file with no copy made: `bytes`, or a read-only mapping if it is large."""
    working_bytes: int | None = None
    """What its tensors take in a run, if the driver's own rules have checked all that is in it."""
    subgraph: int = 0
    """The one to run. Only a backend with `runs_any_subgraph` is offered another than the first."""

    def __init__(
        self,
        content: Content = b"",
        working_bytes: int | None = None,
        *,
        shared_content: Content | None = None,
        subgraph: int = 0,
    ) -> None:
        """`content` is the released name. `dataclasses.replace` passes the field's own."""
        object.__setattr__(self, "shared_content", content or shared_content or b"")
        object.__setattr__(self, "working_bytes", working_bytes)
        object.__setattr__(self, "subgraph", subgraph)

    @cached_property
    def content(self) -> bytes:
        """The file as `bytes`, which for a large one is a copy."""
        return self.shared_content[:]
