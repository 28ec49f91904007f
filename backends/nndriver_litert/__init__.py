"""LiteRT on the CPU, with XNNPACK."""

from nndriver_litert.backend import LiteRTBackend

__all__ = ["LiteRTBackend"]
