import time
from concurrent.futures import Future

import numpy as np
import pytest

import tailrace as tr
from tailrace.serve.batching import NotByRows, run_merged
from tailrace.serve.config import Batching
from tailrace.serve.messages import new
from tailrace.serve.metrics import Metrics
from tailrace.serve.proto_requests import predict
from tailrace.serve.scheduler import Scheduler
from tailrace.serve.servable import Servable
from tailrace.serve.settings import Settings
from tailrace.serve.status import StatusError
from tests.support.model_files import MODELS
from tests.support.serving import outputs_of, predict_request, write_version


class Client(Future):
    api = "Predict"

    def __init__(self, seconds=60, waiting=True):
        super().__init__()
        self.deadline, self.waiting = time.monotonic() + seconds, lambda: waiting

    def finish(self, response):
        if isinstance(response, StatusError):
            self.set_result(response.code.name)
        else:
            self.set_result(outputs_of(new("PredictResponse", response)).popitem()[1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_version(tmp_path_factory.mktemp("m"), 1))


@pytest.fixture
def together(folder, device):
    """Submits requests of one input at once, and gives each one's first output or its code."""

    def together(signature, arrays, clients=None, **parameters):
        servable = Servable("m", 1, folder, Settings(device=device), Batching(**parameters))
        (key,) = servable.signatures[signature].inputs
        scheduler, clients = Scheduler(2, 1, Metrics()), clients or [Client() for _ in arrays]
        for x, client in zip(arrays, clients):
            try:
                scheduler.submit(predict(servable, predict_request(signature=signature, **{key: x})), client)
            except StatusError as error:
                client.finish(error)
        scheduler.start()
        try:
            return [client.result(60) for client in clients]
        finally:
            scheduler.stop()

    return together


SPLIT = {"max_execution_batch_size": 2, "allowed_batch_sizes": (2,)}
RUNS = {
    "one batch": ([1, 2, 1], {}, [[4], [4, 4], [4]]),
    "no more than fit": ([2, 1, 2, 5], {"max_batch_size": 3}, [[3, 3], [3], [2, 2], [5] * 5]),
    "an allowed size": ([1, 2], {"allowed_batch_sizes": (2, 8)}, [[8], [8, 8]]),
    "in pieces": ([1, 4], SPLIT, [[2], [2] * 4]),
    "no rows": ([0, 1], {}, [[], [1]]),
    "a full queue": ([2, 2], {"max_batch_size": 3, "max_enqueued_batches": 1}, [[2, 2], "UNAVAILABLE"]),
}


@pytest.mark.parametrize(("sizes", "parameters", "want"), RUNS.values(), ids=RUNS)
def test_rows_in_each_run(together, sizes, parameters, want):
    assert together("rows_in_run", [np.zeros(size, np.float32) for size in sizes], **parameters) == want


def test_a_batch_runs_when_it_is_full_or_its_time_is_up(together):
    for parameters in (
        {"max_batch_size": 2, "batch_timeout_micros": 10**18},
        {"batch_timeout_micros": 50_000},
    ):
        assert together("rows_in_run", [np.float32([0])] * 2, **parameters) == [[2], [2]]


def test_a_request_that_nobody_waits_for_is_not_run(together):
    clients = [Client(seconds=0), Client(), Client(waiting=False)]
    assert together("rows_in_run", [np.float32([0])] * 3, clients) == ["DEADLINE_EXCEEDED", [1], "CANCELLED"]


def test_a_bad_request_fails_alone(together):
    answers = together("square", [np.int32([[n]]) for n in (1, 2, 77, 3, 4)])
    assert answers == [[[1]], [[4]], "INVALID_ARGUMENT", [[9]], [[16]]]


def test_lengths_are_padded_only_when_asked(together):
    ragged = [np.int32([[2], [3]]), np.int32([[4, 5]])]
    assert together("square", ragged) == [[[4], [9]], [[16, 25]]]
    assert together("square", ragged, pad_variable_length_inputs=True) == [[[4, 4], [9, 4]], [[16, 25]]]


def test_outputs_without_rows_are_computed_alone(together):
    assert together("total", [np.float32([1, 2]), np.float32([10])]) == [3, 10]


def test_a_run_whose_outputs_have_other_rows_ends_the_batching():
    with pytest.raises(NotByRows):
        run_merged([[np.zeros(2)], [np.zeros(1)]], Batching(), lambda feeds: [feeds[0][1:]])


def test_a_signature_that_assigns_is_not_batched(tmp_path):
    with tr.Graph() as graph:
        x = tr.placeholder("int32", [None], name="x")
        tr.add(x, tr.Variable(0).assign_add(1), name="y")
    graph.save(tmp_path / "counter.pb")
    assert Servable("m", 1, str(tmp_path / "counter.pb"), Settings(), Batching()).unbatched == {
        "serving_default"
    }
    assert Servable("m", 1, str(MODELS / "objects"), Settings(), Batching()).unbatched == {"count"}
