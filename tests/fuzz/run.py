"""Fuzzes one decoder with atheris: `python -m tests.fuzz.run TARGET CORPUS_FOLDER -max_total_time=300`.

The targets are in targets.py and serve_targets.py. An input that fails is written to a crash-* file.
"""

import contextlib
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["tailrace.graph", "tailrace.serve"], exclude=["tailrace.graph.ops", "tailrace.graph.builder"]
):
    import tailrace as tr
    from tests.fuzz import serve_targets, targets

if __name__ == "__main__":
    program, name, corpus, *options = sys.argv
    target, seeds = next(x for x in (targets.SEEDS | serve_targets.SEEDS).items() if x[0].__name__ == name)
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        Path(corpus, f"seed-{number}").write_bytes(seed)

    def attempt(data):
        with contextlib.suppress(tr.Error):
            target(data)

    atheris.Setup([program, corpus, *options], attempt)
    atheris.Fuzz()
