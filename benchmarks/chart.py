"""Draws tailrace's lead over the fastest peer, from the files that `yardstick.py --json` writes.

    python chart.py ../docs/performance.svg "2 EPYC cores=cpu.json" "H100=gpu.json"

It needs matplotlib.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

AHEAD, BEHIND = "#2a7ab0", "#c8553d"


def draw(axes: Axes, title: str, table: dict[str, dict[str, float]]) -> None:
    leads, labels = [], []
    for times in table.values():
        peer = min(times.keys() - {"tailrace", "copy"}, key=times.__getitem__)
        leads.append(times[peer] / times["tailrace"])
        labels.append(f"{leads[-1]:.3g}x {peer}")
    colours = [AHEAD if lead >= 1 else BEHIND for lead in leads]
    axes.barh(list(table), [lead - 1 for lead in leads], left=1, color=colours)
    for name, lead, label in zip(table, leads, labels):
        axes.text(1.08 * max(lead, 1), name, label, va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xscale="log", xlim=(0.8 * min(1, *leads), 6 * max(1, *leads)))
    axes.set_xlabel("the fastest peer's time over tailrace's")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.yaxis.set_inverted(True)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    parser.add_argument("panels", nargs="+", metavar="TITLE=FILE")
    args = parser.parse_args()

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tailrace"})  # small and repeatable
    count = len(args.panels)
    figure = pyplot.figure(figsize=(2 + 4 * count, 6), layout="tight")
    grid = figure.subplots(1, count, sharey=True, squeeze=False)
    for axes, panel in zip(grid[0], args.panels):
        title, _, path = panel.rpartition("=")
        draw(axes, title, json.loads(Path(path).read_text()))
    figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
