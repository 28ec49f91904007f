"""Checks a model's results: against the reference backend, and against LiteRT itself."""

from nndriver.tools.verify.against_litert import Comparison, OutputCheck, compare_with_litert
from nndriver.tools.verify.against_reference import Check, Verifier, difference, telling_inputs

__all__ = [
    "Check",
    "Comparison",
    "OutputCheck",
    "Verifier",
    "compare_with_litert",
    "difference",
    "telling_inputs",
]
