"""The options with which `run`, `eval` and `compare` read files and results."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from nndriver.errors import require
from nndriver.tools.inputs import preprocessing as choices
from nndriver.tools.results import kind

_PHOTOS, _SOUND, RESULTS = "Photos and video", "Sound", "Results"
_FROM_METADATA = "as in the model's metadata"


def _option(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


PixelRange = Annotated[
    tuple[float, float],
    _option(
        _PHOTOS,
        "What pixels become.",
        metavar="BLACK WHITE",
        show_default=f"{_FROM_METADATA}, or else 0 1",
    ),
]
Mean = Annotated[
    tuple[float, float, float] | None,
    _option(_PHOTOS, "Subtract this from pixels of 0 to 255.", metavar="R G B"),
]
Deviation = Annotated[
    tuple[float, float, float] | None,
    _option(_PHOTOS, "Then divide them by this.", metavar="R G B"),
]
Resize = Annotated[choices.Resize, _option(_PHOTOS, "How a photo gets the model's proportions.")]
SampleRate = Annotated[
    int | None,
    _option(
        _SOUND,
        "The model's rate in Hz, to which sound is converted.",
        min=4000,
        max=768000,
        show_default=f"{_FROM_METADATA}, or else 16000",
    ),
]
Features = Annotated[
    choices.Features | None,
    _option(
        _SOUND,
        f"What the model takes: {', '.join(choices.Features)}.",
        metavar="NAME",
        show_default="by its input's shape",
    ),
]
Hop = Annotated[
    float | None,
    _option(_SOUND, "From one window to the next.", metavar="SECONDS", show_default="a window"),
]
Labels = Annotated[
    Path | None, _option(RESULTS, "Class names, one to a line.", show_default="those in the model")
]
LabelsEncoding = Annotated[
    str | None,
    _option(RESULTS, "Of labels that are not Unicode, such as cp1252, gbk or shift_jis."),
]
Top = Annotated[int, _option(RESULTS, "How many of the best classes count.", min=1)]
Kind = Annotated[
    kind.Kind | None,
    _option(
        RESULTS,
        f"What the outputs are: {', '.join(kind.Kind)}.",
        metavar="NAME",
        show_default="by their shapes",
    ),
]
Threshold = Annotated[
    float | None,
    _option(
        RESULTS,
        "The lowest score of a box, a point or a mask's pixel.",
        min=0,
        max=1,
        show_default=f"{_FROM_METADATA}, or else 0.5",
    ),
]
Anchors = Annotated[
    Path | None,
    _option(RESULTS, "A detector's anchors, as .csv or .npy: centre x and y, width and height."),
]


def preprocessing(
    context: typer.Context,
    pixel_range: tuple[float, float],
    mean: tuple[float, ...] | None,
    deviation: tuple[float, ...] | None,
    resize: choices.Resize,
    sample_rate: int | None,
    features: choices.Features | None,
    hop: float | None,
) -> choices.Preprocessing:
    numbers = [*pixel_range, *(mean or ()), *(deviation or ()), hop or 0]
    require(all(map(math.isfinite, numbers)), "an option's value is not a finite number")
    require(hop is None or hop > 0, "--hop must be more than 0")
    scaling, source = None, context.get_parameter_source("pixel_range")
    if source is not None and source.name != "DEFAULT":
        require(not (mean or deviation), "--pixel-range cannot go with --mean or --std")
        scaling = choices.Scaling(pixel_range[:1], pixel_range[1:], "from --pixel-range")
    elif mean or deviation:
        require(all(deviation or ()), "--std cannot be 0")
        # PyTorch's figures, such as 0.485, are for pixels from 0 to 1.
        is_in_fractions = mean and deviation and 0 < max(mean) < 1 and max(deviation) < 1
        require(not is_in_fractions, "--mean and --std are for pixels to 255: multiply by 255")
        origin = "from --mean and --std"
        scaling = choices.Scaling.normalizing(mean or (0,), deviation or (1,), origin)
    return choices.Preprocessing(scaling, resize, sample_rate, features, hop)
