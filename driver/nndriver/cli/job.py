"""What `run`, `eval` and `compare` share: a model with its metadata, and a pass over many files."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from nndriver.backend.contract import DeviceType
from nndriver.cli import common
from nndriver.compiler.executable import describe_model
from nndriver.errors import DriverError, require
from nndriver.formats.labels import class_count, embedded_labels, read_labels
from nndriver.formats.metadata import Metadata, read_metadata
from nndriver.formats.model import Model
from nndriver.garbage import rare_collections
from nndriver.graph.batching import with_batch
from nndriver.interface import Device, PreparedModel, TensorInfo
from nndriver.model.types import shape_text
from nndriver.tools.inputs.listing import Medium, Source, holds_many, list_sources
from nndriver.tools.inputs.preprocessing import Preprocessing
from nndriver.tools.inputs.samples import Feeder, Sample
from nndriver.tools.pipeline import outcomes
from nndriver.tools.results.detections import read_anchors
from nndriver.tools.results.kind import Kind
from nndriver.tools.results.outcome import Outcome
from nndriver.tools.results.reader import ResultReader
from nndriver.tools.results.recognition import squashed_outputs
from nndriver.tools.results.result import Reading

_GPU_BATCH = 16


@dataclass(frozen=True)
class Subject:
    """A model, or its name on a service, and how to read its outputs."""

    model: Model | str
    reading: Reading
    labels_file: Path | None

    @property
    def metadata(self) -> Metadata:
        return self.reading.metadata

    @property
    def has_variables(self) -> bool | None:
        return None if isinstance(self.model, str) else bool(self.model.variables.written)

    def reader(self, prepared: PreparedModel) -> ResultReader:
        return ResultReader(prepared.inputs, prepared.outputs, self.reading)

    def check_labels(self, outcome: Outcome) -> None:
        """Labels that the user has given must not go unused."""
        if self.labels_file and not getattr(outcome.result, "labels", None):
            count = class_count(self.reading.labels())
            sizes = " and ".join(shape_text(each.shape) for each in outcome.outputs)
            require(
                any(each.shape[-1:] == (count,) for each in outcome.outputs),
                f"{self.labels_file} names {count} classes, but the model gives {sizes}; "
                "an extra class is often the background, which needs a first line of its own",
            )


def reading_of(
    kind: Kind | None, top: int, threshold: float | None, anchors: Path | None
) -> Reading:
    return Reading(kind, top, threshold, read_anchors(anchors) if anchors else None)


def subject_of(
    path: Path, model: Model | str, reading: Reading, labels: Path | None, encoding: str | None
) -> Subject:
    sets = [read_labels(labels, warnings.warn, encoding)] if labels else []
    if not isinstance(model, str):
        metadata = read_metadata(model, warnings.warn)
        sets = sets or embedded_labels(path, warnings.warn, encoding, metadata.label_files)
        reading = replace(reading, metadata=metadata, squashed=squashed_outputs(model))
    return Subject(model, replace(reading, label_sets=sets), labels)


@dataclass
class Items:
    """The files of a pass, and those that it has left out."""

    sources: list[Source] = field(default_factory=list)
    medium: Medium = Medium.PIXELS
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, paths: Sequence[Path], outputs: Sequence[Path] = ()) -> "Items":
        items = cls()
        items.sources, items.medium = list_sources(paths, items.skip, outputs)
        return items

    def skip(self, name: str, reason: str) -> None:
        if name not in self.skipped:
            self.skipped[name] = reason
            common.note(f"skipped {name}: {reason}")

    def skipped_as_json(self) -> list[dict[str, str]]:
        return [{"file": name, "reason": reason} for name, reason in self.skipped.items()]

    def tracked(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """With a progress bar. It fails if no file could be read."""
        sample = None
        with common.progress_bar("Running") as show:
            for sample in samples:
                show(sample.progress, len(self.sources))
                yield sample
        require(sample, "none of the files could be read")


class Pass:
    """One model, run on every item. The files are read while the device starts and compiles."""

    @rare_collections()
    def __init__(
        self,
        device: Callable[[], Device],
        subject: Subject,
        items: Items,
        choices: Preprocessing,
        half: bool,
        may_batch: bool,
        arrays_for: TensorInfo | None = None,
    ) -> None:
        self._subject, self._items = subject, items
        paths = [each.path for each in items.sources]
        is_long = len(paths) >= _GPU_BATCH or any(map(holds_many, paths))
        model = subject.model
        inputs = (
            device().open_model(model).inputs
            if isinstance(model, str)
            else describe_model(model)[0]
        )
        require(inputs, "the model takes no input")
        self.feeder = Feeder(items.medium, inputs[0], choices, subject.metadata, arrays_for)
        with ExitStack() as stack:
            self._samples = stack.enter_context(self.feeder.samples(items.sources, items.skip))
            batched = _batched(device(), model, half) if may_batch and is_long else None
            self.prepared = batched or common.prepare(device(), model, half)
            self.reader = subject.reader(self.prepared)
            self._reading = stack.pop_all()

    def close(self) -> None:
        self._reading.close()

    def outcomes(self, is_shown: bool = True) -> Iterator[Outcome]:
        subject, items = self._subject, self._items
        samples = items.tracked(self._samples) if is_shown else self._samples
        # A service does not say whether a named model has state. One for sound often has.
        is_stateful = (
            self.feeder.is_sound if subject.has_variables is None else subject.has_variables
        )
        for outcome in outcomes(self.prepared, samples, self.reader, is_stateful):
            subject.check_labels(outcome)
            yield outcome


def _batched(device: Device, model: Model | str, half: bool) -> PreparedModel | None:
    """On a GPU, where the model allows it. A CPU gains nothing from a batch."""
    if isinstance(model, str) or model.variables.written or len(model.inputs) != 1:
        return None
    shape = model.main.operands[model.inputs[0]].shape
    is_fixed = shape and len(shape) > 1 and min(shape[1:]) > 0
    if is_fixed and device.get_capabilities().device_type is not DeviceType.CPU:
        with suppress(DriverError):
            return common.prepare(device, with_batch(model, _GPU_BATCH), half)
    return None
