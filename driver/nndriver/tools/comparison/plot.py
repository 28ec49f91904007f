"""Plots a comparison."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nndriver.errors import printable
from nndriver.tools.comparison.layers import fastest_growing
from nndriver.tools.media.access import media_extra, writing

PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_COLOURS = "#4477aa", "#ee7733"
_MARKED_LAYERS = 3


def new_figure() -> Any:
    with media_extra("a plot"):
        from matplotlib.figure import Figure
    return Figure((9, 4), 110, layout="constrained")


def save_plot(figure: Any, path: Path, report: dict[str, Any], errors: Sequence[float]) -> None:
    """The error of each layer, or if none match that of each item, beside sizes and times."""
    panels = figure.subplot_mosaic([["error", "bytes"], ["error", "ms"]], width_ratios=(3, 1))
    names = (f"{key.upper()}: {printable(Path(report[key]['file']).name)}" for key in "ab")
    figure.suptitle("    ".join(names), parse_math=False)
    axes, layers = panels["error"], report["layers"]
    if layers:
        percent = 100 * np.array([each["relative_error"] for each in layers], float)
        axes.plot([each["a"] for each in layers], percent, ".-", color=_COLOURS[0])
        for rank, each in enumerate(fastest_growing(layers, _MARKED_LAYERS)):
            label = f"{each['a']} {printable(each['type'])}".replace("$", r"\$")
            height = 100 * (each["relative_error"] or 0)
            axes.plot(each["a"], height, "os^"[rank], color=_COLOURS[1], label=label)
        if len(axes.lines) > 1:
            axes.legend(title="The error grows most at", frameon=False)
    else:
        axes.plot(100 * np.array(errors), ".", color=_COLOURS[0])
    axes.set(xlabel="Operation of A" if layers else "Item", ylabel="Error of B against A, %")
    axes.set_ylim(bottom=0)
    axes.locator_params("x", integer=True)
    for key, title, unit in (("bytes", "Size, kB", 1e3), ("ms", "One run, ms", 1)):
        values = [report[each][key] / unit for each in "ab"]
        bars = panels[key].barh(["A", "B"], values, color=_COLOURS)
        panels[key].bar_label(bars, fmt="{:,.0f}" if min(values) > 99 else "{:.3g}", padding=2)
        panels[key].set(title=title, xticks=[], xlim=(0, 1.35 * max(values)), ylim=(1.6, -0.6))
    for each in panels.values():
        each.spines[["top", "right"]].set_visible(False)
    with writing(path):
        figure.savefig(path)
