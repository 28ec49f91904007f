"""`Interpreter` and its signature runners, on a device in this process or behind a socket."""

import enum
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nndriver.interpreter.delegates import server_of
from nndriver.interpreter.devices import choose_device
from nndriver.interpreter.engine import Engine, ModelPath
from nndriver.interpreter.errors import DriverValueError, raised_as, value_error
from nndriver.interpreter.tensors import Details, Tensors
from nndriver.model.types import Array


class OpResolverType(enum.Enum):
    """LiteRT's sets of CPU kernels. Here the backends decide, so it has no effect."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class SignatureRunner:
    """Runs one signature, with inputs and outputs by name."""

    def __init__(self, interpreter: "Interpreter", signature_key: str | None) -> None:
        engine = self._engine = interpreter._engine
        if signature_key is None or signature_key not in engine.file.signatures:
            names = list(engine.file.signatures)
            raise value_error(f"signature_key must be one of {names}, not {signature_key!r}")
        self._signature = engine.file.signatures[signature_key]
        self._tensors = engine.tensors[self._signature.subgraph]

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, Array]:
        signature = self._signature
        if inputs.keys() != signature.inputs.keys():
            raise value_error(f"the signature takes {list(signature.inputs)}, not {sorted(inputs)}")
        tensors = self._tensors
        values = {signature.inputs[name]: value for name, value in inputs.items()}
        if not (are_usual := tensors.fit(values)):
            for index, value in values.items():
                tensors.resize(index, np.shape(value), strict=False)
            self._engine.allocate(signature.subgraph)
        put = tensors.store if are_usual else tensors.write
        for index, value in values.items():
            put(index, value, may_borrow=True)
        self._engine.invoke(signature.subgraph)
        return {name: tensors.hand_out(index) for name, index in signature.outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._tensors.details(i) for name, i in self._signature.inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._tensors.details(i) for name, i in self._signature.outputs.items()}


class Interpreter:
    """Behaves as LiteRT's does. Like it, one interpreter serves one thread at a time.

    `compute` and `server` default to NNDRIVER_COMPUTE and NNDRIVER_SERVER. LiteRT's options for
    threads and kernels are accepted, and have no effect.
    """

    def __init__(
        self,
        model_path: ModelPath | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: object = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        *_: bool,  # LiteRT's further options all concern its delegates.
        compute: str | Sequence[str] | None = None,
        server: str | None = None,
        **experimental: object,
    ) -> None:
        for name in experimental:
            if not name.startswith("experimental_"):
                raise TypeError(f"Interpreter() got an unexpected keyword argument {name!r}")
        if bool(model_path) == bool(model_content):
            raise value_error("give exactly one of model_path and model_content")
        delegated_to = server_of(experimental_delegates or ())
        device = choose_device(compute, server if compute or server else delegated_to)
        with raised_as(DriverValueError):
            self._engine = Engine(
                device, model_path, model_content, experimental_preserve_all_tensors
            )
            # Scripts that try a delegate, and fall back to another file, expect the error now.
            if experimental_delegates and self._engine.foreign_hardware:
                self._engine.allocate(0)
        self._tensors = self._engine.tensors[0]

    def allocate_tensors(self) -> None:
        self._engine.allocate(0)

    def invoke(self) -> None:
        self._engine.invoke(0)

    def get_input_details(self) -> list[Details]:
        return [self._tensors.details(index) for index in self._tensors.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._tensors.details(index) for index in self._tensors.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        tensors = self._tensors_of(subgraph_index)
        return [tensors.details(index) for index in range(len(tensors.shapes))]

    def num_subgraphs(self) -> int:
        return len(self._engine.tensors)

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        self._tensors.write(int(tensor_index), value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        return self._tensors_of(subgraph_index).view(int(tensor_index)).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor's own buffer, which is good until the next run."""
        return lambda: self._tensors.own_view(int(tensor_index))

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        self._tensors.resize(int(input_index), tuple(map(int, tensor_size)), strict)

    def reset_all_variables(self) -> None:
        self._engine.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            name: {side: list(tensors) for side, tensors in each.items()}
            for name, each in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        if signature_key is None and len(self._engine.file.signatures) == 1:
            (signature_key,) = self._engine.file.signatures
        return SignatureRunner(self, signature_key)

    # LiteRT marks the next four as experimental, but many scripts call them.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            name: {"inputs": dict(each.inputs), "outputs": dict(each.outputs)}
            for name, each in self._engine.file.signatures.items()
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        return self._tensors_of(subgraph_index).details(int(tensor_index))

    def _get_op_details(self, op_index: int) -> Details:
        return self._tensors.operator_details(int(op_index))

    def _get_ops_details(self) -> list[Details]:
        return [*map(self._get_op_details, range(len(self._tensors.operators)))]

    def _tensors_of(self, subgraph: int) -> Tensors:
        if not 0 <= subgraph < self.num_subgraphs():
            raise value_error(f"subgraph_index is out of range: {subgraph}")
        return self._engine.tensors[subgraph]


class InterpreterWithCustomOps(Interpreter):
    """A registerer is native code for LiteRT's own interpreter, so it is not called."""

    def __init__(
        self, custom_op_registerers: Sequence[object] | None = None, **options: Any
    ) -> None:
        if custom_op_registerers:
            warnings.warn(
                "nndriver does not load custom operators, and refuses a model that needs one",
                stacklevel=2,
            )
        super().__init__(**options)
