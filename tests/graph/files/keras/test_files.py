"""Keras files as data: what is refused and why, and forms that no recording has."""

import io
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

import tailrace as tr
from tailrace.graph import limits
from tailrace.graph.files.keras.catalog import with_layers
from tests.support.keras_files import Recording, answer, functional, layer, write_h5
from tests.support.paths import ROOT

DENSE = layer("Dense", "dense", "x", use_bias=False, activation="linear")
KERNEL = "model_weights/dense/kernel"


def dense_file(folder, **options):
    return write_h5(folder / "m.h5", functional(DENSE), {"dense": {"kernel": [[1], [2]]}}, **options)


def rezipped(recording, path, edit):
    """A copy of a `.keras` file, with `edit(name, data)` for each member."""
    with zipfile.ZipFile(io.BytesIO(recording.read(".keras"))) as old, zipfile.ZipFile(path, "w", 8) as new:
        for name in old.namelist():
            new.writestr(*edit(name, old.read(name)))
    return path


def check(recording, path):
    graph = tr.load(path)
    recording.check(graph, tr.Session(graph, compile=False).run)


def external_link(file, other):
    file[KERNEL] = h5py.ExternalLink(other, KERNEL)


def external_storage(file, other):
    file.create_dataset(KERNEL, (2, 1), "f4", external=[(other, 0, 8)])


def virtual(file, other):
    layout = h5py.VirtualLayout((2, 1), "f4")
    layout[:] = h5py.VirtualSource(other, KERNEL, (2, 1))
    file.create_virtual_dataset(KERNEL, layout)


def plugin_filter(file, other):
    file.create_dataset(KERNEL, (2, 1), "f4", compression=32015, allow_unknown_filter=True)


def unwritten(file, other):
    file.create_dataset(KERNEL, (2, 1 << 30), "f4", chunks=(1, 1024))


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (external_link, "is a link"),
        (external_storage, "stored in another file"),
        (virtual, "stored in another file"),
        (plugin_filter, "plugin's filter"),
        (unwritten, "exceed its own size"),
        (lambda file, other: None, "0 weights, but should have 1"),
    ],
)
def test_weights_must_be_in_the_file(replace, message, tmp_path):
    other = dense_file(tmp_path).rename(tmp_path / "other.h5")
    with h5py.File(path := dense_file(tmp_path), "a") as file:
        del file[KERNEL]
        replace(file, str(other))
    with pytest.raises(tr.Error, match=message):
        tr.load(path)


def test_a_weights_only_file_is_told_what_it_is(tmp_path):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["layer_names"] = ["dense"]
    with zipfile.ZipFile(Recording("3.16.0", "sequential", ".keras").unpacked(tmp_path)) as archive:
        archive.extract("model.weights.h5", tmp_path)
    for name in ("old.h5", "model.weights.h5"):
        with pytest.raises(tr.FileError, match="it holds only weights"):
            tr.load(tmp_path / name)


def nested(depth, calls):
    """Each model calls the one inside it several times."""
    model = functional(layer("Activation", "leaf", "x"))
    for _ in range(depth):
        model["inbound_nodes"] = [[["model", i, 0, {}] if i else ["x", 0, 0, {}]] for i in range(calls)]
        model = functional(model)
        model["config"]["output_layers"] = [["model", calls, 0]]
    return model


REFUSED = {
    "a subclass": ({"class_name": "Mine", "config": {}}, "of the class Mine, whose `call` is Python"),
    "a cycle": (functional(layer("Add", "a", "x", "b"), layer("Add", "b", "a", "x")), "its own output"),
    "an absent layer": (functional(layer("Add", "a", "x", "b")), 'a layer "b" that it does not have'),
    "absent weights": (functional(DENSE), "it has 0 weights, but should have 1"),
    "no input shape": (layer("Sequential", "s", layers=[layer("Flatten", "f")]), "shape of its input"),
    "a quantised layer": (functional(layer("ReLU", "r", "x", dtype="int8_from_float32")), "quantised"),
    "deep nesting": (nested(101, 1), "limit of 100 levels"),
    "a nest that multiplies": (nested(30, 2), "over 2,000,000 nodes"),
}


@pytest.mark.parametrize(("model", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(model, message, tmp_path):
    with pytest.raises(tr.Error, match=message):
        tr.load(write_h5(tmp_path / "m.h5", model))


def test_keras_1_is_refused(tmp_path):
    with pytest.raises(tr.FileError, match=r"Keras 1\.2\.2 wrote it"):
        tr.load(dense_file(tmp_path, version="1.2.2"))


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_a_truncated_file(suffix, tmp_path):
    path = Recording("3.16.0", "sequential", suffix).unpacked(tmp_path)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(tr.FileError, match="truncated or damaged"):
        tr.load(path)


def test_an_archive_may_not_unpack_to_too_much(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1 << 20)
    padded = lambda name, data: (name, data + b" " * (1 << 21) * name.endswith(".json"))
    with pytest.raises(tr.LimitError, match="would unpack to more"):
        tr.load(rezipped(Recording("3.16.0", "sequential", ".keras"), tmp_path / "m.keras", padded))


def test_a_class_from_another_module_is_custom(tmp_path):
    def moved(name, data):
        return name, data.replace(b'"keras.layers", "class_name": "LSTM"', b'"mine", "class_name": "LSTM"')

    with pytest.raises(tr.UnsupportedOpError, match="lstm  LSTM"):
        tr.load(rezipped(Recording("3.16.0", "sequential", ".keras"), tmp_path / "m.keras", moved))


def test_an_unzipped_archive(tmp_path):
    recording = Recording("3.16.0", "text", ".keras")
    with zipfile.ZipFile(recording.unpacked(tmp_path)) as archive:
        archive.extractall(tmp_path / "model")
    check(recording, tmp_path / "model")


def test_an_archive_from_windows(tmp_path):
    """It has backslashes in the names of its groups, and CRLF in its vocabularies."""

    def as_on_windows(name, data):
        if name.endswith(".h5"):
            with h5py.File(stream := io.BytesIO(data), "a") as file:
                for group in list(file["layers"]):
                    file.move(f"layers/{group}", f"layers\\{group}")
                del file["layers"]
            data = stream.getvalue()
        return name, data.replace(b"\n", b"\r\n") if name.endswith(".txt") else data

    recording = Recording("2.15.0", "adapted", ".keras")
    check(recording, rezipped(recording, tmp_path / "m.keras", as_on_windows))


def test_a_vocabulary_that_has_lost_its_lines(tmp_path):
    joined = lambda name, data: (name, data.replace(b"\n", b"\r") if name.endswith(".txt") else data)
    with pytest.raises(tr.FileError, match="has 1 lines, but should have 8 tokens"):
        tr.load(rezipped(Recording("3.16.0", "adapted", ".keras"), tmp_path / "m.keras", joined))


def test_lists_of_names_in_parts(tmp_path):
    with h5py.File(path := dense_file(tmp_path), "a") as file:
        attrs = file["model_weights/dense"].attrs
        attrs["weight_names0"] = attrs.pop("weight_names")
    assert answer(path, [[1, 10]]).item() == 21


@pytest.mark.parametrize(("backend", "want"), [("tensorflow", 21), ("theano", 12)])
def test_theano_mirrors_its_kernels(backend, want, tmp_path):
    conv = layer("Conv1D", "conv", "x", kernel_size=[2], padding="valid", use_bias=False)
    weights = {"conv": {"kernel": [[[1]], [[2]]]}}
    path = write_h5(tmp_path / "m.h5", functional(conv, shape=(None, 2, 1)), weights, "2.0.5", backend)
    assert answer(path, [[[1], [10]]]).item() == want


@pytest.mark.parametrize(
    ("name", "config", "deviation"),
    [
        ("Dropout", {"rate": 0.2}, 0.5),
        ("GaussianDropout", {"rate": 0.2}, 0.5),
        ("GaussianNoise", {"stddev": 2}, 2),
    ],
)
def test_noise_that_the_model_keeps_on(name, config, deviation, tmp_path):
    noisy = layer(name, "noisy", "x", **config)
    noisy["inbound_nodes"][0][0][3]["training"] = True
    y = answer(write_h5(tmp_path / "m.h5", functional(noisy)), np.ones((50_000, 2)))
    assert (y.mean(), y.std()) == pytest.approx((1, deviation), abs=0.05)


@pytest.mark.parametrize(
    ("version", "want"),
    [("2.12.0", [np.nan] * 3), ("2.15.0", [0, 0.5, 0.5]), ("3.3.3", [0, 0, 1]), ("3.16.0", [0, 0, 0])],
)
def test_a_row_of_halves_that_is_all_masked(version, want, tmp_path):
    softmax = layer("Softmax", "softmax", "x", dtype="mixed_float16")
    softmax["inbound_nodes"][0][0][3]["mask"] = ["zeros", 0, 0]
    model = functional(layer("Activation", "zeros", "x", activation="relu"), softmax, shape=(None, 3))
    y = answer(write_h5(tmp_path / "m.h5", model, version=version), [[-60, -30, -18]])
    np.testing.assert_allclose(y, [want], atol=1e-3)


def test_importing_tailrace_loads_no_layer_and_a_missing_extra_is_named(tmp_path):
    code = (
        "import sys; sys.modules['h5py'] = None; import tailrace as tr\n"
        "assert not [name for name in sys.modules if '.keras.layer' in name]\n"
        "try: tr.load(sys.argv[1])\n"
        "except tr.FileError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", code, dense_file(tmp_path)], capture_output=True, text=True)
    assert "pip install 'tailrace[keras]'" in done.stdout, done.stderr


def test_the_manual_lists_the_layers():
    page = (ROOT / "docs/keras.md").read_text(encoding="utf-8")
    assert page == with_layers(page), "run python -m tailrace.graph.files.keras.catalog docs/keras.md"
