"""Redraws docs/performance.svg from that page's two tables of the yardstick. It needs matplotlib."""

from __future__ import annotations

from matplotlib import pyplot
from matplotlib.axes import Axes
from tables import PAGE, section

AHEAD, BEHIND = "#2a7ab0", "#c8553d"
PANELS = {"CPU": "yardstick", "H100": "gpu yardstick"}


def draw(axes: Axes, title: str, table: str) -> None:
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("|")][2:]
    names, leads = [row[0] for row in rows], [float(row[3].rstrip("x |")) for row in rows]
    labels = [f"{lead:.3g}x {row[2]}" for lead, row in zip(leads, rows)]
    colours = [AHEAD if lead >= 1 else BEHIND for lead in leads]
    axes.barh(names, [lead - 1 for lead in leads], left=1, color=colours)
    for name, lead, label in zip(names, leads, labels):
        axes.text(1.08 * max(lead, 1), name, label, va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xscale="log", xlim=(0.8 * min(1, *leads), 6 * max(1, *leads)))
    axes.set_xlabel("the fastest peer's time over tailrace's")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.yaxis.set_inverted(True)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tailrace"})  # small and repeatable
    figure, page = pyplot.figure(figsize=(10, 6), layout="tight"), PAGE.read_text(encoding="utf-8")
    for axes, (title, part) in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS.items()):
        draw(axes, title, section(page, part)[0])
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
