"""Draws the chart of the benchmark's core cases."""

import statistics
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from .measure import Result

_VARIANTS = {"compile": ("stock torch.compile", "#9aa0a6"), "explicit": ("fastops", "#d9480f")}


def draw(results: Sequence[Result], hardware: str, path: str) -> None:
    """Each op's time over that of a copy, as the geometric mean of its core cases."""
    ops: dict[str, list[dict[str, float]]] = {}
    for result in results:
        if result["group"] == "core":
            ops.setdefault(result["name"].split()[0], []).append(result["us"])

    figure = Figure(figsize=(7, 1.2 + 0.4 * len(ops)), layout="constrained")
    axes = figure.subplots()
    for offset, (variant, (label, colour)) in zip((-0.2, 0.2), _VARIANTS.items(), strict=True):
        means = [
            statistics.geometric_mean(us[variant] / us["floor"] for us in c) for c in ops.values()
        ]
        places = [row + offset for row in range(len(ops))]
        bars = axes.barh(places, means, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":", label="a copy")
    axes.set_yticks(range(len(ops)), list(ops))
    axes.set_xlabel(f"time over that of a copy, on {hardware} (lower is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastops"}):
        figure.savefig(path)
