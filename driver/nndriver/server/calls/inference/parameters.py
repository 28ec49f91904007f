"""The parameters of a request. One that is not known might change the result, so it is refused."""

from collections.abc import Mapping

from nndriver.errors import invalid
from nndriver.server.calls.inference.refusals import Unimplemented
from nndriver.v1 import inference_pb2 as pb

Parameters = Mapping[str, pb.InferParameter]

# Gateways pass on those of the protocol's HTTP form.
_WITHOUT_EFFECT = {
    "priority",
    "triton_enable_empty_final_response",
    "binary_data",
    "binary_data_size",
    "binary_data_output",
}
_SEQUENCE = {"sequence_id", "sequence_start", "sequence_end"}


def check_known(parameters: Parameters, *understood: str) -> None:
    for key in sorted(parameters):
        if key in understood or key in _WITHOUT_EFFECT:
            continue
        advice = ""
        if key in _SEQUENCE:
            if not _value(parameters[key]):  # Some clients always send these.
                continue
            advice = ": each request starts from the initial state; nndriver's streams keep one"
        elif key.startswith("shared_memory"):
            advice = ": send tensors in the request, or use nndriver's own client"
        raise Unimplemented(f"the parameter {key!r} is not supported{advice}")


def timeout_of(request: pb.ModelInferRequest) -> float | None:
    """In seconds."""
    return amount(request.parameters, "timeout") / 1e6 or None


def amount(parameters: Parameters, key: str) -> int:
    """0 where it is absent."""
    value = _value(parameters[key]) if key in parameters else 0
    if type(value) is not int or value < 0:
        raise invalid(f"the parameter {key!r} must be an integer of 0 or more, not {value!r}")
    return value


def _value(parameter: pb.InferParameter) -> object:
    kind = parameter.WhichOneof("parameter_choice")
    return kind and getattr(parameter, kind)
