"""The kinds of run, by the names that `--run` takes."""

from enum import StrEnum


class Run(StrEnum):
    """The ways in which Android runs a case: as stored, and in three derived variants."""

    STORED = "stored"
    DYNAMIC_SHAPES = "dynamic-shapes"
    SHORT_BUFFER = "short-buffer"
    SIGNED_TWIN = "signed-twin"
