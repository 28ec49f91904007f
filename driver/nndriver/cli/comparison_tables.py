"""The report of `nndriver compare`, as tables."""

from pathlib import Path
from typing import Any

from nndriver.cli import common
from nndriver.tools.comparison.layers import fastest_growing

_SHOWN = 5


def _figure(value: float | None, form: str) -> str:
    return "not finite" if value is None else format(value, form)


def print_comparison(report: dict[str, Any]) -> None:
    sides = {"A": report["a"], "B": report["b"]}
    common.print_table(
        ("", "model", "kB", "ms", "operations"),
        (
            (
                key,
                Path(x["file"]).name,
                f"{x['bytes'] / 1e3:,.0f}",
                f"{x['ms']:.3f}",
                x["placement"],
            )
            for key, x in sides.items()
        ),
    )
    if report["outputs"]:
        forms = {"relative_error": ".2%", "largest_difference": ".4g", "cosine": ".5f"}
        common.print_table(
            ("output", "relative error", "largest difference", "cosine"),
            (
                (each["name"] or each["a"], *(_figure(each[x], form) for x, form in forms.items()))
                for each in report["outputs"]
            ),
        )
    if growing := fastest_growing(report["layers"], _SHOWN):
        forms = {"relative_error": ".2%", "growth": "+.2%"}
        common.print_table(
            ("error grows most at", "error", "growth", "tensor"),
            (
                (
                    f"{each['a']} {each['type']}",
                    *(_figure(each[key], form) for key, form in forms.items()),
                    each["name"].partition(";")[0],  # The rest names what was fused into it.
                )
                for each in growing
            ),
        )
    if differing := report["disagreements"][:_SHOWN]:
        common.print_table(
            (f"differing ({len(report['disagreements'])})", "A", "B"),
            ((" ".join(map(str, [*x.values()][:-2])), x["a"], x["b"]) for x in differing),
        )
    for key, side in sides.items():
        print(f"Preprocessing for {key}: {side['preprocessing']}")
    if report["no_layers"]:
        print(common.printable(f"Layers are not compared: {report['no_layers']}"))
    measures = (
        f"; {name.replace('_', ' ')}: {_figure(x, '.2f' if 'distance' in name else '.1%')}"
        for name, x in report["agreement"].items()
    )
    print(f"{report['items']} item(s), {len(report['skipped'])} skipped{''.join(measures)}")
