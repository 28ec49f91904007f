"""Prepares models for clients."""

import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

from nndriver.backend.context import Terms
from nndriver.engine.prepared import LocalPreparedModel
from nndriver.errors import UnknownName, require
from nndriver.interface import Preference, Priority, level_of
from nndriver.server.callers import Caller
from nndriver.server.calls.sessions import Session, Sessions
from nndriver.server.models.cache import Library
from nndriver.server.shared_model import KEY_PREFIX, SharedModel
from nndriver.transport import cache, wire
from nndriver.v1 import driver_pb2 as pb

_USUAL_PREFERENCE = Preference.FAST_SINGLE_ANSWER

_log = logging.getLogger(__name__)


@dataclass
class ServedModel:
    shared: SharedModel
    prepared: LocalPreparedModel
    """This client's twin of it."""
    client: Hashable
    """Whose turn its runs take."""
    preference: Preference

    def add_warnings(self, response: pb.ExecuteResponse) -> None:
        if self.prepared.warnings:
            response.placement.extend(self.prepared.placement)
            response.warnings.extend(self.prepared.warnings)


class Models:
    """Finds what a request names: a session's model, or by its key anybody's."""

    def __init__(self, sessions: Sessions, library: Library) -> None:
        self.sessions, self.library = sessions, library

    def of(self, request: pb.ExecuteRequest, caller: Caller) -> ServedModel:
        library, handle = self.library, request.handle
        if not request.HasField("upload") and not handle.startswith(KEY_PREFIX):
            return self.sessions.find(handle, ServedModel)
        terms = Terms(caller.identify(), is_wanted=caller.is_wanted)
        if request.HasField("upload"):
            candidate = library.check(request.upload, terms, request.interrupted)
        else:
            candidate = library.recall(handle, terms, request.interrupted)
        library.keep_a_while(shared := library.prepare(candidate, terms))
        return ServedModel(shared, shared.prepared, terms.client, _USUAL_PREFERENCE)


class Preparation:
    """Making one checks its arguments, which is quick beside `finish`."""

    def __init__(self, models: Models, request: pb.PrepareRequest, caller: Caller) -> None:
        self._models = models
        self._session: Session | None = None
        try:
            self._session = models.sessions.named(request.session)
            self._session.check_room(is_model=True)
        except UnknownName:
            if not request.portable:
                raise
        client = self._session.client if self._session else caller.identify()
        self._terms = terms = Terms(client, is_wanted=caller.is_wanted)
        terms.limit(request.timeout_ns / 1e9 if request.HasField("timeout_ns") else None)
        sources = request.HasField("model") + request.HasField("cache") + bool(request.key)
        require(sources <= 1, "the request has more than one of a model, a cache and a key")
        if request.HasField("cache_token") or request.HasField("cache"):
            cache.check_token(request.cache_token)
            require(not request.key, "a cache is made from a model, and not from its key")
        interrupted = request.interrupted
        if request.HasField("cache"):
            request = cache.unpack(request.cache, request.cache_token)
        self._request = request
        self._preference, self._priority = _USUAL_PREFERENCE, Priority.MEDIUM
        if request.HasField("preference"):
            self._preference = level_of(Preference, request.preference)
        if request.HasField("priority"):
            self._priority = level_of(Priority, request.priority)
        checking = replace(terms, deadline=math.inf)  # A missed one is for `finish` to report.
        if request.key:
            self._candidate = models.library.recall(request.key, checking, interrupted)
        else:
            upload = pb.Upload(model=request.model, half=request.half)
            self._candidate = models.library.check(upload, checking, interrupted)

    def finish(self) -> pb.PrepareResponse:
        request, models, client = self._request, self._models, self._terms.client
        self._terms.check()
        shared = models.library.prepare(self._candidate, self._terms)
        prepared = shared.prepared.twin(self._priority)
        response = pb.PrepareResponse(
            handle=shared.key,
            key=shared.key,
            placement=prepared.placement,
            inputs=map(wire.encode_tensor_info, prepared.inputs),
            outputs=map(wire.encode_tensor_info, prepared.outputs),
            warnings=prepared.warnings,
        )
        if request.HasField("cache_token"):
            response.cache = cache.pack(request, self._preference, self._priority)
        self._terms.check()
        if self._session is None:
            models.library.keep_a_while(shared)
            return response
        served = ServedModel(shared, prepared, client, self._preference)
        response.handle = models.sessions.add(self._session, served, is_model=True)
        backends = ", ".join(dict.fromkeys(prepared.placement))
        number = shared.prepared.serial  # As in the names of its dumps.
        _log.debug("session %d prepared model %d on %s", self._session.number, number, backends)
        return response
