"""Runs a model on many samples, in batches, while other threads read the next files."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

import numpy as np

from nndriver.errors import invalid, require
from nndriver.interface import PreparedModel, TensorInfo
from nndriver.model.types import Array, is_known, shape_text
from nndriver.tools.inputs.samples import Sample, rows_of
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.reader import ResultReader
from nndriver.tools.threads import in_order

_RUNS_IN_FLIGHT = 2  # One is copied to the device while the other computes.

Run = tuple[Sample, list[Array]]
"""A sample, and the outputs for it alone."""


def outcomes(
    prepared: PreparedModel, samples: Iterable[Sample], reader: ResultReader, has_variables: bool
) -> Iterator[Outcome]:
    """In order. A model's state passes from each frame or window of a file to the next."""
    carries_state = has_variables or len(prepared.inputs) > 1
    for sample, outputs in (_in_sequence if carries_state else _in_batches)(prepared, samples):
        yield Outcome(sample, outputs, reader.read(outputs, sample))


def split_rows(outputs: Sequence[Array], rows: int) -> list[list[Array]] | None:
    """The outputs of each row of a batch, if their first axes divide among the rows."""
    if rows == 1:
        return [[*outputs]]
    if any(each.ndim == 0 or len(each) % rows for each in outputs):
        return None
    return [[*row] for row in zip(*(np.split(each, rows) for each in outputs), strict=True)]


def _in_batches(prepared: PreparedModel, samples: Iterable[Sample]) -> Iterator[Run]:
    rows, remaining = rows_of(prepared.inputs[0]), iter(samples)

    def run(batch: list[Sample]) -> list[Run]:
        # The last batch is filled up, since another size would be compiled anew.
        parts = [batch[min(at, len(batch) - 1)].arrays[0] for at in range(rows)]
        require(len({x.shape for x in parts}) == 1, "items of different sizes cannot share a batch")
        outputs = prepared.execute([np.concatenate(parts) if rows > 1 else parts[0]])
        if (split := split_rows(outputs, rows)) is None:
            raise invalid(f"the model takes {rows} items at once, but has no output row for each")
        return [*zip(batch, split, strict=False)]

    batches = iter(lambda: [*islice(remaining, rows)], [])
    with in_order(run, batches, _RUNS_IN_FLIGHT) as finished:
        for runs in finished:
            yield from runs


def _in_sequence(prepared: PreparedModel, samples: Iterable[Sample]) -> Iterator[Run]:
    require(rows_of(prepared.inputs[0]) == 1, "a model with state takes one item at a time")
    for _, of_file in groupby(samples, lambda sample: sample.name):
        state = first_state(prepared.inputs)
        with prepared.stream() as stream:
            for sample in of_file:
                given = len(sample.arrays)
                outputs = stream.execute([*sample.arrays, *state[given - 1 :]])
                yield sample, outputs
                state = _next_state(state, outputs) if given == 1 else state


def first_state(inputs: Sequence[TensorInfo]) -> list[Array]:
    """Zeros for each input after the first."""
    state = []
    for info in inputs[1:]:
        if not is_known(info.shape):
            raise invalid(f"an input of {shape_text(info.shape)} needs an --input of its own")
        state.append(np.full(info.shape, info.zero_point, info.dtype))
    return state


def _next_state(state: list[Array], outputs: list[Array]) -> list[Array]:
    found = []
    for old in state:
        alike = [each for each in outputs if (each.shape, each.dtype) == (old.shape, old.dtype)]
        require(
            len(alike) == 1,
            f"the input of {shape_text(old.shape)} needs an --input of its own: it would be "
            f"carried as state if one output had its shape and type, but {len(alike)} have",
        )
        found += alike
    return found
