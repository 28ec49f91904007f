"""Reads video and sound, and writes video."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nndriver.errors import require
from nndriver.model.types import Array
from nndriver.tools.media.access import media_extra, reading, writing

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"})
SOUND_SUFFIXES = frozenset({".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav"})

_USUAL_FRAME_RATE = Fraction(25)


class Frame(NamedTuple):
    image: Image.Image
    time: float
    """In seconds from the first frame."""
    rate: Fraction
    progress: float
    """The part of the video that is before it, or 0 if the length is unknown."""


def _av() -> Any:
    with media_extra("video or sound"):
        import av
    return av


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # FFmpeg would take a name with a colon for a URL, and follow those in a playlist.
    options = {"protocol_whitelist": "none"}
    av = _av()
    with (
        reading(),
        path.open("rb") as file,
        av.open(file, options=options, metadata_errors="replace") as container,
    ):
        yield container


def read_frames(path: Path) -> Iterator[Frame]:
    """Upright, as a player shows them."""
    with _opened(path) as container:
        require(container.streams.video, "it has no video")
        stream, start, count = container.streams.video[0], None, 0
        stream.thread_type = "AUTO"
        rate = stream.average_rate or stream.guessed_rate or _USUAL_FRAME_RATE
        seconds = (container.duration or 0) / 1e6
        for count, frame in enumerate(container.decode(stream), 1):
            time = float((count - 1) / rate) if frame.time is None else frame.time
            start = time if start is None else start
            image = Image.fromarray(frame.to_ndarray(format="rgb24"))
            image = image.rotate(frame.rotation, expand=True) if frame.rotation else image
            yield Frame(image, time - start, rate, seconds and min((time - start) / seconds, 1))
        require(count, "it has no frames")


def read_sound(path: Path, rate: int, channels: int) -> Array:
    """[time, channels] from -1 to 1. Other channels than those wanted are mixed into one."""
    with _opened(path) as container:
        require(container.streams.audio, "it has no sound")
        resampler, parts = _av().AudioResampler("flt", rate=rate), []

        def add(frame: Any) -> None:
            for each in resampler.resample(frame):
                part = each.to_ndarray().reshape(each.samples, -1)
                is_wanted = part.shape[1] == channels
                parts.append(part if is_wanted else part.mean(1, keepdims=True).repeat(channels, 1))

        for frame in container.decode(audio=0):
            add(frame)
        add(None)  # The resampler holds back the last samples.
        require(parts, "it has no samples")
        sound = np.concatenate(parts)
        require(np.isfinite(sound).all(), "some of its samples are not numbers")
        return sound


class VideoWriter:
    """The file's extension decides the container and the codec."""

    def __init__(self, path: Path, size: tuple[int, int], rate: Fraction) -> None:
        self._path, self._av = path, _av()
        with writing(path):
            self._container = self._av.open(str(path.absolute()), "w")
            self._stream = self._container.add_stream(self._container.default_video_codec, rate)
        # Players expect colour at half the resolution, which needs even sides.
        self._stream.width, self._stream.height = (side + side % 2 for side in size)
        self._stream.pix_fmt = "yuv420p"

    def add(self, image: Image.Image) -> None:
        with writing(self._path):
            self._container.mux(self._stream.encode(self._av.VideoFrame.from_image(image)))

    def close(self) -> None:
        with writing(self._path), self._container:
            self._container.mux(self._stream.encode())
