"""`nndriver run`."""

import io
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common
from nndriver.cli import job_options as options
from nndriver.errors import require
from nndriver.garbage import rare_collections
from nndriver.tools.inputs.preprocessing import Resize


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
    more: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILES", help="More for --input, as a pattern such as *.jpg gives."),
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
    with rare_collections():
        from nndriver.cli import running
        from nndriver.cli.destinations import Destinations
        from nndriver.cli.job import Items, Pass, reading_of, subject_of

    require(not (as_json and as_csv), "--json cannot go with --csv")
    if as_csv and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # As in a .csv file.
    paths, form = (
        [*(inputs or ()), *(more or ())],
        ".jsonl" if as_json else ".csv" if as_csv else ".txt",
    )
    choices = options.preprocessing(
        context, pixel_range, mean, std, resize, sample_rate, features, hop
    )
    loaded = common.load_unless_named(model, server, signature, batch)
    reading = reading_of(kind, top, threshold, anchors)
    subject = subject_of(model, loaded, reading, labels, labels_encoding)
    others = [each for each in (model, labels, anchors, font) if each]
    with common.device_on_demand(compute, server) as device:
        ports = device().open_model(loaded) if isinstance(loaded, str) else loaded
        # The order between the two is lost, and it decides which input a file feeds.
        is_mixed = inputs and more and len(ports.inputs) > 1
        require(not is_mixed, "the model has several inputs: put --input before every file")
        has_many = running.are_many(paths, len(ports.inputs))
        to = Destinations(outputs or [], has_many, font)
        to.check_count(len(ports.outputs))
        if has_many:
            items = Items.of(paths, to.paths)
            to.check_files([each.path for each in items.sources], others)
            start = time.perf_counter()
            with closing(Pass(device, subject, items, choices, half, batch is None)) as job:
                running.run_many(job, items, to, form, start)
        else:
            to.check_files(paths, others)
            running.run_once(
                common.prepare(device(), loaded, half), subject, paths, choices, to, form
            )
