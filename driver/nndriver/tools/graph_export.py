"""A model's graph as SVG or as Graphviz's DOT, coloured by backend and kernel."""

import colorsys
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from nndriver.backend.contract import KernelTime
from nndriver.errors import printable
from nndriver.formats.model import Model
from nndriver.model.types import Shape, shape_text

_WIDTH, _HEIGHT, _GAP, _LINE = 230, 54, 26, 15
_LONGEST_LINE = 34
_HUES = 0.33, 0.58, 0.1, 0.8, 0.48
_PORT_COLOUR, _REFUSED_COLOUR = "#eeeeee", "#ff8888"


@dataclass(frozen=True)
class Box:
    """An input, an operation or an output."""

    lines: tuple[str, ...]
    colour: str
    sources: tuple[int, ...]
    """Positions of earlier boxes."""


def boxes_of(
    model: Model,
    shapes: Mapping[int, Shape | None],
    backends: Sequence[str | None],
    kernels: Sequence[KernelTime],
) -> list[Box]:
    """A backend has a hue. Operations of one kernel share a shade, which the next does not have."""
    main, boxes, makers = model.main, list[Box](), dict[int, int]()

    def add(lines: Sequence[str], colour: str, reads: Sequence[int], makes: Sequence[int]) -> None:
        sources = tuple(dict.fromkeys(makers[index] for index in reads if index in makers))
        makers.update(dict.fromkeys(makes, len(boxes)))
        boxes.append(Box(tuple(map(printable, lines)), colour, sources))

    def port(role: str, position: int, index: int) -> list[str]:
        return [f"{role} {position}", main.operands[index].name, shape_text(shapes.get(index))]

    names = [*dict.fromkeys(backends)]
    kernel_of = {at: number for number, each in enumerate(kernels) for at in each.operations}
    for position, index in enumerate(model.inputs):
        add(port("input", position, index), _PORT_COLOUR, (), [index])
    for position, (operation, backend) in enumerate(zip(main.operations, backends, strict=True)):
        number, place = kernel_of.get(position), backend or "no backend"
        place += "" if number is None else f", kernel {number}: {kernels[number].name}"
        made = " ".join(shape_text(shapes.get(index)) for index in operation.outputs)
        colour = _colour(names.index(backend), number) if backend else _REFUSED_COLOUR
        lines = f"{position} {operation.type}", made, place
        add(lines, colour, operation.inputs, operation.outputs)
    for position, index in enumerate(model.outputs):
        add(port("output", position, index), _PORT_COLOUR, [index], ())
    return boxes


def _colour(backend: int, kernel: int | None) -> str:
    saturation = 0.08 if kernel is None else (0.22, 0.6, 0.4)[kernel % 3]
    parts = colorsys.hsv_to_rgb(_HUES[backend % len(_HUES)], saturation, 0.96)
    return "#" + "".join(f"{round(255 * each):02x}" for each in parts)


def as_dot(boxes: Sequence[Box]) -> str:
    # In a label, a backslash starts an escape and an ampersand an entity.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})
    lines = ["digraph model {", '  node [shape=box, style="rounded,filled", fontname=Helvetica];']
    for at, box in enumerate(boxes):
        label = "\\n".join(each.translate(escapes) for each in box.lines)
        lines.append(f'  n{at} [label="{label}", fillcolor="{box.colour}"];')
        lines += [f"  n{source} -> n{at};" for source in box.sources]
    return "\n".join([*lines, "}\n"])


def _places(boxes: Sequence[Box]) -> list[tuple[int, int]]:
    """A column and a row for each: below all of its sources, and near their columns."""
    rows: list[int] = []
    readers = defaultdict[int, list[int]](list)
    for at, box in enumerate(boxes):
        rows.append(1 + max((rows[each] for each in box.sources), default=-1))
        for source in box.sources:
            readers[source].append(at)
    for at, box in enumerate(boxes):  # What only prepares weights goes just above its reader.
        if not box.sources and readers[at]:
            rows[at] = min(rows[each] for each in readers[at]) - 1
    columns: dict[int, int] = {}
    used = defaultdict[int, int](int)

    def wish(at: int) -> float:
        return statistics.fmean([columns[each] for each in boxes[at].sources] or [len(boxes)])

    by_row = defaultdict[int, list[int]](list)
    for at, row in enumerate(rows):
        by_row[row].append(at)
    for row in sorted(by_row):
        for at in sorted(by_row[row], key=wish):
            columns[at], used[row] = used[row], used[row] + 1
    return [(columns[at], row) for at, row in enumerate(rows)]


def as_svg(boxes: Sequence[Box]) -> str:
    corners = [
        (3 * _GAP + column * (_WIDTH + _GAP), _GAP + row * (_HEIGHT + _GAP))
        for column, row in _places(boxes)
    ]
    width = max(x for x, _ in corners) + _WIDTH + _GAP
    height = max(y for _, y in corners) + _HEIGHT + _GAP
    root = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-size": "11"})
    root.attrib |= {"width": str(width), "height": str(height), "font-family": "sans-serif"}

    def add(parent: ElementTree.Element, tag: str, **values: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {key: str(x) for key, x in values.items()})

    add(root, "rect", width=width, height=height, fill="white")
    for box, end in zip(boxes, corners, strict=True):
        for source in box.sources:
            add(root, "path", d=_edge(corners[source], end), fill="none", stroke="#555555")
    for box, (x, y) in zip(boxes, corners, strict=True):
        group = add(root, "g", transform=f"translate({x} {y})")
        add(group, "title").text = "\n".join(box.lines)
        add(group, "rect", width=_WIDTH, height=_HEIGHT, rx=6, fill=box.colour, stroke="#555555")
        for number, line in enumerate(box.lines, 1):
            text = add(group, "text", x=8, y=number * _LINE + 1)
            text.text = line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}..."
            text.set("font-weight", "bold" if number == 1 else "normal")
    return ElementTree.tostring(root, "unicode") + "\n"


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    """One that skips rows runs down the gap to the left of its source, clear of the boxes."""
    (x0, y0), (x1, y1), middle = start, end, _WIDTH // 2
    path, rows = f"M{x0 + middle} {y0 + _HEIGHT}", (y1 - y0) // (_HEIGHT + _GAP)
    if rows > 1:
        lane, half = x0 - 4 - 3 * (rows % 7), _GAP // 2
        path = f"M{x0} {y0 + _HEIGHT // 2} H{lane} V{y1 - half} H{x1 + _GAP}"
        return f"{path} V{y1}"
    return f"{path} L{x1 + middle} {y1}"
