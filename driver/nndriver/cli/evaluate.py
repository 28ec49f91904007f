"""`nndriver eval`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from nndriver.cli import common
from nndriver.cli import job_options as options
from nndriver.tools.inputs.preprocessing import Resize


def evaluate(
    context: typer.Context,
    model: common.ModelPathOrName,
    folder: Annotated[
        Path,
        typer.Option(
            "--input",
            "-i",
            help="A folder with a subfolder for each class, named by its label or its number.",
        ),
    ],
    labels: options.Labels = None,
    labels_encoding: options.LabelsEncoding = None,
    top: options.Top = 5,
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
) -> None:
    """Measure a classifier's accuracy on a folder that has one subfolder for each class."""
    from nndriver.cli import evaluation
    from nndriver.cli.job import Pass, subject_of
    from nndriver.tools.results.kind import Kind
    from nndriver.tools.results.result import Reading

    choices = options.preprocessing(
        context, pixel_range, mean, std, resize, sample_rate, features, hop
    )
    loaded = common.load_unless_named(model, server, signature, batch)
    subject = subject_of(model, loaded, Reading(Kind.CLASSES), labels, labels_encoding)
    items = evaluation.sorted_items(folder)
    with (
        common.device_on_demand(compute, server) as device,
        closing(Pass(device, subject, items, choices, half, batch is None)) as job,
    ):
        report = evaluation.measure(job, items, top)
    report |= {"preprocessing": job.feeder.description, "skipped": items.skipped_as_json()}
    if as_json:
        common.print_json(report)
    else:
        evaluation.print_report(report)
