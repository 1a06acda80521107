"""What each release offered and stored still works. record.py wrote the files, with that release."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy import float32 as f32

import tailrace as tr
from tailrace.registry.ops import OPS
from tests.cli.test_cli import cli  # noqa: F401
from tests.release import surface
from tests.support.model_files import MODELS

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
FEEDS, Y = {"x": f32([[3, 1, 2], [0, 5, 4]])}, [[-6, 9], [12, 22]]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def released(stored):
    return json.loads((stored / "surface.json").read_bytes())


def test_every_public_name_is_on_record():
    assert surface.functions().keys() <= released(RELEASES[-1]).keys()


def test_functions_keep_their_parameters(stored):
    now = surface.functions()
    for name, old in released(stored).items():
        if not name.startswith("tailrace "):
            placed = [parameter for parameter in old if not parameter.endswith("*")]
            assert set(old) <= set(now[name]) and now[name][: len(placed)] == placed, name


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_commands_keep_their_options(stored, cli, command):  # noqa: F811
    options = released(stored).get(f"tailrace {command}", ())
    assert set(options) <= set(surface.options(cli(command, "--help").out))


@pytest.mark.parametrize("name", ["saved.pb", "saved.pbtxt"])
def test_saved_graphs(stored, name):
    assert tr.Session(tr.load(stored / name), compile=False).run("y", FEEDS).tolist() == Y


@pytest.fixture(params=["as released", "pickled again"])
def unpickled(request, stored, monkeypatch, tmp_path):
    def unpickled(name):
        monkeypatch.chdir(MODELS)  # the pickles name their models' folders from here
        thing = pickle.loads((stored / f"{name}.pickle").read_bytes())
        monkeypatch.chdir(tmp_path)
        return thing if request.param == "as released" else pickle.loads(pickle.dumps(thing))

    return unpickled


GRAPHS = {
    "graph": (FEEDS, "y", Y),
    "saved_model": ({"words": ["milk", "jam"]}, "total", [[6, 9], [14, 17]]),
    "checkpoint": ({"x": f32([[1, 0, 0, 0, 0, 1]])}, "y", [[110, 212]]),
    "frames": ({"x": f32(3)}, "y", -11),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_pickled_graphs(unpickled, session, name):
    (feeds, fetch, want), graph = GRAPHS[name], unpickled(name)
    assert session(graph).run(fetch, feeds).tolist() == want
    graph.save("frozen.pb", fetch)
    frozen, named = tr.load("frozen.pb"), {graph.tensor(key).name: x for key, x in feeds.items()}
    assert tr.Session(frozen, compile=False).run(graph.tensor(fetch).name, named).tolist() == want


def test_a_built_graph_keeps_its_tensors_and_can_grow(unpickled, session):
    y, graph, scale = unpickled("built")
    with graph:
        more = y[0, 0] * scale
    assert (y.shape, more.shape) == ((None, 2), (3,))
    assert [x.tolist() for x in session(graph).run([y, more], FEEDS)] == [Y, [-6, -12, -18]]


def test_pickled_sessions_keep_their_variables(unpickled):
    assert unpickled("session").run("y", FEEDS).tolist() == [[-6, 10], [10, 18]]
    assert unpickled("saved_model_session").run("calls", {"step": 1}) == 16


@pytest.mark.parametrize("stored", RELEASES[1:], ids=lambda folder: folder.name)
def test_a_pickled_graph_keeps_its_signatures(unpickled):
    graph = unpickled("signatures")
    session, (inputs, outputs, *_) = tr.Session(graph, compile=False), graph.signatures["count"]
    assert list(graph.signatures) == ["serving_default", "count"]
    assert session.run(outputs["calls"], {inputs["step"]: 5}) == 15


ERRORS = {"frames": ("bad", "needs the attribute 'DstT'"), "damaged_checkpoint": ("b", "checkpoint lacks it")}


@pytest.mark.parametrize("name", ERRORS)
def test_pickled_errors_wait_for_their_node(unpickled, name):
    fetch, message = ERRORS[name]
    with pytest.raises(tr.FileError, match=message):
        tr.Session(unpickled(name), compile=False).run(fetch)


def test_a_pickled_op_may_be_declared_later(unpickled, scratch_registry):
    graph = unpickled("undeclared")
    tr.op("Late", types="T", outputs=("low", "high"))(lambda x, *, gap=1.0: (tr.Spec(x.dtype, x.shape),) * 2)
    tr.kernel("Late", device="cpu")(lambda x, *, gap: (x - gap, x + gap))
    assert tr.Session(graph, compile=False).run("y", {"x": f32(3)}) == 10


def test_a_batch_record_knows_which_attributes_are_new(stored):
    """It hashes a node's attributes in order, so one more would orphan the folders that the release began."""
    later = pytest.importorskip("tailrace.batch.record").LATER_ATTRS
    for op, names in json.loads((stored / "attributes.json").read_bytes()).items():
        now, then = (
            [key for key in keys if key not in later.get(op, ())]
            for keys in (OPS[op].defaults, names.split())
        )
        assert now == then, op


BATCHES = {"begun": ("saved.pb", "y", Y), "begun_with_assets": ("objects", "price", [1, -1])}


@pytest.mark.parametrize("folder", BATCHES)
def test_a_half_done_batch_is_finished(stored, cli, folder):  # noqa: F811
    distributed = pytest.importorskip("distributed")
    model, output, want = BATCHES[folder]
    shutil.copytree(stored / folder, "results")
    shutil.copy(stored / "saved.pb", ".")
    shutil.copytree(MODELS / "objects", "objects")
    Path("objects/assets/unused.txt").write_bytes(b"no node names this\n")
    with distributed.LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        words = "-o", output, "--out", "results", "--scheduler", cluster.scheduler_address
        said = cli("batch", model, stored / "shards/*.npz", *words)
    assert said.status == 0, said.err
    assert np.load("results/b.npz")[output].tolist() == want
