"""A request whose inputs are tensors, bound so that it can run again at almost no cost."""

import time
from collections.abc import Sequence

import numpy as np

from nndriver import limits
from nndriver.backend.context import Terms
from nndriver.compiler.plans import Stopwatch
from nndriver.engine.outputs import ShortOutputError
from nndriver.engine.state import VariableStore
from nndriver.errors import DriverError, located
from nndriver.interface import Priority
from nndriver.model.types import Array, Shape
from nndriver.server.batching.batcher import Batcher
from nndriver.server.calls.preparation import ServedModel
from nndriver.server.calls.sessions import Sessions
from nndriver.transport import wire
from nndriver.transport.memory import Pool, aligned
from nndriver.v1 import driver_pb2 as pb


class TensorExecution:
    def __init__(self, sessions: Sessions, model: ServedModel, request: pb.ExecuteRequest) -> None:
        self.model = model
        self._prepared = self.model.prepared
        self._store = sessions.find(request.stream, VariableStore) if request.stream else None
        self._sizes = list(request.output_sizes) or None
        self._kernels = request.measure_kernels
        self._is_timed = request.measure_timing or self._kernels
        self._stopwatch: Stopwatch | None = None
        self.inputs: list[Array | None] = []
        shared: set[int] = set()
        for tensor in request.inputs:
            try:
                if tensor.omitted:
                    self.inputs.append(None)
                elif tensor.HasField("place"):
                    pool = sessions.named(request.session).find(tensor.place.pool, Pool)
                    shared.add(len(self.inputs))
                    self.inputs.append(wire.view_placed_tensor(tensor, pool.array))
                else:
                    self.inputs.append(wire.decode_tensor(tensor))
            except DriverError:
                with located(f"input {len(self.inputs)}"):
                    raise
        size = sum([each.nbytes for each in self.inputs if each is not None])
        limits.check("request_bytes", size, "the inputs")
        self._copied = shared and shared - self._prepared.inert_inputs(self.inputs)
        """The client could change these between a check and a use."""
        self._pool: Pool | None = None
        if request.HasField("output_place"):
            self._place = request.output_place
            self._pool = sessions.named(request.session).find(self._place.pool, Pool)
        self.standing_response: pb.ExecuteResponse | None = None
        self._shapes: list[Shape] = []
        self._views: list[Array] = []
        is_plain = not (self._store or self._sizes or self._is_timed)
        self.batcher: Batcher | None = None
        if is_plain and self._prepared.priority == Priority.MEDIUM:
            self.batcher = model.shared.batcher_for(self.inputs)

    def run(self, terms: Terms, contents: Sequence[bytes]) -> pb.ExecuteResponse:
        """It gives the very same response again for as long as that stays true."""
        if self._is_timed:
            self._stopwatch, start = Stopwatch(self._kernels), time.perf_counter_ns()
        try:
            if self.batcher:
                outputs = self.batcher.run(terms, self.inputs, self.compute)
            else:
                outputs = self._prepared.scheduler.run(terms, self.compute)
        except ShortOutputError as short:
            response = pb.ExecuteResponse()
            for shape, fitted in zip(short.shapes, short.sufficient, strict=True):
                response.output_shapes.add(shape=shape, is_sufficient=fitted)
            self.model.add_warnings(response)
            return response
        if self.standing_response is not None and self.refill(outputs):
            return self.standing_response
        response = self._deliver(outputs)
        if self._stopwatch:
            timing = self._prepared.timing(self._stopwatch, start)
            response.timing.CopyFrom(wire.encode_timing(timing))
        self.model.add_warnings(response)
        return response

    def refill(self, outputs: list[Array]) -> bool:
        """Writes them where the last ones lie, if the last response still holds."""
        if self._shapes != [each.shape for each in outputs]:
            return False
        for position, view in enumerate(self._views):
            view[...] = outputs[position]
        return True

    def compute(self) -> list[Array]:
        inputs = self.inputs
        if self._copied:
            inputs = [np.array(x) if i in self._copied else x for i, x in enumerate(inputs)]
        if self.model.shared.dumps is None:
            return self._prepared.run(inputs, self._store, self._stopwatch, self._sizes)
        return self.model.shared.run_observed(
            inputs,
            lambda stopwatch: self._prepared.run(inputs, self._store, stopwatch, self._sizes),
            self._stopwatch,
        )

    def _deliver(self, outputs: list[Array]) -> pb.ExecuteResponse:
        response, pool, self.standing_response = pb.ExecuteResponse(), self._pool, None
        offset = aligned(self._place.offset) if pool else 0
        views: list[Array] = []
        inline: list[tuple[pb.Tensor, Array]] = []
        for output in outputs:
            if pool and offset + output.nbytes <= len(pool) and not output.dtype.hasobject:
                views.append(np.ndarray(output.shape, output.dtype, pool.array, offset))
                views[-1][...] = output
                wire.fill_placed_tensor(response.outputs.add(), output, self._place.pool, offset)
                offset += aligned(output.nbytes)
            else:
                inline.append((response.outputs.add(), output))
        wire.check_fits_message([output for _, output in inline])
        for message, output in inline:
            wire.fill_tensor(message, output)
        if not inline and not self._is_timed:
            self.standing_response, self._views = response, views
            self._shapes = [each.shape for each in outputs]
        return response
