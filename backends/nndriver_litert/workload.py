"""Runs a .tflite file on LiteRT's interpreter."""

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from nndriver import budget
from nndriver.backend.contract import Workload
from nndriver.backend.pool import Pool
from nndriver.errors import OverLimit, invalid, require
from nndriver.graph.ir import Tensor
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
from nndriver_litert.exporter import file_dtype
from nndriver_litert.traits import LiteRTFile

_THREAD_COUNTS = (1, 2, 4, 8, 16)
_WORTH_THREADS_SECONDS = 60e-6
_TRIAL_SECONDS = 0.04
_LEAST_GAIN = 1.03
_MOST_IDLE_GROWTH = 4  # Two doublings that gain nothing end the search.
MAX_SESSIONS = 4


def asked_threads() -> int:
    """0 leaves it to measurement."""
    asked = os.environ.get("NNDRIVER_CPU_THREADS") or "0"
    require(asked.isdecimal(), f"NNDRIVER_CPU_THREADS must be a number, not {asked!r}")
    return int(asked)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


class Session:
    """One interpreter, with its inputs at these shapes."""

    charge: budget.Charge

    def __init__(
        self, file: LiteRTFile, inputs: Sequence[Tensor], threads: int = 1, xnnpack: bool = True
    ) -> None:
        self._interpreter = self._open(
            file,
            num_threads=threads,
            experimental_op_resolver_type=OpResolverType.AUTO
            if xnnpack and file.traits.allows_xnnpack
            else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        details = self._interpreter.get_input_details()
        if len(details) != len(inputs):
            raise ValueError(f"the file has {len(details)} inputs, not {len(inputs)}")
        for detail, tensor in zip(details, inputs, strict=True):
            if tuple(detail["shape"]) != tensor.shape:
                self._interpreter.resize_tensor_input(detail["index"], tensor.shape)
        self._interpreter.allocate_tensors()
        self._inputs = [detail["index"] for detail in details]
        dtypes = [
            file_dtype(t) if d["dtype"] == np.float32 else t.dtype
            for d, t in zip(details, inputs, strict=True)
        ]
        # NumPy has two equal types for 64-bit integers, of which LiteRT knows one.
        as_given = all(t.dtype == d and d.itemsize < 8 for t, d in zip(inputs, dtypes, strict=True))
        self._conversions = None if as_given else dtypes
        details = self._interpreter.get_output_details()
        self._outputs = [detail["index"] for detail in details]
        self.output_dtypes = [np.dtype(detail["dtype"]) for detail in details]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        interpreter = self._interpreter
        if self._conversions:
            inputs = [*map(_converted, inputs, self._conversions)]
        for position, index in enumerate(self._inputs):
            interpreter.set_tensor(index, inputs[position])  # It takes any strides.
        interpreter.invoke()
        try:
            return [*map(interpreter.get_tensor, self._outputs)]
        except ValueError:
            return [*map(self._output, range(len(self._outputs)))]

    def _open(self, file: LiteRTFile, **options: Any) -> Any:
        if isinstance(file.content, SealedBytes):
            return Interpreter(model_path=f"/proc/self/fd/{file.content.descriptor}", **options)
        return Interpreter(model_content=file.content, **options)

    def _output(self, position: int) -> Array:
        try:
            array: Array = self._interpreter.get_tensor(self._outputs[position])
        except ValueError:  # LiteRT will not hand out a tensor that has no elements.
            detail = self._interpreter.get_output_details()[position]
            if 0 not in detail["shape"]:
                raise
            return np.zeros(detail["shape"], detail["dtype"])
        return array


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.hasobject and not array.ndim:
        # LiteRT takes the bytes of a scalar as they lie, which for an object are its address.
        return np.ndarray((), f"S{len(array.item())}", array.item())
    return np.asarray(array, dtype)


def _in_type(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):  # Beyond float16's range lies infinity.
        return array.astype(dtype)


def blank(tensor: Tensor, value: int = 0) -> Array:
    return np.full(tensor.shape, b"" if tensor.dtype.kind == "O" else value, tensor.dtype)


class LiteRTWorkload(Workload):
    def __init__(
        self,
        file: LiteRTFile,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        threads: int,
        *,
        may_try: bool,
        session_bytes: int = 0,
        kind: type[Session] = Session,
    ) -> None:
        """With 0 `threads`, `may_try` allows runs on blank inputs, to find the best number."""
        self._session_bytes, self._account = session_bytes, budget.current_account()
        self._file, self._inputs, self._kind = file, inputs, kind
        self._dtypes = [tensor.dtype for tensor in outputs]
        self._cores = len(os.sched_getaffinity(0))
        self.threads, self._xnnpack = threads or 1, True
        try:
            session = self._new_session()
        except RuntimeError:  # XNNPACK claims some operators that it then cannot set up.
            self._xnnpack = False
            session = self._new_session()
        if len(session.output_dtypes) != len(outputs):
            raise ValueError(f"the file has {len(session.output_dtypes)} outputs")
        session = (
            self._fastest(session)
            if may_try and file.traits.is_reusable and not threads
            else session
        )
        at_once = max(self._cores // self.threads, 1)
        self._sessions: Pool[Session] = Pool(min(at_once, MAX_SESSIONS))
        self._sessions.take()
        self._sessions.give_back(session)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        session, sound = self._sessions.take(), False
        try:
            session = session or self._new_session()
            try:
                outputs = session.run(inputs)
            except RuntimeError as error:
                if "xnnpack" not in str(error).lower():
                    raise
                self._xnnpack = False  # It finds out only now that it cannot follow dynamic shapes.
                session = self._new_session()
                outputs = session.run(inputs)
            sound = True
        except (RuntimeError, ValueError) as error:
            raise invalid(f"LiteRT stopped: {one_line(error)}") from None
        finally:
            self._sessions.give_back(session if sound and self._file.traits.is_reusable else None)
        if session.output_dtypes == self._dtypes:
            return outputs
        return [*map(_in_type, outputs, self._dtypes)]

    def _new_session(self, threads: int = 0) -> Session:
        with budget.charging(self._account):
            charge = budget.Charge(self._session_bytes, "the weights and tensors of a run")
        session = self._kind(self._file, self._inputs, threads or self.threads, self._xnnpack)
        session.charge = charge
        return session

    def _fastest(self, session: Session) -> Session:
        """No rule tells the best count: it depends on the layers, the caches and other tenants."""
        blanks = [blank(tensor) for tensor in self._inputs]
        try:
            best = _typical_seconds(session, blanks)
        except (RuntimeError, ValueError):  # Zeros are not legal for every model.
            return session
        for threads in _THREAD_COUNTS[1:]:
            gains_nothing = threads > _MOST_IDLE_GROWTH * self.threads
            if threads > self._cores or best < _WORTH_THREADS_SECONDS or gains_nothing:
                break
            try:
                rival = self._new_session(threads)
            except OverLimit:
                break
            seconds = _typical_seconds(rival, blanks)
            if seconds * _LEAST_GAIN < best:
                session, best, self.threads = rival, seconds, threads
            del rival  # Its idle threads spin, and would slow the next trial.
        return session


def _typical_seconds(session: Session, inputs: list[Array]) -> float:
    samples: list[float] = []
    while len(samples) < 3 or (sum(samples) < _TRIAL_SECONDS and len(samples) < 40):
        start = time.perf_counter()
        session.run(inputs)
        samples.append(time.perf_counter() - start)
    return float(np.median(samples[len(samples) // 3 :]))
