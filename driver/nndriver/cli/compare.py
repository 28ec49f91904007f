"""`nndriver compare`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from nndriver.cli import common
from nndriver.cli import job_options as options
from nndriver.errors import DriverError, require
from nndriver.tools.inputs.preprocessing import Resize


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
    from nndriver.cli import comparing, files
    from nndriver.cli.comparison_tables import print_comparison
    from nndriver.cli.job import Items, Pass, reading_of, subject_of
    from nndriver.compiler.executable import describe_model
    from nndriver.tools.comparison import plot
    from nndriver.tools.comparison.layers import layer_errors
    from nndriver.tools.comparison.outputs import median_milliseconds

    choices = options.preprocessing(
        context, pixel_range, mean, std, resize, sample_rate, features, hop
    )
    is_plot = output is None or output.suffix.lower() in plot.PLOT_SUFFIXES
    require(is_plot, f"{output}: a plot is one of {', '.join(plot.PLOT_SUFFIXES)}")
    figure = output and plot.new_figure()
    reading, paths = reading_of(kind, top, threshold, anchors), (a, b)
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
            subject, its = comparing.completed(
                subjects[at], subjects[1 - at], wanted[at], wanted[1 - at]
            )
            own = replace(choices, scaling=choices.scaling or its)
            # Integers in an array are those of A, unless only B is quantized.
            arrays_for = [x if x.scale else y for x, y in zip(*wanted, strict=True)]
            if is_one_each:
                sides.append(comparing.run_once(device, subject, inputs, own, arrays_for, half))
            else:
                job = Pass(lambda: device, subject, items, own, half, False, arrays_for[0])
                stack.callback(job.close)
                sides.append((job.prepared, job.feeder.description, job.outcomes(is_shown=not at)))
        prepared, descriptions, runs = zip(*sides, strict=True)
        agreement, kept = comparing.compare_outputs(models, prepared, runs)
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
            "bytes": comparing.size(paths[at], models[at]),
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
