"""A drop-in for LiteRT's `Interpreter`."""

from nndriver.interpreter.interpreter import Interpreter, SignatureRunner

__all__ = ["Interpreter", "SignatureRunner"]
