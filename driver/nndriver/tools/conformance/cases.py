"""Reads a folder of cases, and chooses among them."""

import gzip
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nndriver.errors import invalid, located, require
from nndriver.model.types import OperandType

_SUFFIX = ".jsonl.gz"


@dataclass(frozen=True, eq=False)
class Case:
    """One of Android's test cases: a model, its inputs and the expected outputs."""

    spec: str
    """Its file within the folder, without the suffix."""
    name: str
    document: Mapping[str, Any] = field(repr=False)
    """An operation list, with `data` on its inputs and expected outputs."""
    forms: tuple[tuple[str, frozenset[str]], ...]
    """Each operation of every subgraph, with the types of the tensors that it reads and writes."""
    outputs: tuple[tuple[str, tuple[int, ...]], ...]
    """The type and the dimensions of each output."""
    output_sizes: tuple[int, ...]
    """The bytes of the buffer that Android gives each output: at least one."""

    @classmethod
    def of(cls, spec: str, document: Mapping[str, Any]) -> Self:
        try:
            main = document["main"]
            forms = tuple(
                (str(operation["type"]), _tensor_types(subgraph, operation))
                for subgraph in (main, *document.get("referenced", ()))
                for operation in subgraph["operations"]
            )
            outputs = tuple(
                (str(each["type"]), tuple(map(int, each["dimensions"])))
                for each in (main["operands"][index] for index in main["outputs"])
            )
            require(main["operations"] and outputs, "a case needs an operation and an output")
            sizes = (math.prod(shape) * OperandType[kind].dtype.itemsize for kind, shape in outputs)
            room = tuple(max(size, 1) for size in sizes)
            return cls(spec, str(document["name"]), document, forms, outputs, room)
        except (LookupError, TypeError, ValueError) as error:
            raise invalid(f"not a conformance case ({type(error).__name__}: {error})") from None

    @property
    def path(self) -> str:
        return f"{self.spec}/{self.name}"

    @property
    def operations(self) -> set[str]:
        return {operation for operation, _ in self.forms}

    @property
    def expects_failure(self) -> bool:
        return bool(self.document.get("expect_failure"))


def _tensor_types(subgraph: Mapping[str, Any], operation: Mapping[str, Any]) -> frozenset[str]:
    indexes = (*operation["inputs"], *operation["outputs"])
    types = (str(subgraph["operands"][index]["type"]) for index in indexes)
    return frozenset(each for each in types if each.startswith("TENSOR_"))


def load_cases(folder: Path) -> list[Case]:
    require(folder.is_dir(), f"{folder} is not a folder")
    paths = sorted(folder.rglob(f"*{_SUFFIX}"))
    require(paths, f"{folder} holds no {_SUFFIX} files")
    return [
        case
        for path in paths
        for case in _read_spec(path, path.relative_to(folder).as_posix().removesuffix(_SUFFIX))
    ]


def _read_spec(path: Path, spec: str) -> Iterator[Case]:
    try:
        lines = gzip.decompress(path.read_bytes()).splitlines()
    except (OSError, EOFError, zlib.error) as error:
        raise invalid(f"cannot read {path}: {error}") from None
    for number, line in enumerate(lines, start=1):
        with located(f"{path}, line {number}"):
            try:
                document = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise invalid(f"not JSON ({error})") from None
            yield Case.of(spec, document)


def covering_sample(cases: Iterable[Case]) -> list[Case]:
    """A few cases that show every operation with each set of tensor types that it occurs with.

    Short cases that compute something come first. Among those a checksum of the name decides,
    which is fixed, and favours no layout or variation.
    """

    def precedence(case: Case) -> tuple[bool, int, int]:
        is_idle = case.expects_failure or any(0 in shape for _, shape in case.outputs)
        return is_idle, len(case.forms), zlib.crc32(case.name.encode(errors="replace"))

    shown: set[tuple[str, frozenset[str]]] = set()
    chosen = []
    for case in sorted(cases, key=precedence):
        if not shown.issuperset(case.forms):
            shown.update(case.forms)
            chosen.append(case)
    return sorted(chosen, key=lambda case: case.path)
