"""Reruns the CPU tables of docs/performance.md, and prints them.

    python cpu.py [PART]... --tensorflow PYTHON [PYTHON]... [--only NAME...] [--write]

Get the models first with served/get.py and models/get.py. The parts are `shapes` and `models`, which are the
default, `keras` and `yardstick`. Each model goes to the first PYTHON whose TensorFlow can run it, so name one
with tensorflow-text too. OpenVINO is a peer if the first has it.

Every setting of every runtime has a fresh process, and a peer's figure is that of its best setting whose
answers are right. Figures are kept in the --results file, and a model that is already there is not run again
unless --only names it. --write updates the page and the README; chart.py then redraws the picture.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import cases
import numpy as np
import tables
from cases import Case
from runtimes import PROTOCOL, unpickled

HERE = Path(__file__).resolve().parent
XLA_PATIENCE = 45  # seconds to the first answer

Figures = dict[str, Any]


class Setting(NamedTuple):
    name: str
    options: dict[str, bool]
    variables: dict[str, str]


PLAIN = Setting("", {}, {})
ONEDNN = [
    Setting(f"oneDNN {word}", {}, {"TF_ENABLE_ONEDNN_OPTS": flag})
    for word, flag in (("on", "1"), ("off", "0"))
]
EAGER = Setting("eager", {"eager": True}, {})
JIT = Setting("XLA", {"jit": True}, {})
CLUSTERS = Setting("XLA clusters", {}, {"TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"})


class Race:
    """One case's requests in a folder, and the runs of each runtime on them."""

    def __init__(self, case: Case, folder: Path) -> None:
        self.case, self.folder = case, folder
        with open(folder / "requests", "wb") as file:
            for request in chain([case.example], case.traffic()):
                pickle.dump(request, file, PROTOCOL)

    def run(
        self, python: str, runtime: str, setting: Setting, rivals: Iterable[Figures] = ()
    ) -> Figures | None:
        """None if it fails, or if its answers are not the recorded ones and tailrace's."""
        order, answers = self.folder / "order", self.folder / runtime
        task = {
            "runtime": runtime,
            "options": setting.options,
            "model": self.case.model,
            "requests": str(self.folder / "requests"),
            "answers": str(answers),
            "patience": XLA_PATIENCE if "XLA" in setting.name else 0,
            "best_warm": min((run["warm"] for run in rivals), default=math.inf),
            "best_traffic": min((run["traffic"] for run in rivals if run["traffic"]), key=sum, default=[]),
        }
        order.write_bytes(pickle.dumps(task))
        variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | setting.variables
        done = subprocess.run(
            [python, HERE / "runtimes.py", order], env=variables, capture_output=True, text=True
        )
        label = f"{self.case.name:22} {runtime + ' ' + setting.name:24}"
        try:
            assert done.returncode != -signal.SIGALRM, f"no answer in {XLA_PATIENCE} s"
            assert done.returncode == 0, done.stderr[-200:]
            self.check(answers)
        except AssertionError as problem:
            print(label, "failed:", " ".join(str(problem).split())[:200], file=sys.stderr)
            return None
        run = pickle.loads(order.read_bytes()) | {"setting": setting.name, "variables": setting.variables}
        traffic = f"{sum(run['traffic']):7.2f} s of traffic" if run["traffic"] else ""
        print(
            label, f"{run['first']:6.2f} s first {run['warm'] * 1e3:9.3f} ms warm", traffic, file=sys.stderr
        )
        return run

    def check(self, answers: Path) -> None:
        for i, (got, ours) in enumerate(zip(unpickled(answers), unpickled(self.folder / "tailrace"))):
            if i < 2:
                self.case.check(got, self.case.expected or ours)
            else:
                self.case.check(got, ours, cases.SWAPPED_IDS)

    def peer(self, pythons: list[str], runtime: str) -> list[Figures]:
        """The runs of TensorFlow or Keras, each setting on top of the best one so far.

        XLA gets the whole model where it can, and else the clusters that TensorFlow finds.
        """
        for python in pythons:
            if first := self.run(python, runtime, ONEDNN[0]):
                break
        else:
            return []
        runs = [first]

        def tried(setting: Setting) -> bool:
            variables = min(runs, key=lambda run: run["warm"])["variables"] | setting.variables
            if run := self.run(python, runtime, setting._replace(variables=variables), runs):
                runs.append(run)
            return bool(run)

        tried(ONEDNN[1])
        strings = any(x.dtype == object for x in self.case.example)
        if strings or self.case.path.suffix in (".pb", ".meta") or not tried(JIT):
            tried(CLUSTERS)
        if runtime == "keras":
            tried(EAGER)
        return runs


def best(runs: list[Figures]) -> Figures:
    """Each figure at its best. The first third of the traffic warms a process up, and the rest is timed."""
    figures = {key: min(run[key] for run in runs) for key in ("first", "warm", "memory")}
    quickest = min(runs, key=lambda run: run["warm"])
    if served := [
        np.split(run["traffic"], [len(run["traffic"]) // 3]) + [run] for run in runs if run["traffic"]
    ]:
        figures["warm_up"] = min(early.sum() for early, _, _ in served)
        figures["p99"] = min(np.percentile(late, 99) for _, late, _ in served)
        _, late, quickest = min(served, key=lambda parts: parts[1].mean())
        figures["mean"] = late.mean()
    return figures | {key: quickest[key] for key in ("setting", "version")}


def measure(case: Case, part: str, pythons: list[str]) -> dict[str, Figures] | None:
    with tempfile.TemporaryDirectory() as folder:
        race = Race(case, Path(folder))
        # The first process fills the compile cache.
        ours = race.run(sys.executable, "tailrace", PLAIN) and race.run(sys.executable, "tailrace", PLAIN)
        theirs = ours and race.peer(pythons, "keras" if part == "keras" else "tensorflow")
        if not theirs:
            return None
        row = {"tailrace": best([ours]) | {"threads": case.threads}, "peer": best(theirs)}
        if part == "models" and (run := race.run(pythons[0], "openvino", PLAIN)):
            row["openvino"] = best([run])
        return row


def cases_of(part: str, args: argparse.Namespace, scratch: Path) -> Iterable[Case]:
    if part != "keras":
        return cases.changing_shapes() if part == "shapes" else cases.real_models()
    subprocess.run([args.tensorflow[0], HERE / "keras_models.py", scratch], check=True)
    return map(cases.keras_file, [*sorted(scratch.glob("*.keras")), *args.keras])


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["shapes", "models"])
    parser.add_argument("--tensorflow", nargs="+", metavar="PYTHON", default=[sys.executable])
    parser.add_argument("--peers", metavar="PYTHON", default=sys.executable, help="has the yardstick's peers")
    parser.add_argument("--keras", nargs="+", type=Path, metavar="FILE", default=[], help="more Keras files")
    parser.add_argument("--only", nargs="+", metavar="NAME", default=[])
    parser.add_argument("--results", type=Path, metavar="FILE", default="cpu.json")
    parser.add_argument("--write", action="store_true")
    args, failed = parser.parse_args(), []
    if unknown := set(args.parts) - set(tables.TABLES):
        parser.error(f"no part is called {', '.join(unknown)}")
    results = json.loads(args.results.read_text()) if args.results.exists() else {}

    for part in args.parts:
        rows = results.setdefault(part, {})
        with tempfile.TemporaryDirectory() as scratch:
            if part == "yardstick":
                for match in args.only or ["*"] * (not rows):
                    options = ["--match", match, "--json", file := Path(scratch, "rows.json")]
                    subprocess.run(
                        [args.peers, HERE / "yardstick.py", *options], stdout=sys.stderr, check=True
                    )
                    rows |= json.loads(file.read_text())
                    args.results.write_text(json.dumps(results, indent=1))
                continue
            for case in cases_of(part, args, Path(scratch)):
                if case.name in args.only if args.only else case.name not in rows:
                    rows.pop(case.name, None)
                    if row := measure(case, part, args.tensorflow):
                        rows[case.name] = row
                    else:
                        failed.append(case.name)
                    args.results.write_text(json.dumps(results, indent=1))

    for part in filter(results.get, args.parts):
        print(text := tables.TABLES[part](results[part]), end="\n\n")
        if args.write and not failed:
            tables.write(part, text)
    if args.write and not failed and results.get("shapes") and results.get("models"):
        tables.write("headline", tables.headline(results["shapes"], results["models"]), tables.README)
    return f"no right answers on both sides for {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
