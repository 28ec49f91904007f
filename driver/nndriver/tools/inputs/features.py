"""The usual features of sound that small models are trained on."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nndriver.model.types import Array
from nndriver.tools.media.access import media_extra

MFCC_STEP, MICRO_STEP = 0.02, 0.01  # Seconds.
MICRO_BANDS, MICRO_RATE = 40, 16000
LOG_MEL_BANDS, LOG_MEL_STEP = 128, 512  # Samples.

_MFCC_BANDS, _MFCC_HERTZ = 40, (20, 4000)


def magnitudes(signal: Array, length: int, step: int, size: int) -> Array:
    """[frames, size // 2 + 1], with a periodic Hann window of `length` samples."""
    frames = sliding_window_view(signal, length)[::step] * np.hanning(length + 1)[:-1]
    return np.abs(np.fft.rfft(frames, size))


def mfcc(clip: Array, rate: int, seconds: float, count: int, floor: float) -> Array:
    """[frames, count], as TensorFlow defines them, from windows of so many seconds."""
    length = round(seconds * rate)
    size = 1 << (length - 1).bit_length()
    lowest, highest = _htk_mel(np.array(_MFCC_HERTZ))
    edges = np.linspace(lowest, highest, _MFCC_BANDS + 2)
    filters = _triangles(edges, _htk_mel(np.fft.rfftfreq(size, 1 / rate)))
    bands = np.log(magnitudes(clip, length, round(MFCC_STEP * rate), size) @ filters.T + floor)
    angles = np.outer(np.arange(_MFCC_BANDS) + 0.5, np.arange(count)) * np.pi / _MFCC_BANDS
    return np.asarray(bands @ np.cos(angles) * np.sqrt(2 / _MFCC_BANDS))


def log_mel(signal: Array, rate: int) -> Array:
    """[frames, 128] in decibels, with librosa's filters, as the DCASE baselines take them."""
    size = 2 * LOG_MEL_STEP
    # Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there.
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / growth, LOG_MEL_BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    areas = (edges[2:] - edges[:-2]) / 2
    filters = _triangles(edges, np.fft.rfftfreq(size, 1 / rate)) / areas[:, None]
    power = magnitudes(np.pad(signal, size // 2, "reflect"), size, LOG_MEL_STEP, size) ** 2
    return np.asarray(10 * np.log10(power @ filters.T + np.finfo(float).eps))


def micro(signal: Array) -> Array:
    """[frames, 40], from TFLite Micro's audio front end as microWakeWord sets it up."""
    with media_extra("--features micro"):
        from pymicro_features import MicroFrontend

    step, frontend = round(MICRO_STEP * MICRO_RATE), MicroFrontend()
    samples = np.rint(signal * 2**15).clip(-(2**15), 2**15 - 1).astype(np.int16)
    steps = samples[: len(samples) // step * step].reshape(-1, step)
    values = [x for each in steps for x in frontend.process_samples(each.tobytes()).features]
    return np.reshape(values, (-1, MICRO_BANDS))


def _htk_mel(hertz: Array) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))


def _triangles(edges: Array, bins: Array) -> Array:
    """[bands, bins]. Each band rises from one edge to the next, and falls to the third."""
    return np.array([np.interp(bins, each, (0, 1, 0)) for each in sliding_window_view(edges, 3)])
