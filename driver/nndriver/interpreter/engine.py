"""Prepares and runs one .tflite file, for both `Interpreter` and `CompiledModel`."""

import os
import sys
from collections import Counter
from functools import lru_cache

from nndriver.errors import DriverError, ErrorStatus, detached, located, printable
from nndriver.formats.files import read_model_file
from nndriver.formats.model import Model
from nndriver.formats.tflite.reader import TfliteFile, integers, reporting_damage
from nndriver.interface import Device, PreparedModel, Stream
from nndriver.interpreter.delegates import foreign_hardware
from nndriver.interpreter.devices import usable_here
from nndriver.interpreter.errors import DriverRuntimeError, raised_as, runtime_error
from nndriver.interpreter.tensors import Tensors
from nndriver.model.content import content_of
from nndriver.model.types import Shape, is_known

ModelPath = str | bytes | os.PathLike[str]

_PREPARED_MODELS = 8


class Engine:
    """Runs the subgraphs of one file, which share their variables."""

    def __init__(
        self,
        device: Device,
        path: ModelPath | None,
        data: bytes | None,
        preserves_all: bool = False,
    ) -> None:
        self.device, self._name = device, os.fsdecode(path) if path else "the model"
        with located(self._name), reporting_damage():
            content = read_model_file(self._name) if path else content_of(data or b"")
            self.file = runnable = TfliteFile(content, shared=True)
            self.foreign_hardware = foreign_hardware(self.file)
            if preserves_all:
                # Not at the top, since importing it loads the schema.
                from nndriver.interpreter.intermediates import with_all_outputs

                runnable = TfliteFile(with_all_outputs(self.file), shared=True)
            self.tensors = [
                Tensors(self.file, index, integers(each.outputs))
                for index, each in enumerate(runnable.root.subgraphs)
            ]
        names = {each.subgraph: name for name, each in self.file.signatures.items()}
        stated = [each.input_shapes() for each in self.tensors]
        self._streams: dict[int, Stream] = {}
        self._prepared: dict[int, PreparedModel | DriverError] = {}
        """An error is for a subgraph that cannot run at the shapes that the file states."""
        self._stateful = stateful = set[int]()
        self._has_state = False
        """Whether a run may have changed a variable."""
        name, hardware = self._name, self.foreign_hardware  # `self` in `prepare` would be a cycle.

        @lru_cache(_PREPARED_MODELS)
        def prepare(
            device: Device, subgraph: int, shapes: tuple[Shape, ...]
        ) -> PreparedModel | DriverError:
            """Gives the error if the file's own shapes may be at fault, and raises any other."""
            signature = names[subgraph] if subgraph else None
            model = Model.from_tflite(runnable.content, signature=signature, input_shapes=shapes)
            if model.variables.read or model.variables.written:
                stateful.add(subgraph)
            try:
                prepared = device.prepare(model)
            except DriverError as error:
                if hardware:
                    raise _compiled_for(hardware, name) from error
                if error.status is ErrorStatus.INVALID_ARGUMENT and shapes == stated[subgraph]:
                    return detached(error)
                raise
            _announce(name if signature is None else f"{name} ({signature})", prepared)
            return prepared

        self._prepare = prepare

    def allocate(self, subgraph: int) -> None:
        tensors = self.tensors[subgraph]
        if tensors.buffers:
            return
        with raised_as(DriverRuntimeError):
            self._follow_fork()
            was_allocated = subgraph in self._streams
            prepared = self._open(subgraph)
            # Scripts allocate before they resize, and LiteRT lets placeholder shapes pass.
            if isinstance(prepared, DriverError):
                return tensors.allocate()
            if was_allocated:
                self.reset()
        for index, info in zip(tensors.results, prepared.outputs, strict=True):
            if is_known(info.shape):
                tensors.shapes[index] = info.shape
        tensors.allocate()

    def prepared(self, subgraph: int) -> PreparedModel:
        """Of a subgraph that is allocated."""
        prepared = self._prepared[subgraph]
        if isinstance(prepared, DriverError):
            raise DriverRuntimeError(prepared.status, prepared.message)
        return prepared

    def begin_run(self, subgraph: int) -> Stream:
        """The stream of a subgraph that is allocated."""
        self._follow_fork()
        self.prepared(subgraph)
        self._has_state |= subgraph in self._stateful
        return self._streams[subgraph]

    def has_variables(self, subgraph: int) -> bool:
        return subgraph in self._stateful

    def invoke(self, subgraph: int) -> None:
        tensors = self.tensors[subgraph]
        if not tensors.buffers:
            raise runtime_error("Invoke called on model that is not ready; call allocate_tensors()")
        with raised_as(DriverRuntimeError):
            stream = self.begin_run(subgraph)
            tensors.keep(stream.execute([tensors.buffers[i] for i in tensors.inputs]))

    def reset(self) -> None:
        """Resets variable tensors. Like LiteRT, it leaves resource variables as they are."""
        if stream := next(iter(self._streams.values()), None):
            stream.reset(keep_resources=True)

    def _open(self, subgraph: int) -> PreparedModel | DriverError:
        shapes = self.tensors[subgraph].input_shapes()
        prepared = self._prepared[subgraph] = self._prepare(self.device, subgraph, shapes)
        if not isinstance(prepared, DriverError):
            self._streams[subgraph] = prepared.stream(next(iter(self._streams.values()), None))
        return prepared

    def _follow_fork(self) -> None:
        """Variables that have changed cannot leave the GPU, so their model's runs fail there."""
        if not self._has_state and (device := usable_here(self.device)) is not self.device:
            self.device, self._streams = device, {}
            for subgraph in [each for each in self._prepared if self.tensors[each].buffers]:
                self._open(subgraph)


def _compiled_for(hardware: str, name: str) -> DriverError:
    return DriverError(
        ErrorStatus.GENERAL_FAILURE,
        f"{name} was compiled for {hardware}, and holds code that only that hardware runs. "
        "Use the .tflite file that it was compiled from",
    )


def _announce(name: str, prepared: PreparedModel) -> None:
    if os.environ.get("NNDRIVER_VERBOSE"):
        counts = Counter(prepared.placement).items()
        places = ", ".join(f"{count} on {backend}" for backend, count in counts)
        print(printable(f"nndriver: operations of {name}: {places}"), file=sys.stderr)
