"""The steps of `nndriver compare`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from nndriver.cli import common
from nndriver.cli.job import Subject
from nndriver.errors import invalid, require
from nndriver.formats.model import Model, TfliteSource
from nndriver.interface import Device, PreparedModel, TensorInfo
from nndriver.model.types import Array
from nndriver.tools.comparison.outputs import Agreement, paired_outputs
from nndriver.tools.inputs.listing import Medium, medium_of
from nndriver.tools.inputs.pixels import quantized_range, stated_scaling
from nndriver.tools.inputs.preprocessing import Preprocessing, Scaling
from nndriver.tools.inputs.samples import converted, read_sample, rows_of
from nndriver.tools.pipeline import first_state
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.recognition import squashed_outputs

_ITEMS_FOR_LAYERS = 16


def size(path: Path, model: Model) -> int:
    source = model.source
    return len(source.content) if isinstance(source, TfliteSource) else path.stat().st_size


def completed(
    own: Subject, other: Subject, inputs: list[TensorInfo], others: list[TensorInfo]
) -> tuple[Subject, Scaling | None]:
    """What one file leaves unsaid, the other may say: labels, a sample rate, a pixel range."""
    metadata = replace(
        own.metadata, sample_rate=own.metadata.sample_rate or other.metadata.sample_rate
    )
    sets = own.reading.label_sets or other.reading.label_sets
    subject = replace(own, reading=replace(own.reading, label_sets=sets, metadata=metadata))
    if inputs[0].dtype.kind != "f" or own.metadata.normalization:
        return subject, None
    if scaling := stated_scaling(other.metadata):
        return subject, replace(scaling, origin="from the other model's metadata")
    if others[0].scale and others[0].dtype.itemsize == 1:
        low, high = quantized_range(others[0])
        return subject, Scaling((low,), (high,), "from the other model's quantization")
    return subject, None


def run_once(
    device: Device,
    subject: Subject,
    paths: list[Path],
    choices: Preprocessing,
    arrays_for: list[TensorInfo],
    half: bool,
) -> tuple[PreparedModel, str, Iterator[Outcome]]:
    prepared = common.prepare(device, subject.model, half)
    sample, description = read_sample(paths, prepared.inputs, choices, subject.metadata)
    for at, path in enumerate(paths):
        if medium_of(path) is Medium.ARRAY:
            sample.arrays[at] = converted(sample.arrays[at], arrays_for[at], prepared.inputs[at])
    outputs = prepared.execute(sample.arrays)
    result = subject.reader(prepared).read(outputs, sample)
    return prepared, description, iter([Outcome(sample, outputs, result)])


def compare_outputs(
    models: Sequence[Model], prepared: Sequence[PreparedModel], runs: Sequence[Iterator[Outcome]]
) -> tuple[Agreement, list[list[list[Array]]]]:
    """Also gives both models' inputs for the first few items."""
    agreement, kept = None, list[list[list[Array]]]()
    for both in zip_longest(*runs):
        if None in both or both[0].place() != both[1].place():
            raise invalid("the models do not take the same items of these inputs")
        if agreement is None:
            pairs = paired_outputs(models, [each.outputs for each in both])
            is_alike = type(both[0].result) is type(both[1].result)
            require(
                pairs or (is_alike and both[0].result.agreement(both[1].result)),
                "the models have no outputs of the same shape, and no results of the same kind",
            )
            first, second = map(squashed_outputs, models)
            if any(first[a] != second[b] for a, b in pairs.items()):
                common.note(
                    "warning: only one model ends in a softmax or a sigmoid, so outputs differ"
                )
            agreement = Agreement(pairs, [each.outputs for each in prepared])
        agreement.add(*both)
        if len(kept) < _ITEMS_FOR_LAYERS:
            kept.append([_whole_inputs(*each) for each in zip(prepared, both, strict=True)])
    assert agreement is not None
    return agreement, kept


def _whole_inputs(prepared: PreparedModel, outcome: Outcome) -> list[Array]:
    arrays, rows = outcome.sample.arrays, rows_of(prepared.inputs[0])
    if len(arrays) > 1:
        return arrays
    return [arrays[0].repeat(rows, 0) if rows > 1 else arrays[0], *first_state(prepared.inputs)]
