"""The Markdown that cpu.py writes into docs/performance.md and the README, between pairs of comments."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
NAMES = {
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "numpy": "NumPy",
}

Rows = dict[str, dict[str, Any]]


def section(page: str, part: str) -> re.Match[str]:
    return re.search(rf"(?<=<!-- {part} -->\n).*?(?=\n<!-- end -->)", page, re.DOTALL)


def write(part: str, text: str, path: Path = PAGE) -> None:
    page = path.read_text(encoding="utf-8")
    old = section(page, part)
    path.write_text(page[: old.start()] + text + page[old.end() :], encoding="utf-8")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def processor() -> str:
    about = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    units = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2"}
    unit = next(name for flag, name in units.items() if flag in about["flags"].split())
    return f"{cores()} cores of an {about['model name']} (family {about['cpu family']}) with {unit}"


def number(x: float) -> str:
    return f"{x:,.{0 if x >= 100 else 1 if x >= 10 else 2 if x >= 0.1 else 3}f}"


def table(head: str, rows: Iterable[Iterable[str]], summary: str) -> str:
    lines = [
        f"| {head} |",
        "|---" + "|--:" * head.count("|") + "|",
        *(f"| {' | '.join(row)} |" for row in rows),
    ]
    return "\n".join([*lines, "", textwrap.fill(f"On {processor()}, {summary}", 116)])


def pair(row: dict[str, Any], key: str, scale: float = 1) -> list[str]:
    return [number(row[side][key] * scale) for side in ("tailrace", "peer")]


def lead(row: dict[str, Any], key: str, peer: str = "peer") -> float:
    return row[peer][key] / row["tailrace"][key]


def leads(rows: Rows, key: str, peer: str = "peer") -> str:
    each = [lead(row, key, peer) for row in rows.values() if peer in row]
    return f"{geometric_mean(each):.1f}x in geometric mean, from {min(each):.1f}x to {max(each):.1f}x"


def memory(rows: Rows) -> str:
    return f"{1 / geometric_mean(lead(row, 'memory') for row in rows.values()):.0%}"


def setting(row: dict[str, Any]) -> str:
    return f"{row['peer']['version'].rpartition('.')[0]}, {row['peer']['setting']}"


def shapes(rows: Rows) -> str:
    head = "Model | Threads | Mean, ms | TensorFlow | Its setting | Lead"
    head += " | At p99 | Repeated | Warm-up, s | TensorFlow"
    cells = (
        [name, str(row["tailrace"]["threads"] or cores()), *pair(row, "mean", 1e3), setting(row)]
        + [f"{lead(row, key):.1f}x" for key in ("mean", "p99", "warm")]
        + pair(row, "warm_up")
        for name, row in rows.items()
    )
    return table(head, cells, f"the lead is {leads(rows, 'mean')}.")


def fixed_shape(rows: Rows, peer: str) -> str:
    head = f"Model | Warm, ms | {peer} | Its setting | Lead | First answer, s | {peer} | MB | {peer}"
    cells = [
        [name, *pair(row, "warm", 1e3), setting(row), f"{lead(row, 'warm'):.1f}x"]
        + [*pair(row, "first"), *pair(row, "memory")]
        for name, row in rows.items()
    ]
    summary = (
        f"the lead when warm is {leads(rows, 'warm')}. The first answer comes sooner by"
        f" {leads(rows, 'first')}, in {memory(rows)} of the memory."
    )
    if others := [row["openvino"] for row in rows.values() if "openvino" in row]:
        head += " | OpenVINO, ms"
        for line, row in zip(cells, rows.values()):
            line.append(number(row["openvino"]["warm"] * 1e3) if "openvino" in row else "fails")
        summary += f" OpenVINO {others[0]['version']} runs {len(others)}, and the lead over it is"
        summary += f" {leads(rows, 'warm', 'openvino')}."
    return table(head, cells, summary)


def yardstick(rows: Rows) -> str:
    cells, families = [], {}
    for name, times in rows.items():
        ours, peer = times["tailrace"], min(times.keys() & NAMES, key=times.get)
        copies = f"{ours / times['copy']:.2f}" if "copy" in times else ""
        cells.append([name, number(ours * 1e6), NAMES[peer], f"{times[peer] / ours:.2f}x", copies])
        families.setdefault(name.split("/")[0], []).append(times[peer] / ours)
    means = ", ".join(f"{family} {geometric_mean(each):.1f}x" for family, each in families.items())
    return table(
        "Row | us | Fastest peer | Lead | Copies", cells, f"the leads in geometric mean are: {means}."
    )


def headline(shapes: Rows, models: Rows) -> str:
    def row(measure: str, rows: Rows, key: str) -> str:
        each = [lead(row, key) for row in rows.values()]
        return f"| {measure} | {min(each):.1f}x | {geometric_mean(each):.1f}x |"

    lines = [
        f"On {processor()}, against TensorFlow at the best of its settings for each model:",
        "",
        "| Measure | Least lead | Geometric mean |",
        "|---|--:|--:|",
        row(f"A new shape on each request, {len(shapes)} models", shapes, "mean"),
        row(f"One shape, warm, {len(models)} models", models, "warm"),
        row(f"From import to first answer, in {memory(models)} of the memory", models, "first"),
    ]
    return "\n".join(lines)


TABLES = {
    "shapes": shapes,
    "models": lambda rows: fixed_shape(rows, "TensorFlow"),
    "keras": lambda rows: fixed_shape(rows, "Keras"),
    "yardstick": yardstick,
}
