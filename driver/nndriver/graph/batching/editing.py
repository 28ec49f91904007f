"""What the rewrites that ready a batch-1 model have in common."""

from dataclasses import replace

from nndriver.formats.model import Model
from nndriver.formats.tflite.builder import SubgraphBuilder
from nndriver.graph.validation import validate
from nndriver.model.subgraph import Operand
from nndriver.model.types import Lifetime, OperandType, Shape

INT32 = OperandType.TENSOR_INT32


class Editor:
    """Writes a model's operations again. Its operands keep their numbers."""

    def __init__(self, model: Model) -> None:
        self._source, self._valid = model, validate(model)
        self._facts = self._valid.likely()[0]
        self._writers = {
            index: each for each in self._valid.bindings if each for index in each.outputs
        }
        self._build = build = SubgraphBuilder()
        build.operands += model.main.operands
        for index in model.main.outputs:
            temporary = Lifetime.TEMPORARY_VARIABLE
            build.operands[index] = replace(build.operands[index], lifetime=temporary)
        self._reshapes: dict[tuple[int, Shape], int] = {}

    def _reshaped(self, index: int, shape: Shape) -> int:
        if (index, shape) not in self._reshapes:
            extents = self._build.constant(INT32, shape)
            self._reshapes[index, shape] = self._apply("RESHAPE", index, extents)
        return self._reshapes[index, shape]

    def _apply(self, kind: str, *inputs: int, to: OperandType | None = None) -> int:
        """The result has the first input's type, unless `to` gives another."""
        like = Operand(to, None, Lifetime.NO_VALUE) if to else self._build.operands[inputs[0]]
        result = self._build.like(replace(like, default_shape=None))
        self._build.emit(kind, inputs, [result])
        return result
