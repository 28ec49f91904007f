"""`nndriver run`."""

import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common, single_run
from nndriver.cli import job_options as options
from nndriver.cli.destinations import Destinations
from nndriver.cli.job import Items, Pass, Subject, subject_of
from nndriver.errors import require
from nndriver.interface import PreparedModel
from nndriver.tools.inputs.listing import Medium, Source, holds_many, medium_of
from nndriver.tools.inputs.preprocessing import Preprocessing, Resize
from nndriver.tools.inputs.samples import read_sample, rows_of
from nndriver.tools.pipeline import split_rows
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.reader import ResultReader
from nndriver.tools.results.result import Kind
from nndriver.tools.results.writers import Lines
from nndriver.tools.threads import in_order


def run(
    context: typer.Context,
    model: common.ModelPathOrName,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--input",
            "-i",
            help="A photo, a video, a sound, a .npy file, or a folder of them. "
            "Repeat it for more, or for each input of a model that has several.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A picture (.png, .jpg), a video (.mp4), a folder/ for pictures, results (.json, "
            ".jsonl, .csv), or tensors (a .npy for each output, or one .npz). It may be repeated.",
        ),
    ] = None,
    labels: options.Labels = None,
    labels_encoding: options.LabelsEncoding = None,
    top: options.Top = 5,
    kind: options.Kind = None,
    threshold: options.Threshold = None,
    anchors: options.Anchors = None,
    font: Annotated[
        Path | None,
        typer.Option(help="A font for labels that are not ASCII.", rich_help_panel=options.RESULTS),
    ] = None,
    pixel_range: options.PixelRange = (0.0, 1.0),
    mean: options.Mean = None,
    std: options.Deviation = None,
    resize: options.Resize = Resize.STRETCH,
    sample_rate: options.SampleRate = None,
    features: options.Features = None,
    hop: options.Hop = None,
    signature: common.Signature = None,
    batch: common.Batch = None,
    half: common.Half = False,
    compute: common.Compute = None,
    server: common.ServerAddress = None,
    as_json: common.AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Report as CSV.")] = False,
) -> None:
    """Run a model on your files, and show, draw or save its results."""
    require(not (as_json and as_csv), "--json cannot go with --csv")
    paths, form = inputs or [], ".jsonl" if as_json else ".csv" if as_csv else ".txt"
    choices = options.preprocessing(
        context, pixel_range, mean, std, resize, sample_rate, features, hop
    )
    loaded = common.load_unless_named(model, server, signature, batch)
    reading = options.reading(kind, top, threshold, anchors)
    subject = subject_of(model, loaded, reading, labels, labels_encoding)
    others = [each for each in (model, labels, anchors, font) if each]
    with common.device_on_demand(compute, server) as device:
        ports = device().open_model(loaded) if isinstance(loaded, str) else loaded
        has_many = _are_many(paths, len(ports.inputs))
        to = Destinations(outputs or [], has_many, font)
        to.check_count(len(ports.outputs))
        if has_many:
            items = Items.of(paths, to.paths)
            to.check_files([each.path for each in items.sources], others)
            start = time.perf_counter()
            with closing(Pass(device, subject, items, choices, half, batch is None)) as job:
                _run_many(job, items, to, form, start)
        else:
            to.check_files(paths, others)
            _run_once(common.prepare(device(), loaded, half), subject, paths, choices, to, form)


def _are_many(paths: Sequence[Path], input_count: int) -> bool:
    """Whether they are items for the first input, and not one file for each input."""
    if len(paths) == 1:
        return holds_many(paths[0])
    return len(paths) > 1 and input_count == 1


def _run_once(
    prepared: PreparedModel,
    subject: Subject,
    paths: list[Path],
    choices: Preprocessing,
    to: Destinations,
    form: str,
) -> None:
    sample, preprocessing = read_sample(paths, prepared.inputs, choices, subject.metadata)
    with common.working("Running"):
        arrays, timing = prepared.execute_timed(sample.arrays)
    is_repeated = paths and medium_of(paths[0]) is not Medium.ARRAY
    rows = split_rows(arrays, rows_of(prepared.inputs[0]) if is_repeated else 1) or [arrays]
    reader = subject.reader(prepared)
    outcome = Outcome(sample, arrays, reader.read(rows[0], sample))
    subject.check_labels(outcome)
    _deliver([outcome], reader, to, (), form if form == ".csv" else None)

    report = {
        "outputs": single_run.output_reports(prepared.outputs, arrays, subject.reading),
        "placement": prepared.placement,
        "ms": timing.driver_ns / 1e6,
        "preprocessing": preprocessing,
        "kind": reader.kind,
    }
    report |= {} if reader.kind is Kind.RAW else outcome.record()
    for path in to.texts:
        if path.suffix.lower() == ".json":
            single_run.write_report(path, report, outcome)
    if form == ".jsonl":
        common.print_json(report)
    elif form == ".txt":
        single_run.print_report(report, outcome)
    else:
        common.note(f"Preprocessing: {preprocessing}")


def _run_many(job: Pass, items: Items, to: Destinations, form: str, start: float) -> None:
    common.note(f"Preprocessing: {job.feeder.description}")
    ready, printed = time.perf_counter(), None if to.texts and form == ".txt" else form
    count = _deliver(job.outcomes(), job.reader, to, items.sources, printed)
    seconds, rows = time.perf_counter() - start, rows_of(job.prepared.inputs[0])
    common.note(
        f"{count} item(s) in {seconds:.2f} s ({ready - start:.2f} s until the model was ready), "
        f"{count / seconds:.0f} a second, in batches of {rows}; {len(items.skipped)} skipped; "
        f"operations: {common.placement_summary(job.prepared.placement)}"
    )


def _deliver(
    outcomes: Iterable[Outcome],
    reader: ResultReader,
    to: Destinations,
    sources: Sequence[Source],
    form: str | None,
) -> int:
    """To every destination, and with a `form` to standard output. Gives their number."""

    def checked() -> Iterable[Outcome]:
        for position, outcome in enumerate(outcomes):
            if not position:
                to.check_result(reader, outcome)
            yield outcome

    count, lines = 0, form and Lines(form, sources)
    with ExitStack() as stack:
        writers = [stack.enter_context(closing(each)) for each in to.writers(sources)]
        saved: Iterable[Outcome] = map(to.save_pictures, checked())
        if to.has_folders:
            saved = stack.enter_context(in_order(to.save_pictures, checked()))
        for outcome in saved:
            count += 1
            for writer in writers:
                writer.add(outcome)
            if lines:
                lines.add(sys.stdout, outcome)
    return count
