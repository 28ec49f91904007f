"""The two ways of `nndriver run`: once on one file for each input, or on many items."""

import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from nndriver.cli import common, single_run
from nndriver.cli.destinations import Destinations
from nndriver.cli.job import Items, Pass, Subject
from nndriver.interface import PreparedModel
from nndriver.tools.inputs.listing import Medium, Source, holds_many, medium_of
from nndriver.tools.inputs.preprocessing import Preprocessing
from nndriver.tools.inputs.samples import read_sample, rows_of
from nndriver.tools.pipeline import split_rows
from nndriver.tools.results.kind import Kind
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.reader import ResultReader
from nndriver.tools.results.writers import Lines
from nndriver.tools.threads import in_order


def are_many(paths: Sequence[Path], input_count: int) -> bool:
    """Whether they are items for the first input, and not one file for each input."""
    if len(paths) == 1:
        return holds_many(paths[0])
    return len(paths) > 1 and input_count == 1


def run_once(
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
        single_run.print_report(report, outcome, bool(subject.reading.label_sets))
    else:
        common.note(f"Preprocessing: {preprocessing}")


def run_many(job: Pass, items: Items, to: Destinations, form: str, start: float) -> None:
    common.note(f"Preprocessing: {job.feeder.description}")
    ready, printed = time.perf_counter(), None if to.texts and form == ".txt" else form
    count = _deliver(job.outcomes(), job.reader, to, items.sources, printed)
    seconds, rows = time.perf_counter() - start, rows_of(job.prepared.inputs[0])
    # A rate that the start has halved would say little of the model.
    rate = f"{count / seconds:.0f} a second, " * (ready - start < seconds / 2)
    common.note(
        f"{count} item(s) in {seconds:.2f} s ({ready - start:.2f} s until the model was ready), "
        f"{rate}in batches of {rows}; {len(items.skipped)} skipped; "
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
