"""The first run of a named model, and what can be said of the model's shapes after it."""

import logging
from dataclasses import replace

import numpy as np

from nndriver.compiler.executable import Executable
from nndriver.engine.model import LoadedModel
from nndriver.engine.request import Request
from nndriver.engine.scheduler import Scheduler
from nndriver.errors import DriverError, ErrorStatus
from nndriver.formats.model import Model, TfliteSource
from nndriver.formats.tflite.reader import TfliteFile, integers
from nndriver.graph.batching import with_batch
from nndriver.interface import TensorInfo
from nndriver.model.types import UNKNOWN, Shape, fits, is_known

_NO_ROOM = (ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT)

_log = logging.getLogger(__name__)


def warm(name: str, model: LoadedModel, scheduler: Scheduler) -> list[Shape] | None:
    """The outputs' shapes, if it can run on zeros. A good model may well refuse those."""
    inputs = []
    for operand in model.executable.input_operands:
        shape, dtype = operand.default_shape or operand.shape, operand.type.dtype
        if shape and shape[0] == UNKNOWN:
            shape = (1, *shape[1:])
        if not is_known(shape):
            return None
        inputs.append(np.full(shape, b"", dtype) if dtype.hasobject else np.zeros(shape, dtype))
    try:
        return [each.shape for each in scheduler.run(Request(model, inputs, model_name=None))]
    except DriverError as error:
        if error.status in _NO_ROOM:
            raise
        _log.debug("the model %r does not run on zeros: %s", name, error, extra={"model": name})
        return None


def likely_outputs(
    model: Model, outputs: list[TensorInfo], seen: list[Shape] | None
) -> list[TensorInfo]:
    """A shape that only a run decides is as the file states it, unless the first run disagreed."""
    if all(each.shape is not None for each in outputs):
        return outputs
    stated, likely = _stated_shapes(model), []
    for position, info in enumerate(outputs):
        shape = stated.get(position)
        if seen and (shape is None or not fits(seen[position], shape)):
            shape = (UNKNOWN,) * len(seen[position])
        likely.append(replace(info, shape=shape) if info.shape is None else info)
    return likely


def has_batch_axis(
    executable: Executable, outputs: list[TensorInfo], seen: list[Shape] | None
) -> bool:
    """Whether the first axis of every tensor counts rows that cannot affect each other."""
    inputs = [each.shape or () for each in executable.inputs]
    stated = [each.shape or () for each in outputs]
    if (
        executable.is_stateful  # The steps of a sequence have one row each.
        or max(map(len, inputs), default=0) < 2
        or not all(shape and is_known(shape[1:]) for shape in inputs)
        or not all(shape and shape[0] == 1 for shape in seen or stated)
    ):
        return False
    try:
        with_batch(executable.model, 2)
    except DriverError as error:
        _log.debug("a model has no batch axis: %s", error)
        return False
    return True


def _stated_shapes(model: Model) -> dict[int, Shape | None]:
    if not isinstance(model.source, TfliteSource):
        return {}
    graph = TfliteFile(model.source.content, shared=True).subgraph(0)
    tensors = (graph.tensors[index] for index in integers(graph.outputs))
    return dict(enumerate(integers(t.shapeSignature) or integers(t.shape) or None for t in tensors))
