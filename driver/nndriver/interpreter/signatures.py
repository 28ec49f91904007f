"""A file's signatures as `CompiledModel` shows them: ordered, and never none."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from nndriver.errors import require
from nndriver.formats.tflite.reader import TfliteFile, integers, text
from nndriver.interpreter.errors import runtime_error

_DEFAULT_KEY = "<placeholder signature>"

_Item = TypeVar("_Item")


class Port(NamedTuple):
    """An input or an output, with the index of its tensor."""

    name: str
    tensor: int


class Signature(NamedTuple):
    key: str
    subgraph: int
    inputs: list[Port]
    outputs: list[Port]

    def names(self) -> dict[str, list[str]]:
        return {"inputs": [x.name for x in self.inputs], "outputs": [x.name for x in self.outputs]}


def signatures_of(file: TfliteFile) -> list[Signature]:
    """Without any, the main subgraph is one, with its tensors' names."""

    def ports(entries: Any, order: Any) -> list[Port]:
        """As in LiteRT, they are in the subgraph's order, and not the signature's."""
        places = {tensor: at for at, tensor in enumerate(integers(order))}
        found = [Port(text(each.name), each.tensorIndex) for each in entries or ()]
        require(all(x.tensor in places for x in found), "a signature names an inner tensor")
        return sorted(found, key=lambda port: places[port.tensor])

    def signature(table: Any) -> Signature:
        graph = file.subgraph(table.subgraphIndex)
        sides = ports(table.inputs, graph.inputs), ports(table.outputs, graph.outputs)
        return Signature(text(table.signatureKey), table.subgraphIndex, *sides)

    def own_names(indexes: Any) -> list[Port]:
        return [Port(text(main.tensors[each].name), each) for each in integers(indexes)]

    main = file.subgraph(0)
    return [*map(signature, file.root.signatureDefs or ())] or [
        Signature(_DEFAULT_KEY, 0, own_names(main.inputs), own_names(main.outputs))
    ]


def item_at(items: Sequence[_Item], index: int, kind: str) -> _Item:
    if not 0 <= index < len(items):
        raise runtime_error(f"there is no {kind} {index}: there are {len(items)}")
    return items[index]


def item_named(items: Mapping[str, _Item], name: str, kind: str) -> _Item:
    if name not in items:
        raise runtime_error(f"the {kind} {name!r} is not among {list(items)}")
    return items[name]
