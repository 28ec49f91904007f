"""Prepares models for clients."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

from nndriver.errors import require
from nndriver.graph.validation import validate
from nndriver.runtime.interface import Preference, Priority, level_of
from nndriver.runtime.local import LocalDevice
from nndriver.runtime.plans import Stopwatch
from nndriver.runtime.prepared import LocalPreparedModel
from nndriver.runtime.resident import Resident
from nndriver.runtime.terms import Terms
from nndriver.service import cache, wire
from nndriver.service.dumps import Dumps
from nndriver.service.sessions import Sessions
from nndriver.v1 import driver_pb2 as pb

_Outputs = TypeVar("_Outputs", bound=Sequence[Resident])

_log = logging.getLogger(__name__)


@dataclass
class ServedModel:
    prepared: LocalPreparedModel
    client: int
    """The number of the session that prepared it, whose turn its runs take."""
    preference: Preference
    dumps: Dumps | None
    _runs: "count[int]" = field(default_factory=lambda: count(1))

    def run_observed(
        self,
        inputs: Sequence[Resident | None],
        run: Callable[[Stopwatch | None], _Outputs],
        stopwatch: Stopwatch | None,
    ) -> _Outputs:
        """The inputs of a run that fails are dumped too."""
        if self.dumps is None:
            return run(stopwatch)
        prefix = f"{self.prepared.serial}_{next(self._runs)}"
        self.dumps.save(f"{prefix}_input", inputs)
        if self.dumps.profile:
            stopwatch = stopwatch or Stopwatch(True)
            stopwatch.per_kernel = True
        outputs = run(stopwatch)
        self.dumps.save(f"{prefix}_output", outputs)
        if self.dumps.profile and stopwatch:
            self.dumps.save_profile(prefix, stopwatch.kernels)
        return outputs

    def add_warnings(self, response: pb.ExecuteResponse) -> None:
        if self.prepared.warnings:
            response.placement.extend(self.prepared.placement)
            response.warnings.extend(self.prepared.warnings)


class Preparation:
    """Making one checks its arguments, which is quick beside `finish`."""

    def __init__(
        self, sessions: Sessions, request: pb.PrepareRequest, is_wanted: Callable[[], bool]
    ) -> None:
        self._sessions, self._session = sessions, sessions.named(request.session)
        self._terms = Terms(is_wanted=is_wanted)
        self._terms.limit(request.timeout_ns / 1e9 if request.HasField("timeout_ns") else None)
        if request.HasField("cache_token") or request.HasField("cache"):
            cache.check_token(request.cache_token)
        if request.HasField("cache"):
            require(not request.HasField("model"), "the request has both a model and a cache")
            request = cache.unpack(request.cache, request.cache_token)
        self._request = request
        self._preference, self._priority = Preference.FAST_SINGLE_ANSWER, Priority.MEDIUM
        if request.HasField("preference"):
            self._preference = level_of(Preference, request.preference)
        if request.HasField("priority"):
            self._priority = level_of(Priority, request.priority)
        self._model = wire.decode_model(request.model)
        validate(self._model)

    def finish(self, device: LocalDevice, dumps: Dumps | None) -> pb.PrepareResponse:
        request, client = self._request, self._session.number
        self._terms.check()
        prepared = device.prepare(self._model, half=request.half, priority=self._priority)
        response = pb.PrepareResponse(
            placement=prepared.placement,
            inputs=map(wire.encode_tensor_info, prepared.inputs),
            outputs=map(wire.encode_tensor_info, prepared.outputs),
            warnings=prepared.warnings,
        )
        if request.HasField("cache_token"):
            response.cache = cache.pack(request, self._preference, self._priority)
        self._terms.check()
        served = ServedModel(prepared, client, self._preference, dumps)
        response.handle = self._sessions.add(self._session, served)
        backends = ", ".join(dict.fromkeys(prepared.placement))
        _log.debug("session %d prepared model %d on %s", client, prepared.serial, backends)
        return response
