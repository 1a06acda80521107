"""Writes a release's files into a folder named by its version. With that release installed, in the root of
a clone: `python -P - < tests/release/record.py`, which keeps the clone's path out of the pickles.
"""

import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tailrace as tr
from tailrace.registry.ops import OPS

TESTS = Path("tests").resolve()
OUT = TESTS / "release" / tr.__version__
surface = runpy.run_path(str(TESTS / "release/surface.py"))


def tailrace(words):
    command = [sys.executable, "-m", "tailrace", *words.split()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def loaded(path, **options):
    graph = tr.load(path, **options)
    graph.folder = os.path.relpath(graph.folder)
    return graph


def begin_batch(words, name, unfinished):
    tailrace(f"batch {words} --out {name} --workers 1")
    Path(name, unfinished).unlink()
    shutil.copytree(name, OUT / name)


def pickles():
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, 3], name="x")
        scale = tr.Variable(np.float32([1, 2, 3]), name="scale")
        sums = tr.map_fn(lambda row: tr.cumsum(tr.top_k(row * scale, 2)[0]), x)
        y = tr.where(sums > 8, sums, -sums, name="y")
        scale.assign([2, 2, 2], name="set")
    for name in ("saved.pb", "saved.pbtxt"):
        graph.save(name, outputs=["y"])
        shutil.copy(name, OUT)
    yield "built", (y, graph, scale)
    yield "graph", loaded("saved.pb")
    (session := tr.Session(graph)).run("set")
    yield "session", session

    yield "saved_model", loaded("objects")
    yield "signatures", loaded("objects", signature=["serving_default", "count"])
    (session := tr.Session(loaded("objects", signature="count"), compile=False)).run("calls", {"step": 5})
    yield "saved_model_session", session
    yield "checkpoint", (graph := loaded("training"))

    def lacking():
        raise tr.FileError("b cannot be read: the checkpoint lacks it")

    graph.variables["b"] = lacking
    yield "damaged_checkpoint", graph

    for name in ("undeclared", "frames"):
        repr(graph := loaded(shutil.copy(TESTS / f"release/{name}.pbtxt", ".")))  # which infers specs
        yield name, graph


with tempfile.TemporaryDirectory() as scratch:
    shutil.copytree(TESTS / "models", scratch, dirs_exist_ok=True)
    os.chdir(scratch)
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    for name, thing in pickles():
        (OUT / f"{name}.pickle").write_bytes(pickle.dumps(thing))

    os.mkdir("shards")
    for name in "ab":
        np.savez(f"shards/{name}.npz", x=np.float32([[3, 1, 2], [0, 5, 4]]), words=["milk", "jam"])
    shutil.copytree("shards", OUT / "shards")
    begin_batch("saved.pb shards/a.npz shards/b.npz -o y", "begun", "b.npz")
    Path("objects/assets/unused.txt").write_bytes(b"no node names this\n")
    begin_batch("objects shards/a.npz shards/b.npz -o price", "begun_with_assets", "b.npz")

    commands = {f"tailrace {c}": surface["options"](tailrace(f"{c} --help")) for c in surface["COMMANDS"]}
    attributes = {name: " ".join(op.defaults) for name, op in sorted(OPS.items()) if name[0] != "_"}
    (OUT / "surface.json").write_text(json.dumps(surface["functions"]() | commands, indent=0))
    (OUT / "attributes.json").write_text(json.dumps(attributes, indent=0))
