"""Writes kernel times in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nndriver.backend.contract import KernelTime
from nndriver.errors import invalid
from nndriver.formats.model import Model


def write_trace(path: Path, kernels: Sequence[KernelTime], model: Model | None) -> None:
    """Without the model, operations go by their positions alone."""
    describe = model.main.describe_operation if model else "operation {}".format
    events: list[dict[str, Any]] = []
    track_ends: list[int] = []  # Events on one track may not overlap.
    for kernel in sorted(kernels, key=lambda each: each.start_ns):
        free = (number for number, end in enumerate(track_ends) if end <= kernel.start_ns)
        track = next(free, len(track_ends))
        track_ends[track : track + 1] = [kernel.start_ns + kernel.duration_ns]
        details = {
            "operations": [*map(describe, kernel.operations)],
            "bytes": kernel.bytes_moved,
            "arithmetic": kernel.arithmetic,
        }
        times = {"ts": kernel.start_ns / 1e3, "dur": kernel.duration_ns / 1e3}
        events.append(_event("X", kernel.name, track, details) | times)
    events += [
        _event("M", "thread_name", track, {"name": f"kernels {track + 1}"})
        for track in range(len(track_ends))
    ]
    try:
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
    except OSError as error:
        raise invalid(f"{path}: cannot write it: {error.strerror or error}") from None


def _event(phase: str, name: str, track: int, details: dict[str, Any]) -> dict[str, Any]:
    return {"ph": phase, "name": name, "pid": 1, "tid": track + 1, "args": details}
