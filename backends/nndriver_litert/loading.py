"""Chooses how a file runs: on which of LiteRT's APIs, or in a sandbox, and how it is charged."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from nndriver.backend.contract import Workload
from nndriver.graph.footprint import total_bytes
from nndriver.graph.ir import Graph, Node, Tensor
from nndriver.model.content import SealedBytes
from nndriver.model.types import Array
from nndriver_litert import elementwise
from nndriver_litert.compiled_session import (
    CompiledSession,
    Declined,
    compile_model,
    weight_cache,
)
from nndriver_litert.exporter import Exporter
from nndriver_litert.sandbox import SandboxedFile
from nndriver_litert.session import InterpreterSession
from nndriver_litert.traits import LARGE_WEIGHTS_BYTES, LiteRTFile
from nndriver_litert.workload import LiteRTWorkload, asked_threads

_SESSION_BYTES = 2**16

_large_workloads: WeakValueDictionary[int, Workload] = WeakValueDictionary()
"""For the id of each content, the latest workload on it that the C API runs."""


def session_bytes(inputs: Sequence[Tensor], working_bytes: int) -> int:
    """What a session takes besides weights."""
    return _SESSION_BYTES + total_bytes(inputs) + working_bytes


def load(
    file: LiteRTFile, inputs: Sequence[Tensor], outputs: Sequence[Tensor], working_bytes: int | None
) -> Workload:
    """`working_bytes` is None unless the driver has checked all that is in the file."""
    if working_bytes is None:
        return SandboxedFile(file, inputs, outputs)
    make = partial(LiteRTWorkload, file, inputs, outputs, asked_threads(), may_try=True)
    size, weights = session_bytes(inputs, working_bytes), file.traits.weight_bytes
    if weights < LARGE_WEIGHTS_BYTES or not file.traits.allows_xnnpack:
        return make(weight_bytes=weights, session_bytes=size + weights)
    with suppress(Declined):
        _greet_through_c_api()
        shared = weight_cache(file) if _wants_cache(file) else None
        weights -= file.traits.packing.packed_bytes if shared else 0
        workload = _large_workloads[id(file.content)] = make(
            open_session=partial(CompiledSession, cache=shared),
            weight_bytes=weights,
            session_bytes=size + weights,
        )
        return workload
    return SandboxedFile(file, inputs, outputs)  # There, packing holds another process's GIL.


def _wants_cache(file: LiteRTFile) -> bool:
    """Filling the cache takes the largest layer twice for a moment.

    Where that is most of the weights, it pays only if there will be sessions for other plans.
    """
    packing = file.traits.packing
    has_other_plans = file.traits.has_free_extents or id(file.content) in _large_workloads
    is_spread = 2 * packing.largest_bytes <= packing.packed_bytes
    return packing.is_cacheable and (is_spread or has_other_plans)


def try_plain_kernels(file: LiteRTFile, inputs: Sequence[Tensor], values: Sequence[Array]) -> None:
    """Runs a checked file once without XNNPACK, and raises what LiteRT has against it."""
    if isinstance(file.content, SealedBytes):  # The interpreter would unmap it with the GIL held.
        with suppress(Declined):
            CompiledSession(file, inputs, xnnpack=False)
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
