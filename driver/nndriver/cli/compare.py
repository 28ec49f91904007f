"""`nndriver compare`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from nndriver.cli import common, files
from nndriver.cli import job_options as options
from nndriver.cli.comparison_tables import print_comparison
from nndriver.cli.job import Items, Pass, Subject, subject_of
from nndriver.compiler.executable import describe_model
from nndriver.errors import DriverError, invalid, require
from nndriver.formats.model import Model, TfliteSource
from nndriver.interface import Device, PreparedModel, TensorInfo
from nndriver.model.types import Array
from nndriver.tools.comparison import plot
from nndriver.tools.comparison.layers import layer_errors
from nndriver.tools.comparison.outputs import Agreement, median_milliseconds, paired_outputs
from nndriver.tools.inputs.listing import Medium, medium_of
from nndriver.tools.inputs.pixels import quantized_range, stated_scaling
from nndriver.tools.inputs.preprocessing import Preprocessing, Resize, Scaling
from nndriver.tools.inputs.samples import converted, read_sample, rows_of
from nndriver.tools.pipeline import first_state
from nndriver.tools.results.kinds import squashed_outputs
from nndriver.tools.results.outcome import Outcome

_ITEMS_FOR_LAYERS = 16


def compare(
    context: typer.Context,
    a: Annotated[Path, typer.Argument(help="The model that counts as right.")],
    b: Annotated[Path, typer.Argument(help="The model to judge, such as a quantized one.")],
    inputs: Annotated[
        list[Path],
        typer.Option(
            "--input", "-i", help="A folder, a photo, a video, a sound or a .npy file, as for run."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "--plot", "-o", help="A plot: .png, .svg or .pdf.")
    ] = None,
    labels: options.Labels = None,
    labels_encoding: options.LabelsEncoding = None,
    top: options.Top = 5,
    kind: options.Kind = None,
    threshold: options.Threshold = None,
    anchors: options.Anchors = None,
    pixel_range: options.PixelRange = (0.0, 1.0),
    mean: options.Mean = None,
    std: options.Deviation = None,
    resize: options.Resize = Resize.STRETCH,
    sample_rate: options.SampleRate = None,
    features: options.Features = None,
    hop: options.Hop = None,
    signature: common.Signature = None,
    half: common.Half = False,
    compute: common.Compute = None,
    as_json: common.AsJson = False,
) -> None:
    """Compare two models on the same inputs: results, outputs, layers, speed and size."""
    choices = options.preprocessing(
        context, pixel_range, mean, std, resize, sample_rate, features, hop
    )
    is_plot = output is None or output.suffix.lower() in plot.PLOT_SUFFIXES
    require(is_plot, f"{output}: a plot is one of {', '.join(plot.PLOT_SUFFIXES)}")
    figure = output and plot.new_figure()
    reading, paths = options.reading(kind, top, threshold, anchors), (a, b)
    models = [common.load(path, signature, None) for path in paths]
    subjects = [
        subject_of(path, model, reading, labels, labels_encoding)
        for path, model in zip(paths, models, strict=True)
    ]
    wanted = [describe_model(each)[0] for each in models]
    require(len(wanted[0]) == len(wanted[1]) > 0, "the models must take the same number of inputs")
    is_one_each = len(inputs) == len(wanted[0]) > 1
    items = Items() if is_one_each else Items.of(inputs, [output] if output else [])
    sources = [*paths, *inputs, *(each.path for each in items.sources)]
    files.check_outputs([output] if output else [], sources)

    with common.open_or_connect(compute, None) as device, ExitStack() as stack:
        sides = []
        for at in (0, 1):
            subject, its = _completed(subjects[at], subjects[1 - at], wanted[at], wanted[1 - at])
            own = replace(choices, scaling=choices.scaling or its)
            # Integers in an array are those of A, unless only B is quantized.
            arrays_for = [x if x.scale else y for x, y in zip(*wanted, strict=True)]
            if is_one_each:
                sides.append(_run_once(device, subject, inputs, own, arrays_for, half))
            else:
                job = Pass(lambda: device, subject, items, own, half, False, arrays_for[0])
                stack.callback(job.close)
                sides.append((job.prepared, job.feeder.description, job.outcomes(is_shown=not at)))
        prepared, descriptions, runs = zip(*sides, strict=True)
        agreement, kept = _compare_outputs(models, prepared, runs)
        with common.working("Timing"):
            times = median_milliseconds([*zip(prepared, kept[0], strict=True)])
        layers, no_layers = [], None
        try:
            with common.working("Comparing the layers"):
                layers = layer_errors(device, models, kept, half)
        except DriverError as error:
            no_layers = error.message

    report: dict[str, Any] = {
        key: {
            "file": str(paths[at]),
            "bytes": _size(paths[at], models[at]),
            "ms": times[at],
            "placement": common.placement_summary(prepared[at].placement),
            "preprocessing": descriptions[at],
        }
        for at, key in enumerate("ab")
    }
    report |= agreement.report() | {"layers": layers, "no_layers": no_layers}
    report["skipped"] = items.skipped_as_json()
    if output:
        plot.save_plot(figure, output, report, agreement.item_errors)
    if as_json:
        common.print_json(report)
    else:
        print_comparison(report)


def _size(path: Path, model: Model) -> int:
    source = model.source
    return len(source.content) if isinstance(source, TfliteSource) else path.stat().st_size


def _completed(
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


def _run_once(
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


def _compare_outputs(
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
