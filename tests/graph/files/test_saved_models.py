"""SavedModels and training checkpoints that TensorFlow wrote: see models/make.py."""

import pickle
import shutil

import numpy as np
import pytest
from numpy import float32 as f32
from numpy.testing import assert_array_equal

import tailrace as tr
from tailrace.graph.files.reading import read_choices
from tailrace.graph.files.tensorflow import schema
from tests.support.model_files import MODELS, in_tensorflow

WORDS = np.array([b"milk", b"jam"], object)
X, Y = f32([[1, 0, 0, 0, 0, 1]]), f32([[110, 212]])
# The path, the options for `load`, the feeds and the results.
RUNS = {
    "tables and a loop": (
        "objects",
        {},
        {"words": WORDS},
        {"price": f32([1, -1]), "total": f32([[6, 9], [14, 17]])},
    ),
    "state and strings": (
        "objects/saved_model.pb",
        {"signature": "count"},
        {"step": np.int32(2)},
        {"calls": np.int32(12), "labels": np.array([b"no", b"yes"], object)},
    ),
    "partitioned variables": ("tagged", {"signature": "scores"}, {"x": X}, {"y": Y}),
    "an asset": ("tagged", {"signature": "ids", "tags": "serve"}, {"word": WORDS}, {"id": np.int64([1, 5])}),
    "other tags": ("tagged", {"tags": ["gpu", "train"]}, {"x": X}, {"twice": 2 * Y}),
    "a Hub module": ("hub", {}, {"x": X}, {"default": Y}),
    "a Hub module's table": (
        "hub",
        {"signature": "ids", "tags": ""},
        {"word": WORDS},
        {"default": np.int64([1, 5])},
    ),
    "single-file checkpoints": ("single_file", {}, {"x": X}, {"loss": f32(322)}),
    "a saver that reshapes": ("reshaped/model", {}, {"x": X}, {"y": Y}),
    "a function, as for inference": (
        "functions",
        {"signature": "decoder.step"},
        {"x": X, "scale": f32(1)},
        {"output_0": Y, "output_1": f32(-1)},
    ),
    "a function with tables": (
        "functions",
        {"signature": "look_up"},
        {"words": WORDS},
        {"found/id": np.int64([1, 5]), "price": f32([1, -1])},
    ),
    "one of a function's traces": (
        "functions",
        {"signature": "twice#0"},
        {"x": f32(2)},
        {"output_0": f32(4)},
    ),
    "a table that a call restores": ("resaved", {}, {"words": WORDS}, {"output_0": f32([1, -1])}),
    "a .meta file": ("training/model-7.meta", {}, {"x": X}, {"loss": f32(322)}),
}
runs = pytest.mark.parametrize(("path", "options", "feeds", "want"), RUNS.values(), ids=RUNS)


def check(session, feeds, want):
    for got, value in zip(session.run(list(want), feeds), want.values()):
        assert_array_equal(got, value, strict=True)


@pytest.fixture
def models(tmp_path):
    return shutil.copytree(MODELS, tmp_path / "models")


@runs
def test_models(session, path, options, feeds, want):
    graph = tr.load(MODELS / path, **options)
    assert (list(graph.inputs), list(graph.outputs)) == (list(feeds), list(want))
    check(session(graph), feeds, want)


@runs
def test_a_saved_copy_needs_no_other_file(models, tmp_path, path, options, feeds, want):
    tr.load(models / path, **options).save(tmp_path / "once.pb")
    shutil.rmtree(models)
    tr.load(tmp_path / "once.pb").save(tmp_path / "twice.pbtxt")
    for name in ("once.pb", "twice.pbtxt"):
        check(tr.Session(tr.load(tmp_path / name), compile=False), feeds, want)


@pytest.mark.tensorflow
@runs
def test_tensorflow_runs_a_saved_copy(tmp_path, path, options, feeds, want):
    graph = tr.load(MODELS / path, **options)
    graph.save(tmp_path / "frozen.pb")
    fetches = [graph.outputs[key].name for key in want]
    named = {graph.inputs[key].name: value for key, value in feeds.items()}
    for got, value in zip(in_tensorflow(tmp_path / "frozen.pb", fetches, named), want.values()):
        assert_array_equal(got, value, strict=True)


def test_weights_that_are_only_read_are_saved_as_constants(tmp_path):
    tr.load(MODELS / "training").save(tmp_path / "frozen.pb")
    ops = {node.op for node in tr.load(tmp_path / "frozen.pb").nodes.values()}
    assert ops == {"Placeholder", "Const", "Identity", "ConcatV2", "MatMul", "AddV2", "Sum"}


@pytest.mark.parametrize("saved", [False, True])
def test_each_session_keeps_its_own_state(session, tmp_path, saved):
    graph = tr.load(MODELS / "objects", "count")
    if saved:
        graph.save(tmp_path / "frozen.pb")
        graph = tr.load(tmp_path / "frozen.pb")
    one, other = session(graph), session(graph)
    assert [s.run("calls", {"step": 1}) for s in (one, one, other, one)] == [11, 12, 11, 13]


@pytest.mark.parametrize("path", ["", "model-7", "model-7.index", "model-7.data-00001-of-00002"])
def test_any_name_of_a_checkpoint_leads_to_its_graph(path):
    check(tr.Session(tr.load(MODELS / "training" / path), compile=False), {"x": X}, {"y": Y})


def test_a_pickle_holds_the_weights(models):
    data = pickle.dumps(tr.load(models / "training"))
    shutil.rmtree(models)
    check(tr.Session(pickle.loads(data), compile=False), {"x": X}, {"y": Y})


def test_signatures():
    found = read_choices(str(MODELS / "tagged"), None).signatures
    assert list(found) == ["ids", "scores"]
    assert repr(found["scores"]) == "({'x': float32[?, 6]}, {'y': float32[?, 2]})"


CHOICES = {
    "no default signature": ({}, 'no signature "serving_default".*"ids", "scores"'),
    "a mistyped signature": ({"signature": "score"}, 'did you mean "scores"'),
    "unknown tags": ({"tags": "eval"}, 'choose "serve" or "train,gpu"'),
}


@pytest.mark.parametrize(("options", "message"), CHOICES.values(), ids=CHOICES)
def test_the_choices_are_listed(options, message):
    with pytest.raises(tr.FileError, match=message):
        tr.load(MODELS / "tagged", **options)


FUNCTION_CHOICES = {
    "other": 'it has none, and the functions "add", "count", "look_up", "twice#0", "twice#1", "decoder.step"',
    "decoder.stop": 'did you mean "decoder.step"',
    "twice": r'choose "twice#0" \(x=float32\[\]\) or "twice#1" \(x=string\[\]\)',
}


@pytest.mark.parametrize(("name", "message"), FUNCTION_CHOICES.items())
def test_the_functions_are_listed(name, message):
    with pytest.raises(tr.FileError, match=message):
        tr.load(MODELS / "functions", name)


def test_a_model_with_no_default_function_loads_as_a_plain_graph():
    graph = tr.load(MODELS / "functions")
    assert not graph.signatures and graph.variables


def test_functions_share_a_session_and_may_give_nothing(session):
    opened = session(tr.load(MODELS / "functions", ["add", "count"]))
    assert opened.run("done", {"amount": 2}) and opened.run("add/done", {"add/amount": 3})
    assert opened.run("count/output_0") == 5


@pytest.mark.parametrize("name", ["variables/variables.index", "variables/variables.data-00000-of-00001"])
def test_a_missing_file_is_named(models, name):
    (models / "objects" / name).unlink()
    with pytest.raises(tr.FileError, match=f"{name}: No such file"):
        tr.load(models / "objects")


@pytest.mark.parametrize("name", ["../../outside.txt", "{folder}/outside.txt"])
def test_an_assets_name_cannot_leave_the_folder(models, name):
    (models / "outside.txt").write_text("secret\n")
    file = models / "objects/saved_model.pb"
    message = schema.new("SavedModel", file.read_bytes())
    message.meta_graphs[0].asset_file_def[0].filename = name.format(folder=models)
    file.write_bytes(message.SerializeToString())
    with pytest.raises(tr.FileError, match="outside the model's folder"):
        tr.load(file)


@pytest.mark.parametrize("name", ["assets/words.txt", "assets", "variables/variables.data-00000-of-00001"])
def test_a_link_cannot_leave_the_folder(models, name):
    link = models / "objects" / name
    link.symlink_to(link.rename(models / "outside"))
    with pytest.raises(tr.FileError, match="outside the model's folder"):
        tr.load(models / "objects")


def test_a_download_caches_links_are_followed(models):
    (models / "store").mkdir()
    for number, file in enumerate([path for path in (models / "objects").rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(models / "store" / str(number)))
    check(tr.Session(tr.load(models / "objects"), compile=False), {"words": WORDS}, {"price": f32([1, -1])})


def test_a_saved_graph_offers_each_signature(tmp_path):
    tr.load(MODELS / "objects", "*").save(path := tmp_path / "all.pb")
    assert list(read_choices(str(path), None).signatures) == ["serving_default", "count"]
    assert tr.Session(tr.load(path, "count")).run("calls", {"step": 2}) == 12
    with pytest.raises(tr.FileError, match='did you mean "count"'):
        tr.load(path, "counts")


@pytest.mark.parametrize("names", ["*", ["serving_default", "count"]])
@pytest.mark.parametrize("file", [None, "all.pb", "all.pbtxt"])
def test_signatures_share_a_session(session, names, file, tmp_path):
    graph = pickle.loads(pickle.dumps(tr.load(MODELS / "objects", names)))
    if file:
        graph.save(tmp_path / file)
        graph = tr.load(tmp_path / file)
    assert list(graph.signatures) == ["serving_default", "count"] and list(graph.inputs) == ["words"]
    count, opened = graph.signatures["count"], session(graph)
    assert opened.run("count/calls", {"count/step": 2}) == 12
    check(opened, {"words": WORDS}, {"serving_default/price": f32([1, -1])})
    assert opened.run(count.outputs, {count.inputs["step"]: 1})["calls"] == 13
    assert count.method_name == schema.new("SignatureDef", count.definition).method_name != ""
