"""One Prepare call: first its quick checks, and then the compilation."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

from nndriver.backend.context import deadline_after
from nndriver.errors import ErrorStatus, UnknownName, missed_deadline, require
from nndriver.interface import Preference, Priority, level_of
from nndriver.model.content import Content
from nndriver.server.calls.execution import ClientModel, timeout_of
from nndriver.server.calls.sessions import Session, Sessions
from nndriver.server.models.cache import Candidate, ModelCache
from nndriver.server.models.named import NamedModel
from nndriver.transport import hal_cache, wire
from nndriver.transport.uploads import KEY_PREFIX, Upload, has_bytes
from nndriver.v1 import driver_pb2 as pb

FindNamed = Callable[[str, str, float], Awaitable[NamedModel]]
"""From a name, a version and a deadline."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """What a transport knows of a call, beside its message."""

    client: Hashable
    """For a call with no session. It decides turns and shares of memory, and grants nothing."""
    attachment: Content | None = None
    is_local: bool = False
    """The peer is on this host."""

    async def upload(self, model: pb.Model, half: bool = False) -> Upload:
        return await asyncio.to_thread(Upload.from_message, model, self.attachment, half)


class Preparation:
    def __init__(
        self,
        sessions: Sessions,
        models: ModelCache,
        find_named: FindNamed,
        request: pb.PrepareRequest,
        caller: Caller,
    ) -> None:
        self._sessions, self._models, self._find_named = sessions, models, find_named
        self._request, self._caller = request, caller
        self._session: Session | None = None
        try:
            self._session = sessions.named(request.session)
            self._session.check_room(is_model=True)
        except UnknownName:
            if not request.portable:
                raise
        self._client = self._session.client if self._session else caller.client
        self._deadline = deadline_after(timeout_of(request))

    async def validate(self) -> None:
        request, interrupted = self._request, self._request.interrupted
        is_known = bool(request.key or request.name)
        has_options = is_known and request.HasField("model") and not has_bytes(request.model)
        sources = request.HasField("model") - has_options + request.HasField("cache") + is_known
        require(sources <= 1, "the request has more than one of a model, a cache and a key or name")
        require(request.name or not request.version, "a version needs a name")
        require(not (request.name and request.half), "a named model cannot be opened with half")
        if request.HasField("cache_token") or request.HasField("cache"):
            hal_cache.check_token(request.cache_token)
            require(not is_known, "a cache is made from a model, and not from its key or name")
        if request.HasField("cache"):
            request = self._request = await asyncio.to_thread(
                hal_cache.unpack, request.cache, request.cache_token
            )
        self._preference, self._priority = Preference.FAST_SINGLE_ANSWER, Priority.MEDIUM
        if request.HasField("preference"):
            self._preference = level_of(Preference, request.preference)
        if request.HasField("priority"):
            self._priority = level_of(Priority, request.priority)
        key = request.key
        if request.name:
            named = await self._find_named(request.name, request.version, self._deadline)
            key = named.cached.key if has_options else key or named.cached.key
        if has_options:
            self._candidate = await self._with_options(key, interrupted)
        elif key:
            self._candidate = await self._models.recall(key, self._client, interrupted)
        else:
            self._upload = await self._caller.upload(request.model, request.half)
            self._candidate = await self._models.validate(self._upload, self._client, interrupted)

    async def _with_options(self, key: str, interrupted: bool) -> Candidate:
        """The bytes of the model with this key, under the request's options."""
        request, models, client = self._request, self._models, self._client
        wanted = request.key if request.name else ""
        if wanted:
            with suppress(UnknownName):
                return await models.recall(wanted, client, interrupted)
        base = await models.recall(key, client, interrupted)
        upload = await asyncio.to_thread(Upload.of, base.model)
        upload = upload.with_options(request.model, request.half)
        candidate = await models.validate(upload, client, interrupted)
        if wanted and wanted != KEY_PREFIX + candidate.digest.hex():
            raise UnknownName(ErrorStatus.INVALID_ARGUMENT, "the model has been replaced")
        return replace(candidate, to_store=None) if request.name else candidate

    async def compile(self) -> pb.PrepareResponse:
        request, session = self._request, self._session
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise missed_deadline()
        try:
            async with asyncio.timeout(left if left < math.inf else None):
                model = await self._models.compile(self._candidate, self._client)
        except TimeoutError:
            raise missed_deadline() from None
        executable = model.executable
        response = pb.PrepareResponse(
            handle=model.key,
            key=model.key,
            placement=executable.placement,
            inputs=map(wire.encode_tensor_info, executable.inputs),
            outputs=map(wire.encode_tensor_info, executable.outputs),
            warnings=executable.warnings,
        )
        if request.name or executable.model.wiring:
            variables = executable.model.variables
            response.variables.extend(dict.fromkeys(variables.read + variables.written))
        if request.HasField("cache_token"):
            response.cache = await asyncio.to_thread(
                hal_cache.pack, self._upload, request.cache_token, self._preference, self._priority
            )
        if session is None:
            self._models.keep_a_while(model)
            return response
        owned = ClientModel(model, self._client, self._priority, self._preference, request.name)
        response.handle = self._sessions.add(session, owned, is_model=True)
        backends = ", ".join(dict.fromkeys(response.placement))
        _log.debug("session %d prepared model %d on %s", session.number, model.number, backends)
        return response
