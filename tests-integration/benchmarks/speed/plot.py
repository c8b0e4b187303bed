"""Draws the figures of `runs` for the manual."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.speed.rounds import middle

PANELS = {
    "median_ms": "Median latency (ms)",
    "rate": "Runs per second",
    "cpu_ms": "Worker CPU per run (ms)",
}


def draw(found, path):
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    colours = ["#2a6fb0" if "Calfkit" in label else "#a5a5a5" for label in found]
    for axes, (key, title) in zip(figure.subplots(1, 3, sharey=True), PANELS.items(), strict=True):
        bars = axes.barh(list(found), [middle(r, key) for r in found.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(title=title, xticks=[], xmargin=0.2, ylim=(len(found) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "calfkit"}):
        figure.savefig(path, metadata={"Date": None})
