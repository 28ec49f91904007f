"""Runs a batch-1 model on many rows at once, where that provably changes no row's result.

`rewriting` only guesses the constants that the larger batch needs. `proof` then compares the nodes
of both models, so a wrong guess or an unknown operator ends in a refusal.
"""

from dataclasses import replace
from numbers import Integral

from nndriver.budget import OBJECT_BYTES, Charge
from nndriver.errors import located, require
from nndriver.formats.model import Model
from nndriver.garbage import rare_collections
from nndriver.graph.batching.first_axis import with_first_axis
from nndriver.graph.batching.rewriting import Rewriter
from nndriver.graph.batching.variables import repeated_initializer, variable_shapes
from nndriver.graph.validation import validate
from nndriver.model.types import UNKNOWN, Shape, is_known, shape_text


@rare_collections()
def with_batch(model: Model, batch: int) -> Model:
    """A model whose inputs and outputs are those of `batch` runs, joined along the first axis."""
    require(isinstance(batch, Integral) and batch >= 1, f"a batch must be 1 or more, not {batch!r}")
    if batch == 1:
        return model
    validate(model)
    batch, describe = int(batch), model.main.describe_operation
    with located(f"the model cannot run at batch {batch}"):
        shapes = [_one_row(model, position) for position in range(len(model.inputs))]
        model, origins = with_first_axis(model)
        variables, held = model.variables, variable_shapes(model)
        shapes += [held[name] for name in variables.read]
        charge = Charge(
            (len(model.main.operands) + len(model.main.operations)) * OBJECT_BYTES, "the model"
        )
        rewriter = Rewriter(validate(model), shapes, batch, charge)
        main = rewriter.subgraph(lambda position: describe(origins[position]))
        for name, index in zip(variables.written, main.outputs[len(model.outputs) :], strict=True):
            require(rewriter.row_shape(index) == held[name], f"the variable {name} changes shape")
        variables = replace(variables, initializer=repeated_initializer(variables, batch))
        result = replace(model, main=main, variables=variables, whole_file=None, batch=batch)
        charge.tie_to(result)
        validate(result)
    return result


def _one_row(model: Model, position: int) -> Shape:
    operand = model.main.operands[model.inputs[position]]
    shape = operand.default_shape or operand.shape
    fault = f"input {position} has the shape {shape_text(shape)}"
    require(shape and shape[0] in (1, UNKNOWN), f"{fault}, which does not start with a batch of 1")
    row = (1, *(shape or ())[1:])
    require(is_known(row), f"{fault}, which has a free extent")
    return row
