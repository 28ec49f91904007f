"""Draws the README's chart from what `gpu_speed.py` wrote. It needs matplotlib.

python benchmarks/chart.py results.json... --output docs/speed.svg
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import typer

_PEERS = {
    "speed": "against LiteRT's best of CPU and GPU",
    "pytorch": "against PyTorch with cuDNN and CUDA graphs, both from pinned memory",
}
_INK, _BAR = "#767d86", "#2f81f7"  # Both stand out from a white page and from a black one.
_STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "text.color": _INK,
    "ytick.labelcolor": _INK,
}


def draw(axes, title, rows):
    speedups = [row["speedup"] for row in rows]
    bars = axes.barh([row["name"] for row in rows], speedups, 0.7, color=_BAR)
    labels = [
        f"{row['speedup']:.1f}x  ({row['ms']:.3g} ms against {row['ms'] * row['speedup']:.3g})"
        for row in rows
    ]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle=":", zorder=0)
    axes.set(xlim=(0, 1.55 * max(*speedups, 1)), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.set_frame_on(False)
    axes.tick_params(length=0)
    axes.set_title(f"Speed {title}", loc="left", fontsize=9, fontweight="bold")


def main(results: list[Path], output: Path = Path("speed.svg")):
    runs = [json.loads(path.read_text()) for path in results]
    sections = {name: rows for run in runs for name, rows in run["sections"].items()}
    panels = {
        title: rows
        for name, title in _PEERS.items()
        if (rows := [row for row in sections.get(name, ()) if "speedup" in row])
    }
    if not panels:
        raise typer.BadParameter(f"the results have no rows of {' or '.join(_PEERS)}")
    heights = [len(rows) for rows in panels.values()]
    with plt.rc_context(_STYLE):
        size = (8, 0.22 * sum(heights) + 0.4 * len(panels) + 0.3)
        figure, grid = plt.subplots(
            len(panels), figsize=size, height_ratios=heights, squeeze=False, layout="constrained"
        )
        for (axes,), panel in zip(grid, panels.items(), strict=True):
            draw(axes, *panel)
        figure.supxlabel(f"{runs[-1]['device']}, host array to host array", fontsize=8)
        figure.savefig(output, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
