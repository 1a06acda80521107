import json
import os
import shlex
import shutil
import subprocess
import sys
import xml.dom.minidom
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import tailrace as tr
from tailrace.cli import COMMANDS, main
from tests.conftest import has_gpu
from tests.support.model_files import MODELS
from tests.support.paths import ROOT

RANK = ROOT / "examples/rank.pbtxt"
SCORES = "scores=[[0.1, 2, 0.5, 3, 1]]"
NASTY = 'a "b" <c> & \\ [red]$(d)\x1b[2J'


class Said(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Said(stop.value.code or 0, *capsys.readouterr())

    return call


def echo(dtype, shape, name="x", path="echo.pb"):
    with tr.Graph() as graph:
        tr.identity(tr.placeholder(dtype, shape, name=name), name="y")
    graph.save(path)
    return path


def test_run(cli, device):
    results = cli("run", RANK, "-i", SCORES, "-i", "k=2", "--json", "--device", device).json
    assert results["ids"] == [[3, 1]]
    assert_allclose(results["mass"], [[0.7310586, 1]], 1e-6)
    assert cli("run", RANK, "-i", SCORES, "-o", "ids").out == "ids  int32[1, 3]\n[[3 1 4]]\n"


def test_the_installed_command_has_no_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "tailrace", "run", "absent.pb"], capture_output=True, text=True, cwd=ROOT
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "absent.pb" in done.stderr


VALUES = {
    "ints for floats": ("float32", [None, 2], "x=[[1,2]]", [[1, 2]]),
    "no batch axis": ("float32", [None, 2], "x=[1,2]", [[1, 2]]),
    "no last axis": ("int32", [None, 1], "x=[1,2]", [[1], [2]]),
    "whole floats for ints": ("int32", [], "x=2.0", 2),
    "python's spelling": ("float32", [2], "x=(.5, -1,)", [0.5, -1]),
    "infinity": ("float32", [2], "x=[inf, -inf]", [np.inf, -np.inf]),
    "true": ("bool", [2], "x=[true, false]", [True, False]),
    "True": ("bool", [], "x=True", True),
    "the only input needs no name": ("int64", [], str(2**62 + 1), 2**62 + 1),
    "text": ("string", [None, 1], "x=a = b, café", [["a = b, café"]]),
    "text that looks like a number": ("string", [], "x=12", "12"),
    "text in brackets": ("string", [], "x=[sic] it", "[sic] it"),
    "a list of texts": ("string", [None], 'x=["a", "b"]', ["a", "b"]),
    "complex": ("complex64", [], "x=1+2j", [1, 2]),
}


@pytest.mark.parametrize(("dtype", "shape", "argument", "want"), VALUES.values(), ids=VALUES)
def test_values(cli, dtype, shape, argument, want):
    assert cli("run", echo(dtype, shape), "-i", argument, "--json").json == {"y": want}


REFUSED = {
    "a fraction for an int": ("int32", "x=[1.5]", "1.5 does not fit in int32"),
    "too large an int": ("uint8", "x=[300]", "300 does not fit in uint8"),
    "an int that a float cannot hold": ("float32", "x=[16777217]", "16777217 is not exact"),
    "a mistyped name": ("float32", "xx=[1]", 'did you mean "x"'),
    "a wrong shape": ("float32", "x=[[1],[2]]", "has shape [2, 1]"),
    "no literal": ("float32", "x=[1,", "neither a literal"),
    "no file": ("float32", "x=absent.npy", "cannot read absent.npy"),
    "no image": ("float32", "x=absent.png", "cannot read absent.png"),
    "a broken list of texts": ("string", 'x=["a", "b]', "starts like a list"),
}


@pytest.mark.parametrize(("dtype", "argument", "message"), REFUSED.values(), ids=REFUSED)
def test_refused_values(cli, dtype, argument, message):
    said = cli("run", echo(dtype, [None]), "-i", argument)
    assert (said.status, said.out) == (1, "")
    assert message in said.err


JSON_FILES = {
    "plain": b'{"x": [1, 2]}',
    "a bare array": b"[1, 2]",
    "a byte-order mark and CRLF": b'\xef\xbb\xbf{\r\n"x": [1,\r\n2]\r\n}\r\n',
    "utf-16": '{"x": [1, 2]}'.encode("utf-16"),
    "comments and last commas": b'// feeds\n{"x": [1, /* two */ 2,], # done\n}',
}


@pytest.mark.parametrize("content", JSON_FILES.values(), ids=JSON_FILES)
@pytest.mark.parametrize("prefix", ["", "x="])
def test_json_as_people_save_it(cli, content, prefix):
    Path("mes données.JSON").write_bytes(content)
    assert cli("run", echo("int32", [2]), "-i", prefix + "mes données.JSON", "--json").json == {"y": [1, 2]}


def test_json_keeps_what_looks_like_a_comment_in_a_string(cli):
    Path("in.json").write_text('{"x": "http://a/#b, ]"}')
    assert cli("run", echo("string", []), "-i", "in.json", "--json").json == {"y": "http://a/#b, ]"}


BAD_FILES = {
    "in.json": (b'{"x": [1,\n 2 3]}', "line 2 column 4"),
    "twice.json": (b'{"x": 1, "x": 2}', "given twice"),
    "in.npy": (b"\x93NUMPY\x01", "cannot be read as NumPy arrays"),
    "pointer.npy": (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    "in.npz": (b"text", "another kind of file"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(cli, name):
    Path(name).write_bytes(BAD_FILES[name][0])
    said = cli("run", echo("int32", [2]), "-i", f"x={name}")
    assert said.status == 1
    assert name in said.err
    assert BAD_FILES[name][1] in said.err


def test_arrays_in_and_out(cli):
    np.save("scores.npy", scores := np.float64([[1, 3, 2]]))
    np.savez("all.npz", scores=scores, k=1)
    assert cli("run", RANK, "-i", "scores=scores.npy", "-o", "ids", "--json").json == {"ids": [[1, 2, 0]]}
    assert cli("run", RANK, "-i", "all.npz", "-i", "k=2", "-o", "ids:0", "--save", "out.npz").status == 0
    assert_array_equal(np.load("out.npz")["ids:0"], np.int32([[1, 2]]), strict=True)


def test_saved_strings_need_no_pickle(cli):
    Path("note.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    cli("run", echo("string", [None]), "-i", "x=note.txt", "--save", "out.npz")
    assert np.load("out.npz")["y"].tolist() == [b"one\ntwo"]


def test_a_failed_run_leaves_the_old_file(cli):
    Path("out.npz").write_text("old")
    assert cli("run", RANK, "-i", SCORES, "-i", "k=9", "--save", "out.npz").status == 1
    assert Path("out.npz").read_text() == "old"


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # lies on its side
    return Image.fromarray(np.uint8([[10, 20]])), {"exif": exif}


IMAGES = {
    "grey to colour": ((Image.new("L", (1, 1), 7), {}), [None, None, None, 3], [[[[7, 7, 7]]]]),
    "colour to grey": ((Image.new("RGB", (1, 1), (9, 9, 9)), {}), [None, None, None, 1], [[[[9]]]]),
    "transparent is white": ((Image.new("RGBA", (1, 1)), {}), [None, None, None, 3], [[[[255] * 3]]]),
    "sixteen bits": ((Image.new("I;16", (1, 1), 0x8000), {}), [None, None, 1], [[[128]]]),
    "rotated": (turned(), [None, None, None, 1], [[[[10]], [[20]]]]),
    "channels first": (
        (Image.new("RGB", (2, 1), (1, 2, 3)), {}),
        [1, 3, 1, 2],
        [[[[1, 1]], [[2, 2]], [[3, 3]]]],
    ),
    "resized": ((Image.new("L", (5, 5), 4), {}), [None, 2, 2], [[[4, 4], [4, 4]]]),
}


@pytest.mark.parametrize(("image", "shape", "want"), IMAGES.values(), ids=IMAGES)
def test_images(cli, image, shape, want):
    image[0].save("photo.png", **image[1])
    assert cli("run", echo("float32", shape), "-i", "photo.png", "--json").json == {"y": want}


def test_large_results_are_summarised(cli):
    np.save("x.npy", np.append(np.arange(9999.0), np.nan))
    out = cli("run", echo("float32", [None]), "-i", "x=x.npy").out
    assert "min 0, mean 4999, max 9998, 1 not finite" in out
    assert len(out) < 300


MISUSES = [["run"], ["fly"], ["run", RANK, "--threads", 0], ["show", RANK, "--dot", "--svg"], ["cache", "up"]]


@pytest.mark.parametrize("arguments", MISUSES)
def test_wrong_usage(cli, arguments):
    assert cli(*arguments).status == 2


def test_a_node_without_an_output_is_named(cli):
    with tr.Graph() as graph:
        tr.Assert(True, [], name="sure")
    graph.save("sure.pb")
    said = cli("run", "sure.pb", "-o", "sure")
    assert (said.status, said.err) == (1, "tailrace.FeedError: sure (Assert) has no output\n")


def test_too_large_an_input_is_not_made_up(cli):
    said = cli("bench", RANK, "--shape", f"scores={2**40},{2**40}")
    assert (said.status, said.err.split(":")[0]) == (1, "tailrace.LimitError")


def test_a_missing_input_is_named(cli):
    said = cli("run", RANK)
    assert (said.status, said.err.splitlines()[1].split()[0]) == (1, "scores")


def test_without_a_gpu(cli):
    if has_gpu():
        pytest.skip("there is a GPU")
    said = cli("run", RANK, "-i", SCORES, "--device", "gpu")
    assert (said.status, said.err.split(":")[0]) == (1, "tailrace.DeviceError")


def test_timeout(cli):
    with tr.Graph() as graph:
        start = tr.placeholder("int32", [], name="start")
        tr.identity(tr.while_loop(lambda i: i > 0, lambda i: [i * i], [start])[0], name="y")
    graph.save("endless.pb")
    said = cli("run", "endless.pb", "-i", "start=1", "--timeout", "0.2")
    assert (said.status, said.err.split(":")[0]) == (1, "tailrace.Timeout")


@pytest.mark.parametrize("command", [command.__name__ for command in COMMANDS])
def test_help_has_examples(cli, command):
    out = cli(command, "--help").out
    assert f"Examples:\n    tailrace {command}" in out
    assert "--json" in out


def test_help_imports_nothing_slow():
    script = "import sys, tailrace.cli; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).split()
    assert not {"llvmlite", "networkx", "dask", "cupy", "PIL", "pyarrow", "tensorflow"}.intersection(loaded)


def test_version(cli):
    assert cli("--version").out == f"tailrace {tr.__version__}\n"


def test_show_gives_a_command_that_runs(cli):
    path = echo("string", [None], name="it's", path="a b.pb")
    shown = cli("show", path, "--json").json
    assert shown["inputs"] == {"it's": {"dtype": "string", "shape": [None]}}
    assert shown["ops"] == {"Placeholder": 1, "Identity": 1}
    assert shown["command"] in cli("show", path).out
    assert cli(*shlex.split(shown["command"])[1:], "--json").json == {"y": ["some text"]}


def test_drawings_collapse_scopes_and_box_loops(cli):
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [2], name="x")
        for layer in ("one", "two"):
            with tr.name_scope(layer):
                x = tr.tanh(tr.exp(tr.abs(tr.sin(x))))
        tr.identity(tr.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, -x), [0, x])[1], name=NASTY)
    graph.save("deep.pb")
    assert cli("show", "deep.pb", "--svg", "deep.svg", "--boxes", 6).status == 0
    texts = [x.firstChild.data for x in xml.dom.minidom.parse("deep.svg").getElementsByTagName("text")]
    assert {"x", "one/", "two/", NASTY.replace("\x1b", "\\x1b")} <= set(texts)
    assert any(text.startswith("While: ") for text in texts)
    dot = cli("show", "deep.pb", "--dot").out
    assert r"a \"b\" &lt;c&gt; &amp; \\ [red]$(d)\\x1b[2J" in dot
    assert dot.count("peripheries=2") == 1


@pytest.mark.parametrize("command", [["show"], ["run"], ["freeze", "echo.pb"], ["bench", "--seconds", 0]])
def test_names_stay_text(cli, command):
    said = cli(*command, echo("float32", [1], name=NASTY))
    assert "\x1b" not in said.out + said.err
    assert "\\x1b[2J" in said.out + said.err


UNSUPPORTED = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }
node { name: "a" op: "Frobnicate" input: "x" }
node { name: "b" op: "WriteFile" input: "x" input: "x" }
node { name: "n" op: "StringLength" input: "x" }
node { name: "y" op: "Identity" input: "a" input: "^b" attr { key: "T" value { type: DT_FLOAT } } }
"""


def test_check(cli):
    Path("odd.pbtxt").write_text(UNSUPPORTED)
    said = cli("check", "odd.pbtxt", "--json")
    assert said.status == 1
    assert json.loads(said.out)["unsupported"] == {"Frobnicate": ["a"], "WriteFile": ["b"]}
    assert "refused" in cli("check", "odd.pbtxt").out
    assert cli("check", "odd.pbtxt", "-i", "y", "-o", "y").status == 0
    on_gpu = cli("check", "odd.pbtxt", "-o", "n", "--device", "gpu", "--json").json
    assert on_gpu["on_host"] == {"StringLength": ["n"]}


def test_bench(cli):
    profile = "bench", RANK, "--seconds", 0, "--profile"
    said = cli(*profile, "--shape", "scores=4,100", "--trace", "t.json", "--json")
    figures, spans = said.json, json.loads(Path("t.json").read_text())["traceEvents"]
    assert "float32[4, 100]" in said.err
    assert 0 < figures["warm"]["p50"] <= figures["warm"]["p99"]
    assert any("TopKV2" in step["work"] for step in figures["profile"])
    assert {span["name"] for span in spans} == {step["node"] for step in figures["profile"]}
    assert "costliest steps" in cli(*profile).out


@pytest.mark.parametrize("against", ["reference", pytest.param("tensorflow", marks=pytest.mark.tensorflow)])
def test_verify_names_the_first_node_that_differs(cli, against, scratch_registry):
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, 8], name="x")
        tr.exp(tr.raw_ops.Selu(tr.abs(x, name="sound"), name="culprit"), name="y")
    graph.save("model.pb")
    assert cli("verify", "model.pb", "--against", against, "--json").json["agrees"]
    tr.lowering("Selu")(lambda features: features * 2.0)  # only plans use it
    said = cli("verify", "model.pb", "--against", against)
    assert said.status == 1
    assert "the first node that differs is culprit (Selu)" in said.out


@pytest.mark.parametrize(("precision", "least", "most"), [("float16", 1e-5, 1e-3), ("bfloat16", 1e-3, 1e-2)])
def test_verify_says_what_a_precision_costs(cli, precision, least, most):
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [32, 64], name="x")
        tr.matmul(x, np.random.default_rng(0).standard_normal((64, 64), np.float32), name="y")
    graph.save("model.pb")
    words = "verify", "model.pb", "--against", "reference", "--precision", precision
    report = cli(*words, "--json").json
    (cost,) = report["precision_cost"].values()
    assert report["agrees"] and least < cost["relative_error"] < most and 0.9999 < cost["least_cosine"] < 1
    assert f"{precision} against float32" in cli(*words).out
    assert cli(*words, "--atol", 1e-7, "--rtol", 0).status == 1


def test_verify_counts_what_overflows_a_half(cli):
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [32, 64], name="x")
        tr.matmul(x + 1e5, np.ones((64, 64), np.float32), name="y")
    graph.save("model.pb")
    said = cli("verify", "model.pb", "--against", "reference", "--precision", "float16", "--json")
    assert said.status == 1 and json.loads(said.out)["precision_cost"]["y"]["no_longer_finite"] == 32 * 64


@pytest.mark.tensorflow
def test_verify_gives_tensorflow_the_checkpoint_that_was_loaded(cli):
    shutil.copytree(MODELS / "training", "training")
    os.rename("training/model-7.meta", "training/graph.meta")
    assert cli("verify", "training/graph.meta", "--against", "tensorflow", "--json").json["agrees"]


def test_freeze(cli):
    frozen = cli("freeze", RANK, "frozen.pb", "-o", "ids", "--json").json
    assert frozen["outputs"] == {"ids": "ids:0"}
    assert cli("run", "frozen.pb", "-i", SCORES, "--json").json == {"ids": [[3, 1, 4]]}


def test_ops(cli):
    assert cli("ops", "TopKV2", "--json").json["TopKV2"]["const_inputs"] == ["k"]
    assert "DepthwiseConv2dNative" in cli("ops", "conv").out
    assert "Cumsum" in cli("ops").out
    assert 'did you mean "Cumsum"' in cli("ops", "Cumsun").err


def test_cache(cli, monkeypatch):
    from tailrace.kernels import cache

    monkeypatch.setenv("TAILRACE_CACHE_DIR", "kept")
    cache.write(cache.digest("entry"), b"code")
    assert cli("cache", "--json").json["entries"] == 1
    assert cli("cache", "clear", "--json").json["entries"] == 0


@pytest.mark.parametrize("how", ["file", "entry point"])
def test_plugins(tmp_path, how):
    example, flags = ROOT / "examples/custom_op.py", ["--plugin", ROOT / "examples/custom_op.py"]
    if how == "entry point":
        (info := tmp_path / "smooth-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: smooth\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[tailrace.plugins]\nsmooth = custom_op\n")
        flags = []
    paths = os.pathsep.join(map(str, [ROOT, example.parent, tmp_path]))

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": paths}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment)

    python(example, "smooth.pb")
    feeds = "-i", "x=[1, 2, 6, 3]", "-i", "window=2"
    out = python("-m", "tailrace", "run", "smooth.pb", *feeds, "--json", *flags)
    assert json.loads(out) == {"smooth": [1.5, 4, 4.5]}
