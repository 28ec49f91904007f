"""The model that users load and hand to a device."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nndriver.errors import invalid, located, require
from nndriver.model import operation_list, tflite
from nndriver.model.subgraph import Subgraph
from nndriver.v1 import model_pb2


@dataclass(frozen=True, eq=False)
class Model:
    """An operation list or an imported .tflite file. Devices validate it."""

    main: Subgraph = field(repr=False)
    referenced: tuple[Subgraph, ...] = field(repr=False)
    relaxed: bool
    extended: bool
    """Whether the vendor extension's operators, types and ranks are allowed."""
    source: bytes | model_pb2.OperationList = field(repr=False)
    """What the model was read from, and what travels to a service."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a .tflite file or a JSON operation list, whatever the file is called."""
        with located(os.fspath(path)):
            try:
                content = Path(path).read_bytes()
            except OSError as error:
                raise invalid(f"cannot read the model: {error.strerror}") from None
            require(content, "the file is empty")
            if tflite.has_identifier(content):
                return cls.from_tflite(content)
            try:
                document = json.loads(content)
            except (ValueError, RecursionError) as error:
                raise invalid(
                    f"neither a .tflite file nor a JSON operation list ({error})"
                ) from None
            return cls.from_dict(document)

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        """Reads the JSON form of an operation list. Unknown keys are ignored."""
        message = operation_list.parse_json_form(document)
        return cls.from_operation_list(operation_list.without_sample_data(message))

    @classmethod
    def from_tflite(cls, content: bytes) -> Self:
        """Imports the bytes of a .tflite file."""
        content = bytes(content)
        main, *referenced = tflite.import_subgraphs(content)
        return cls(main, tuple(referenced), relaxed=False, extended=True, source=content)

    @classmethod
    def from_operation_list(cls, message: model_pb2.OperationList) -> Self:
        main, *referenced = operation_list.read_subgraphs(message)
        return cls(main, tuple(referenced), message.relaxed, message.extended, message)
