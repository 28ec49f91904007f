"""Translates a ModelInferRequest into the engine's request, and the result back."""

from collections.abc import Hashable, Sequence

from nndriver.backend.context import deadline_after
from nndriver.engine.request import Request
from nndriver.model.types import Array, Shape
from nndriver.server.calls.inference import parameters, tensors
from nndriver.server.calls.inference.signature import Signature
from nndriver.server.models.named import NamedModel, NamedModels
from nndriver.transport import wire
from nndriver.v1 import inference_pb2 as pb

Answer = tuple[pb.ModelInferResponse, list[Array]]
"""The message, without `id` and `raw_output_contents`, and each output's bytes as flat uint8."""


class InferenceExecution:
    """A checked request. It can run again cheaply, while the bytes of its raw inputs change."""

    def __init__(
        self,
        models: NamedModels,
        model: NamedModel,
        signature: Signature,
        message: pb.ModelInferRequest,
        raw_inputs: Sequence[tensors.Raw],
        client: Hashable,
        is_shared: bool,
    ) -> None:
        self._models, self._model, self._client = models, model, client
        self._timeout = parameters.timeout_of(message)
        self._wanted = signature.wanted_outputs(message)
        self._inputs = signature.read_inputs(message, raw_inputs)
        # Strings are copied out of their bytes, so each run must read them again.
        self._strings = [
            (port, raw, tuple(tensor.shape))
            for tensor, raw in zip(message.inputs, raw_inputs, strict=False)
            if (port := signature.inputs[tensor.name]).dtype.hasobject
        ]
        self._shared = range(len(self._inputs)) if is_shared and raw_inputs else ()
        size = sum(each.nbytes for each in self._inputs if each is not None)
        self._message_bytes = 0 if self._shared else 2 * size  # Parsed, and as arrays.
        self._shapes: list[Shape] | None = None
        self._response = pb.ModelInferResponse()

    @property
    def is_current(self) -> bool:
        """False once the same message would have to be bound again."""
        entry = self._models.entries.get(self._model.name)
        return entry is not None and entry.model is self._model

    def request(self) -> Request:
        """For one run. Any thread may call it."""
        inputs = self._inputs.copy()
        for port, raw, shape in self._strings:
            inputs[port.position] = tensors.from_raw(raw, port.dtype, shape)
        request = Request(self._model.cached, inputs, None, self._client)
        request.shared_inputs, request.message_bytes = self._shared, self._message_bytes
        request.model_name = self._model.name
        if self._timeout:
            request.deadline = deadline_after(self._timeout)
        return request

    def response(self, request: Request) -> Answer:
        """Of a request that is done, or raises its error.

        While the outputs keep their shapes the message is the same object. Nobody may change it.
        """
        outputs, arrays = request.result(), []
        for port, classes in self._wanted:
            array = outputs[port.position]
            if classes:
                by_row = array.ndim > 1 and not port.extents[:1] == array.shape[:1] == (1,)
                array = tensors.top_classes(array, classes, by_row=by_row)
            arrays.append(array)
        if (shapes := [each.shape for each in arrays]) != self._shapes:
            wire.check_fits_message(arrays)
            self._response, self._shapes = self._describe(shapes), shapes
        return self._response, [tensors.to_raw(each) for each in arrays]

    def _describe(self, shapes: list[Shape]) -> pb.ModelInferResponse:
        model = self._model
        response = pb.ModelInferResponse(model_name=model.name, model_version=model.version)
        for (port, classes), shape in zip(self._wanted, shapes, strict=True):
            datatype = "BYTES" if classes else port.datatype
            response.outputs.add(name=port.name, datatype=datatype, shape=shape)
        return response
