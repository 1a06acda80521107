import shutil
import uuid
import weakref

import fsspec
import numpy as np
import pytest

import tailrace as tr
from tailrace.serve import versions
from tailrace.serve.config import ModelConfig
from tailrace.serve.manager import Manager, Target
from tailrace.serve.messages import new
from tailrace.serve.proto_requests import predict
from tailrace.serve.settings import Settings
from tests.support.model_files import MODELS, graph_def, node, placeholder
from tests.support.serving import message, outputs_of, predict_request, saved_model, tf_records, write_version

ZERO = np.float32([0])


def managed(base, **settings):
    manager = Manager(Settings(model_name="m", model_base_path=str(base), **settings), None)
    manager.update()
    return manager


def ask(manager, target=("m",), signature="", **feeds):
    call = predict(manager.find(Target(*target)), predict_request(signature=signature, **feeds))
    return outputs_of(new("PredictResponse", call.respond(call.servable.run(call.aliases, call.feeds, None))))


def bias(manager, version=None, label=""):
    return ask(manager, ("m", version, label), x=ZERO)["y"][0]


def states(manager):
    manager.close_retired()
    return {
        x.number: x.problem.code.name if x.problem else x.state.name for x in manager.statuses(Target("m"))
    }


def test_a_new_version_replaces_the_old_once_that_is_idle(tmp_path):
    write_version(tmp_path, 9)
    manager = managed(tmp_path)
    in_use = manager.find(Target("m"))
    graph = weakref.ref(in_use.session.graph)
    write_version(tmp_path, 10)
    manager.update()
    assert (bias(manager), states(manager)) == (10, {10: "AVAILABLE", 9: "UNLOADING"})
    call = predict(in_use, predict_request(x=ZERO))
    assert in_use.run(call.aliases, call.feeds, None)[0] == 9
    del in_use, call
    assert states(manager) == {10: "AVAILABLE", 9: "END"}
    assert graph() is None
    shutil.rmtree(tmp_path / "10")
    manager.update()
    assert bias(manager) == 9


def test_a_half_copied_version_waits_for_the_rest(tmp_path, caplog):
    write_version(tmp_path, 1)
    second = write_version(tmp_path, 2, content=saved_model(2)[:1000])
    manager = managed(tmp_path)
    manager.update()
    assert (bias(manager), states(manager)) == (1, {2: "DATA_LOSS", 1: "AVAILABLE"})
    assert caplog.text.count('failed to load version 2 of "m"') == 1
    (second / "saved_model.pb").write_bytes(saved_model(2))
    manager.update()
    assert (bias(manager), states(manager)) == (2, {2: "AVAILABLE", 1: "END"})


def test_retries_end(tmp_path, caplog):
    write_version(tmp_path, 1, content=b"\x08")
    manager = managed(tmp_path, load_retry_interval_micros=0, max_num_load_retries=2)
    for _ in range(5):
        manager.update()
    assert caplog.text.count("failed to load") == 3
    assert not manager.ready
    assert [x.number for x in manager.failures()] == [1]


def test_a_version_that_changes_as_it_loads_is_not_served(tmp_path, monkeypatch):
    folder = write_version(tmp_path, 1)
    monkeypatch.setattr(versions, "warm_up", lambda *_: (folder / "late").touch())
    assert "changed while it was being read" in managed(tmp_path).failures()[0].problem.cause


def test_an_unknown_op_is_a_broken_version(tmp_path):
    write_version(tmp_path, 1)
    write_version(
        tmp_path, 2, content=graph_def([placeholder("x"), node("y", "Novel", "x")]).SerializeToString()
    )
    assert states(managed(tmp_path)) == {2: "UNIMPLEMENTED", 1: "AVAILABLE"}


def test_weights_are_checked_and_then_safe_from_their_files(tmp_path):
    for number in "12":
        shutil.copytree(MODELS / "objects", tmp_path / number)

    def spoil(number):
        (shard,) = tmp_path.glob(f"{number}/variables/*.data-*")
        with shard.open("r+b") as file:
            file.write(bytes(shard.stat().st_size))

    spoil(2)
    manager = managed(tmp_path, enable_model_warmup=False)
    assert states(manager) == {2: "DATA_LOSS", 1: "AVAILABLE"}
    spoil(1)
    assert [ask(manager, signature="count", step=np.int32(1))["calls"] for _ in range(2)] == [11, 12]


def test_the_last_version_outlasts_its_folder(tmp_path, caplog):
    write_version(tmp_path / "m", 1)
    manager = managed(tmp_path / "m")
    shutil.rmtree(tmp_path / "m")
    manager.update()
    manager.update()
    assert bias(manager) == 1
    assert caplog.text.count("does not exist") == 1
    manager.update({})
    with pytest.raises(tr.Error, match="not found"):
        bias(manager)


def test_policies_labels_and_a_move(tmp_path):
    for number in (1, 2, 3):
        write_version(tmp_path, number, content=b"\x08" if number == 3 else None)
    write_version(tmp_path / "moved", 2, bias=3)
    base, manager = str(tmp_path), Manager(Settings(), None)
    assert manager.update({"m": ModelConfig(base, 2, labels={"stable": 1})}) == []
    assert (bias(manager), bias(manager, 1), bias(manager, label="stable")) == (2, 1, 1)
    (shortfall,) = manager.update({"m": ModelConfig(base, None, frozenset({2, 3}), {"stable": 3})})
    assert "not available" in shortfall
    assert bias(manager, label="stable") == 1
    manager.update({"m": ModelConfig(base, None, frozenset({2}), {"stable": 2})})
    assert (bias(manager, label="stable"), states(manager)[1]) == (2, "END")
    manager.update({"m": ModelConfig(f"{base}/moved")})
    assert bias(manager, 2) == 3


def test_another_store(tmp_path):
    files, root = fsspec.filesystem("memory"), f"/{uuid.uuid4()}"
    files.put(str(MODELS / "objects"), f"{root}/1", recursive=True)
    manager = managed(f"memory:/{root}")
    assert ask(manager, words=np.array([b"tea"], object))["price"] == [2.5]
    files.pipe(f"{root}/2/saved_model.pb", saved_model(2))
    manager.update()
    assert bias(manager) == 2
    files.rm(root, recursive=True)
    manager.remove_copies()


def test_a_model_without_versions_or_signatures(tmp_path):
    with tr.Graph() as graph:
        tr.negative(tr.placeholder("float32", [None], name="x"), name="y")
    graph.save(tmp_path / "model.pb")
    manager = Manager(Settings(str(tmp_path / "model.pb"), "m"), None)
    manager.update()
    assert ask(manager, ("m", 1), x=ZERO + 1) == {"y": [-1]}


def test_shapes_bind_unless_told_otherwise(tmp_path):
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [1], name="x")
        tr.add(x, tr.cast(tr.shape(x)[0], "float32"), name="y")
    (tmp_path / "1").mkdir()
    graph.save(tmp_path / "1/model.pb")
    with pytest.raises(tr.FeedError, match=r'"x" has shape \[3\].*--check_input_shapes=false'):
        ask(managed(tmp_path), x=np.float32([1, 2, 5]))
    assert ask(managed(tmp_path, check_input_shapes=False), x=np.float32([1, 2, 5])) == {"y": [4, 5, 8]}


def logged(request):
    return message("PredictionLog", predict_log={"request": request.SerializeToString()}).SerializeToString()


def test_warm_up_records_run_and_a_predecessors_requests_do_not(tmp_path):
    for number in "12":
        shutil.copytree(MODELS / "objects", tmp_path / f"draft{number}")
    (extra := tmp_path / "draft1/assets.extra").mkdir()
    record = logged(predict_request(signature="count", step=np.int32(5)))
    (extra / "tf_serving_warmup_requests").write_bytes(tf_records(record, record))
    (tmp_path / "draft1").rename(tmp_path / "1")
    manager = managed(tmp_path, num_request_iterations_for_warmup=2)
    assert ask(manager, signature="count", step=np.int32(0))["calls"] == 30
    for size in (1, 2, 3, 4):
        ask(manager, words=np.array([b"tea"] * size, object))
    (tmp_path / "draft2").rename(tmp_path / "2")
    manager.update()
    assert [feeds[0].shape for _, feeds in manager.find(Target("m")).samples] == [
        (),
        (1,),
        (2,),
        (3,),
    ]
    assert ask(manager, signature="count", step=np.int32(0))["calls"] == 10


RECORDS = {
    "truncated": (tf_records(logged(predict_request(x=ZERO)))[:-1], "is not an uncompressed TFRecord"),
    "of another kind": (tf_records(b""), "record 0: it is a request for none of"),
    "failing": (tf_records(logged(predict_request(z=ZERO))), "Missing: {x}"),
}


@pytest.mark.parametrize(("records", "cause"), RECORDS.values(), ids=RECORDS)
def test_bad_warm_up_records(tmp_path, records, cause):
    write_version(tmp_path, 1, records=records)
    assert cause in managed(tmp_path).failures()[0].problem.cause
    assert managed(tmp_path, enable_model_warmup=False).ready
