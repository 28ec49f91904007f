"""Chooses how a file runs: on which of LiteRT's APIs, or in a sandbox, and how it is charged."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from nndriver import budget
from nndriver.backend.context import RunLimits
from nndriver.backend.contract import Workload
from nndriver.graph.footprint import total_bytes
from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
from nndriver_litert import elementwise
from nndriver_litert.compiled_session import (
    CompiledSession,
    Declined,
    check_is_taken,
    compile_model,
)
from nndriver_litert.exporter import Exporter
from nndriver_litert.loops import with_fixed_lists
from nndriver_litert.sandbox import SandboxedFile
from nndriver_litert.session import InterpreterSession
from nndriver_litert.threads import asked_threads
from nndriver_litert.traits import LARGE_WEIGHTS_BYTES, LiteRTFile
from nndriver_litert.weight_cache import weight_cache
from nndriver_litert.workload import LiteRTWorkload

_SESSION_BYTES = 2**16

_large_workloads: WeakValueDictionary[int, Workload] = WeakValueDictionary()
"""For the id of each content, the latest workload on it that the C API runs."""


def session_bytes(inputs: Sequence[Tensor], working_bytes: int) -> int:
    """What a session takes besides weights."""
    return _SESSION_BYTES + total_bytes(inputs) + working_bytes


class _CompiledOrSandboxed(Workload):
    """Runs through the C API until that declines the file, which it may do as late as in a run."""

    def __init__(self, compiled: Workload, sandboxed: Callable[[], Workload]) -> None:
        self._workload, self._sandboxed = compiled, sandboxed
        self._account = budget.current_account()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.run_within(inputs, RunLimits())

    def run_within(self, inputs: Sequence[Array], limits: RunLimits) -> list[Array]:
        with suppress(Declined):
            return self._workload.run_within(inputs, limits)
        with budget.charging(self._account):
            self._workload = self._sandboxed()
        return self._workload.run_within(inputs, limits)


def load(
    file: LiteRTFile, inputs: Sequence[Tensor], outputs: Sequence[Tensor], working_bytes: int | None
) -> Workload:
    """`working_bytes` is None unless the driver has checked all that is to run."""
    traits, sandboxed = file.traits, partial(SandboxedFile, file, inputs, outputs)
    if traits.loops:
        return SandboxedFile(with_fixed_lists(file), inputs, outputs)
    if working_bytes is None or traits.has_other_custom_operators:
        return sandboxed()
    make = partial(LiteRTWorkload, file, inputs, outputs, asked_threads(), may_try=True)
    size, weights = session_bytes(inputs, working_bytes), traits.weight_bytes
    is_small = weights < LARGE_WEIGHTS_BYTES and not traits.has_other_subgraphs
    if is_small or not traits.allows_xnnpack:
        return make(weight_bytes=weights, session_bytes=size + weights)
    with suppress(Declined):
        check_is_taken(file)
        _greet_through_c_api()
        shared = None
        with suppress(Declined):  # XNNPACK may reject another signature, and take this one.
            shared = weight_cache(file) if _wants_cache(file) else None
        weights -= traits.packing.packed_bytes if shared else 0
        workload = _large_workloads[id(file.content)] = make(
            open_session=partial(CompiledSession, cache=shared),
            weight_bytes=weights,
            session_bytes=size + weights,
        )
        return _CompiledOrSandboxed(workload, sandboxed)
    return sandboxed()  # There, packing holds another process's GIL.


def _wants_cache(file: LiteRTFile) -> bool:
    """Filling the cache takes the largest layer twice for a moment.

    Where that is most of the weights, it pays only if there will be sessions for other plans.
    """
    traits, packing = file.traits, file.traits.packing
    has_other_plans = traits.has_free_extents or id(file.content) in _large_workloads
    is_spread = 2 * packing.largest_bytes <= packing.cached_bytes
    is_large = packing.cached_bytes + packing.expanded_bytes >= LARGE_WEIGHTS_BYTES
    return packing.is_cacheable and is_large and (is_spread or has_other_plans)


def try_plain_kernels(file: LiteRTFile, inputs: Sequence[Tensor], values: Sequence[Array]) -> None:
    """Runs a checked file once without XNNPACK, and raises what LiteRT has against it."""
    if isinstance(file.content, SealedBytes):  # The interpreter would unmap it with the GIL held.
        with suppress(Declined):
            CompiledSession(file, inputs, xnnpack=False).run(values)
            return
    InterpreterSession(file, inputs, xnnpack=False).run(values)


@cache
def greet_through_interpreter() -> None:
    with _unheard_greeting() as (file, inputs):
        InterpreterSession(file, inputs)


@cache
def _greet_through_c_api() -> None:
    with _unheard_greeting() as (file, _), ExitStack() as owner:
        try:
            compile_model(owner, file)
        except RuntimeError as error:
            raise Declined(error) from None


@contextmanager
def _unheard_greeting() -> Iterator[tuple[LiteRTFile, Sequence[Tensor]]]:
    """Gives a tiny file to load while standard error is silenced.

    Each API's XNNPACK announces itself there when first used, and has no switch for that.
    """
    source = Tensor(np.dtype(np.float32), (1,))
    node = Node("NEG", (source,), (replace(source),))
    file = Exporter().write(Graph(node.inputs, (node,), node.outputs), elementwise.TRANSLATORS)
    with Path(os.devnull).open("w") as nowhere, os.fdopen(os.dup(2), "w") as standard_error:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield file, node.inputs
        finally:
            os.dup2(standard_error.fileno(), 2)
