"""Which call of the protocol a URL stands for."""

import re
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

from nndriver.errors import invalid
from nndriver.server.calls.inference.refusals import NotFound, Unimplemented
from nndriver.server.frontends.http.errors import HttpError

_MODEL = "/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_REGION = "/v2/systemsharedmemory/region/(?P<name>[^/]+)"
_ROUTES = [
    (re.compile(pattern), method, call)
    for method, pattern, call in (
        ("POST", f"{_MODEL}/infer", "ModelInfer"),
        ("GET", "/v2/?", "ServerMetadata"),
        ("GET", "/v2/health/live", "ServerLive"),
        ("GET", "/v2/health/ready", "ServerReady"),
        ("GET", "/v2/models/stats", "ModelStatistics"),
        ("GET", _MODEL, "ModelMetadata"),
        ("GET", f"{_MODEL}/ready", "ModelReady"),
        ("GET", f"{_MODEL}/config", "ModelConfig"),
        ("GET", f"{_MODEL}/stats", "ModelStatistics"),
        ("POST", "/v2/repository(?:/(?P<repository_name>[^/]+))?/index", "RepositoryIndex"),
        ("GET", "/v2/systemsharedmemory/status", "SystemSharedMemoryStatus"),
        ("POST", "/v2/systemsharedmemory/unregister", "SystemSharedMemoryUnregister"),
        ("GET", f"{_REGION}/status", "SystemSharedMemoryStatus"),
        ("POST", f"{_REGION}/register", "SystemSharedMemoryRegister"),
        ("POST", f"{_REGION}/unregister", "SystemSharedMemoryUnregister"),
        ("POST", "/v2/cudasharedmemory/unregister", "CudaSharedMemoryUnregister"),
    )
]
_REST_OF_TRITON = re.compile(
    "/v2/(cudasharedmemory/.*|logging|(.*/)?trace/setting|repository/.*/(un)?load"
    "|models/.*/generate(_stream)?)"
)


class Route(NamedTuple):
    call: str
    """As `inference.proto` names it."""
    fields: dict[str, str]
    """Those of the call's request that the URL gives."""


@lru_cache(maxsize=256)
def find_route(method: str, path: str) -> Route:
    """`path` is still percent-encoded, so a name may hold a slash."""
    for pattern, allowed, call in _ROUTES:
        if match := pattern.fullmatch(path):
            if method != allowed and (method, allowed) != ("HEAD", "GET"):
                message = f"this URL takes {allowed}, not {method}"
                raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, message, {"Allow": allowed})
            return Route(call, {key: _decoded(x) for key, x in match.groupdict("").items()})
    if _REST_OF_TRITON.fullmatch(path):
        raise Unimplemented(f"nndriver does not have Triton's {path[:200]!r}")
    raise NotFound(f"nothing is at {path[:200]!r}; a model is at /v2/models/NAME")


def _decoded(segment: str) -> str:
    try:
        return unquote(segment.encode(errors="surrogateescape"), errors="strict")
    except UnicodeError:
        raise invalid("the URL is not UTF-8") from None
