"""Draws a run's speed-ups, for the docs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .race import Result

MET, MISSED = "#2b6cb0", "#dd8a1c"
TICKS = (0.5, 1, 2, 5, 10, 20, 50)


def draw(results: Sequence[Result], setting: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.21 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, (_, speedup, target) in enumerate(results):
        axes.barh(row, speedup - 1, left=1, color=MET if speedup >= (target or 0) else MISSED)
        axes.text(max(speedup, target or 1, 1) * 1.05, row, f"{speedup:.2f}", va="center", size=8)
        if target and target != 1:
            axes.vlines(target, row - 0.45, row + 0.45, color="black")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.set_xlim(TICKS[0], 1.5 * max(each.speedup for each in results))
    axes.set_yticks(range(len(results)), [each.name for each in results], size=8)
    axes.set_ylim(len(results), -1)
    axes.set_xlabel("The peer's time divided by ours. A mark is a target; orange is short of it.")
    axes.set_title(f"deepwheel on the CPU: {setting}", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "deepwheel"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
