"""The model that users load and hand to a device."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from nndriver.budget import Charge
from nndriver.errors import invalid, located, require
from nndriver.formats import operation_list
from nndriver.formats.files import read_model_file
from nndriver.formats.tflite.reader import Tables, TfliteFile, has_identifier, reporting_damage
from nndriver.garbage import rare_collections
from nndriver.model.content import Content, charge_once, content_of
from nndriver.model.subgraph import Subgraph, Variables
from nndriver.model.types import Shape
from nndriver.model.wiring import Wiring
from nndriver.v1 import model_pb2


@dataclass(frozen=True)
class TfliteSource:
    """A .tflite file, and the choices with which it was imported."""

    content: Content
    signature: str | None
    input_shapes: tuple[Shape, ...] | None


@dataclass(frozen=True)
class ModelCharge:
    """What a model counts for under the limit `memory_bytes`."""

    own: Charge = field(default_factory=Charge)
    content: Charge = field(default_factory=Charge)
    """For the file's bytes. All models that are read from one content share it."""
    tables: Tables | None = None
    """They share these too, so that a file is decoded once for its signatures and backends."""

    @property
    def size(self) -> int:
        return self.own.size + self.content.size + (self.tables.charge.size if self.tables else 0)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An operation list or an imported .tflite file. Devices validate it."""

    source: TfliteSource | model_pb2.OperationList
    """What the model was read from, and what travels to a service."""
    main: Subgraph
    referenced: tuple[Subgraph, ...]
    relaxed: bool
    extended: bool
    """Whether the vendor extension's operators, types and ranks are allowed."""
    variables: Variables = Variables()  # noqa: RUF009 (it is frozen)
    whole_file: Subgraph | None = None
    """`main` as one opaque operation, for a backend that can run the file as it is."""
    signatures: tuple[str, ...] = ()
    batch: int = 1
    """How many runs of `source` one run of this model is."""
    charge: ModelCharge = field(default_factory=ModelCharge)
    input_names: Mapping[str, int] = field(default_factory=dict)
    output_names: Mapping[str, int] = field(default_factory=dict)
    """The positions of the inputs and outputs, by their names in the signature."""
    wiring: Wiring | None = None
    unwired: "Model | None" = None
    """What `wiring` was applied to."""

    @classmethod
    @rare_collections()
    def load(cls, path: str | os.PathLike[str], *, signature: str | None = None) -> Self:
        """Reads a .tflite file or a JSON operation list, whatever the file is called."""
        with located(os.fspath(path)):
            content = read_model_file(path)
            if has_identifier(content):
                return cls.from_tflite(content, signature=signature)
            try:
                document = json.loads(content[:])
            except (ValueError, RecursionError) as error:
                raise invalid(
                    f"neither a .tflite file nor a JSON operation list ({error})"
                ) from None
            require(signature is None, "an operation list has no signatures")
            return cls.from_dict(document)

    @classmethod
    @rare_collections()
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        """Reads the JSON form of an operation list. Unknown keys are ignored."""
        message = operation_list.parse_json_form(document)
        return cls.from_operation_list(operation_list.without_sample_data(message))

    @classmethod
    @rare_collections()
    def from_tflite(
        cls,
        content: Content | bytearray | memoryview,
        *,
        signature: str | None = None,
        input_shapes: Sequence[Sequence[int]] | None = None,
    ) -> Self:
        """Imports the first subgraph, or a signature's. `input_shapes` replaces the file's own."""
        # Not at the top, so that a client with no .tflite file never loads the schema.
        from nndriver.formats.tflite.importer import import_file

        shapes = None if input_shapes is None else tuple(tuple(map(int, s)) for s in input_shapes)
        held = content if isinstance(content, Content) else content_of(content)
        source, content_charge = TfliteSource(held, signature, shapes), charge_once(held)
        with reporting_damage():
            file = TfliteFile(source.content, shared=True)
            known = ", ".join(map(repr, file.signatures)) or "none"
            require(
                signature in (None, *file.signatures), f"no signature {signature!r}; it has {known}"
            )
            found = import_file(
                file, 0 if signature is None else file.signatures[signature].subgraph, shapes
            )
            input_names, output_names = file.positions_by_name(signature)
        return cls(
            source,
            found.main,
            found.referenced,
            relaxed=file.tolerates_half(),
            extended=True,
            variables=found.variables,
            whole_file=found.whole_file,
            signatures=tuple(file.signatures),
            charge=ModelCharge(file.charge, content_charge, file.tables),
            input_names=input_names,
            output_names=output_names,
        )

    @classmethod
    @rare_collections()
    def from_operation_list(cls, message: model_pb2.OperationList) -> Self:
        main, *referenced = operation_list.read_subgraphs(message, charge := Charge())
        return cls(
            message,
            main,
            tuple(referenced),
            message.relaxed,
            message.extended,
            charge=ModelCharge(charge),
        )

    @property
    def inputs(self) -> tuple[int, ...]:
        """The operands that a caller gives, which leaves out the variables."""
        return self.main.inputs[: len(self.main.inputs) - len(self.variables.read)]

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.main.outputs[: len(self.main.outputs) - len(self.variables.written)]
