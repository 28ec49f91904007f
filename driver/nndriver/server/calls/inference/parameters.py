"""Reads the parameters of a request. Those that are not asked for here are ignored."""

from collections.abc import Mapping

from nndriver.errors import invalid
from nndriver.v1 import inference_pb2 as pb

Parameters = Mapping[str, pb.InferParameter]


def timeout_of(request: pb.ModelInferRequest) -> float | None:
    """In seconds."""
    return amount(request.parameters, "timeout") / 1e6 or None


def amount(parameters: Parameters, key: str) -> int:
    """0 where it is absent."""
    given = value(parameters, key, 0)
    if type(given) is not int or given < 0:
        raise _wrong(key, "an integer of 0 or more", given)
    return given


def flag(parameters: Parameters, key: str) -> bool:
    """False where it is absent. Some clients send 0 and 1."""
    given = value(parameters, key, False)
    if given not in (False, True):
        raise _wrong(key, "true or false", given)
    return bool(given)


def text(parameters: Parameters, key: str) -> str:
    """Empty where it is absent."""
    given = value(parameters, key, "")
    if not isinstance(given, str):
        raise _wrong(key, "a string", given)
    return given


def value(parameters: Parameters, key: str, default: object) -> object:
    kind = key in parameters and parameters[key].WhichOneof("parameter_choice")
    return getattr(parameters[key], kind) if kind else default


def _wrong(key: str, wanted: str, given: object) -> Exception:
    return invalid(f"the parameter {key!r} must be {wanted}, not {given!r:.200}")
