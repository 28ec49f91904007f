"""Drop-ins for LiteRT's `Interpreter` and `CompiledModel`. See docs/litert.md."""

from nndriver.interpreter.compiled_model import CompiledModel
from nndriver.interpreter.delegates import Delegate, load_delegate
from nndriver.interpreter.interpreter import (
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
)
from nndriver.interpreter.tensor_buffer import TensorBuffer

__all__ = [
    "CompiledModel",
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "TensorBuffer",
    "load_delegate",
]
