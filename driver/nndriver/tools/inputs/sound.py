"""Cuts a recording into windows, and turns each into a model's input."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nndriver.decoding.values import quantized
from nndriver.errors import invalid, require
from nndriver.formats.metadata import Metadata
from nndriver.interface import TensorInfo
from nndriver.model.types import UNKNOWN, Array, Shape, shape_text
from nndriver.tools.inputs import features
from nndriver.tools.inputs.preprocessing import Features, Preprocessing
from nndriver.tools.media.recordings import read_sound

_USUAL_RATE = 16000
_LEAST_WAVEFORM = 2000  # A shorter vector is more likely to be features.
_FLAT_MFCC = (49, 10)  # One second, in TensorFlow's and Arm's examples of keyword spotting.
_MOST_COEFFICIENTS = 20
_WORDS = {
    Features.WAVEFORM: "the waveform",
    Features.MFCC: "at full volume, MFCCs of 30 ms every 20 ms",
    Features.MFCC_40MS: "MFCCs of 40 ms every 20 ms",
    Features.LOG_MEL: "128 mel bands in decibels, of 1024 samples every 512",
    Features.MICRO: "40 bands of TFLite Micro's front end every 10 ms",
    Features.SPECTRUM: "the magnitudes of the spectrum",
}


def _features_by_shape(extents: Shape) -> Features | None:
    match extents:
        case (size,) if size > 64 and (size - 1).bit_count() == 1:
            return Features.SPECTRUM
        case (size,) if size == UNKNOWN or size >= _LEAST_WAVEFORM:
            return Features.WAVEFORM
        case (size,) if size == math.prod(_FLAT_MFCC):
            return Features.MFCC_40MS
        case (size,) if size > features.LOG_MEL_BANDS and size % features.LOG_MEL_BANDS == 0:
            return Features.LOG_MEL
        case (frames, features.MICRO_BANDS) if frames > 0:
            return Features.MICRO
        case (frames, count) if frames > count and 2 < count <= _MOST_COEFFICIENTS:
            return Features.MFCC
    return None


class SoundEncoder:
    def __init__(self, info: TensorInfo, choices: Preprocessing, metadata: Metadata) -> None:
        shape = info.shape or (UNKNOWN,)
        self._info, self._shape = info, shape if len(shape) == 1 else (1, *shape[1:])
        extents = tuple(each for each in self._shape if each != 1) or (1,)
        stated = Features.WAVEFORM if metadata.sample_rate else None
        chosen = choices.features or stated or _features_by_shape(extents)
        if chosen is None:
            require(shape[-1] != 3, f"the model takes images of {shape_text(shape)}, not sound")
            raise invalid(
                f"the model takes {shape_text(info.shape)}, and does not say what that is of a "
                f"sound. If it is one of {', '.join(Features)}, name it with --features"
            )
        self._features = chosen
        self._rate = choices.sample_rate or metadata.sample_rate or _USUAL_RATE
        self._channels = (metadata.channels or 1) if chosen is Features.WAVEFORM else 1
        self._size = UNKNOWN if UNKNOWN in extents else math.prod(extents)
        self._length, self._per_second = self._window(extents)
        usual_hop = self._length // 4 if chosen is Features.SPECTRUM else self._length
        self._hop = max(round(choices.hop * self._per_second), 1) if choices.hop else usual_hop

        rate = f"{self._rate} Hz"
        if not choices.sample_rate:
            rate += " (from the model's metadata)" if stated else " (assumed: see --sample-rate)"
        windows = "whole"
        if self._size != UNKNOWN:
            length, hop = self._length / self._per_second, self._hop / self._per_second
            windows = f"windows of {length:.3g} s every {hop:.3g} s"
        what = _WORDS[chosen]
        if not (choices.features or stated):
            what += f" (--features {chosen}, a guess from the input's shape)"
        channels = "mono" if self._channels == 1 else f"{self._channels} channels"
        self.description = f"{channels}, {rate}, {windows}, {what}"

    def _window(self, extents: Shape) -> tuple[int, float]:
        """Its length in samples, or in frames of features, and how many of those a second has."""
        size, kind, rate = self._size, self._features, self._rate
        if kind is Features.WAVEFORM and size == UNKNOWN:
            return UNKNOWN, rate
        bands = {
            Features.WAVEFORM: self._channels,
            Features.LOG_MEL: features.LOG_MEL_BANDS,
            Features.MICRO: features.MICRO_BANDS,
            Features.SPECTRUM: size,
        }.get(kind, extents[-1] if len(extents) > 1 else _FLAT_MFCC[1])
        fault = f"--features {kind} does not fit an input of {shape_text(self._info.shape)}"
        require(size > 1 and size % bands == 0, fault)
        self._bands, frames = bands, size // bands
        match kind:
            case Features.WAVEFORM:
                return frames, rate
            case Features.SPECTRUM:
                require(len(extents) == 1 and size > 2, fault)
                return 2 * (size - 1), rate
            case Features.LOG_MEL:
                return frames, rate / features.LOG_MEL_STEP
            case Features.MICRO:
                require(rate == features.MICRO_RATE, f"--features {kind} needs 16000 Hz")
                return frames, 1 / features.MICRO_STEP
        return (frames + 1) * round(features.MFCC_STEP * rate), rate

    def encode(self, path: Path) -> Iterator[tuple[Array, float, float]]:
        """Gives each window's row of the input, its start in seconds, and that as a fraction."""
        series = read_sound(path, self._rate, self._channels)
        if self._features is Features.LOG_MEL:
            series = features.log_mel(series[:, 0], self._rate)
        elif self._features is Features.MICRO:
            series = features.micro(series[:, 0])
        require(len(series), "it is too short")
        length = len(series) if self._size == UNKNOWN else self._length
        is_samples = self._features not in (Features.LOG_MEL, Features.MICRO)
        # A last window that would hold almost nothing new is left out.
        hop = length if self._size == UNKNOWN else self._hop
        least = max(length - hop, 0) + min(hop, length) // 4 if is_samples else length - 1
        for start in range(0, max(len(series) - least, 1), hop):
            window = series[start : start + length]
            missing = ((0, length - len(window)), (0, 0))
            window = np.pad(window, missing) if is_samples else np.pad(window, missing, "edge")
            row = quantized(self._of_window(window), self._info).reshape(self._shape)
            yield row, start / self._per_second, start / len(series)

    def _of_window(self, window: Array) -> Array:
        match self._features:
            case Features.MFCC:
                clip = window[:, 0] / (window.max() if window.max() > 0 else 1)
                return features.mfcc(clip, self._rate, 0.03, self._bands, 1e-6)
            case Features.MFCC_40MS:
                return features.mfcc(window[:, 0], self._rate, 0.04, self._bands, 1e-12)
            case Features.SPECTRUM:
                return np.abs(np.fft.rfft(window[:, 0]))
            case Features.WAVEFORM if self._info.dtype.kind == "i" and not self._info.scale:
                return window * 2**15  # Plain integers are 16-bit samples.
        return window
