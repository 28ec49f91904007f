"""The user's choices of how photos and sound become tensors."""

from dataclasses import dataclass
from enum import StrEnum


class Resize(StrEnum):
    STRETCH = "stretch"
    PAD = "pad"
    CROP = "crop"


class Features(StrEnum):
    WAVEFORM = "waveform"
    MFCC = "mfcc"
    MFCC_40MS = "mfcc-40ms"
    LOG_MEL = "log-mel"
    MICRO = "micro"
    SPECTRUM = "spectrum"


@dataclass(frozen=True)
class Scaling:
    """A pixel from 0 to 255 becomes `low + pixel / 255 * (high - low)`."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    """For all channels, or for each."""
    origin: str
    """Where it comes from, in words."""

    @classmethod
    def normalizing(
        cls, mean: tuple[float, ...], deviation: tuple[float, ...], origin: str
    ) -> "Scaling":
        count = max(len(mean), len(deviation))
        pairs = [(mean[at % len(mean)], deviation[at % len(deviation)]) for at in range(count)]
        return cls(tuple(-m / d for m, d in pairs), tuple((255 - m) / d for m, d in pairs), origin)

    def __str__(self) -> str:
        ranges = (f"{a + 0:.4g} to {b:.4g}" for a, b in zip(self.low, self.high, strict=True))
        return f"pixels scaled to {', '.join(dict.fromkeys(ranges))} ({self.origin})"


@dataclass(frozen=True)
class Preprocessing:
    """None leaves a choice to the model's metadata, and then to its shape."""

    scaling: Scaling | None = None
    resize: Resize = Resize.STRETCH
    sample_rate: int | None = None
    features: Features | None = None
    hop: float | None = None
    """Seconds from one window of sound to the next."""
