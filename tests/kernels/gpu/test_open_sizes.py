"""Many sizes through one GPU session, against the CPU's reference executor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tailrace as tr
from tailrace.executor.compiler import placement
from tailrace.kernels.gpu.grids import bucket
from tests.support.gpu_harness import AbsentGpu
from tests.support.gpu_sweeps import SWEEPS, Sweep, indices, small
from tests.support.open_sizes import open_sizes

gpu = pytest.mark.gpu
sweeps = pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
kinds = pytest.mark.parametrize("kind", ["declared", "unbacked"])


def test_a_size_lies_in_its_bucket():
    for size in range(2, 3000):
        least, most, step = bucket(size)
        assert least <= size <= most < 2 * least and size % step == 0


@sweeps
def test_the_sizes_of_a_bucket_share_a_plan(sweep):
    graph, inputs, outputs = sweep.graph()
    session = (device := AbsentGpu()).session(graph)
    loaded = []
    for size in (35, 37):
        session.warm_up(outputs, feeds := dict(zip(inputs, sweep.feeds(size))))
        loaded.append(len(device.task_lists))
    assert loaded[0] == loaded[1] > 0
    assert " 0 islands" in session.explain(outputs, feeds)


@gpu
@kinds
@sweeps
def test_results_at_many_sizes(monkeypatch, sweep, kind):
    monkeypatch.setattr("tailrace.kernels.gpu.runtime.program.DIRECT_RUNS", 2)
    monkeypatch.setattr(placement, "LIGHT_BYTES", 0)  # or the host would take the work on sizes from data
    graph, inputs, outputs = sweep.graph()
    session, reference = tr.Session(graph, "gpu"), tr.Session(graph, compile=False)
    for size in sweep.sizes:
        feeds = dict(zip(inputs, sweep.feeds(size)))
        with open_sizes(kind):
            runs = [session.run(outputs, feeds) for _ in range(4)]  # launch by launch, and then as a graph
        for want, first, *later in zip(reference.run(outputs, feeds), *runs, strict=True):
            assert_allclose(first, want, 1e-4, 1e-6, err_msg=f"at size {size}", strict=True)
            assert all(x.tobytes() == first.tobytes() for x in later), f"runs differ at size {size}"


@gpu
def test_a_bad_index_is_quoted_with_the_size_of_its_own_run():
    graph, inputs, outputs = Sweep(tr.gather, lambda n: [small(n, 3), indices(4, n)]).graph()
    call = tr.Session(graph, "gpu").function(inputs, outputs)
    for n in (9, 11, 13):
        with pytest.raises(tr.Error, match=rf"index 99 is not in \[0, {n}\)"):
            call(small(n, 3), np.int32([0, 99, 1, 2]))


@gpu
def test_only_sizes_that_return_get_a_graph_and_the_stalest_is_dropped(monkeypatch):
    from tailrace.kernels.gpu.runtime import program

    made, make = [], program.Graph.__init__
    monkeypatch.setattr(program.Graph, "__init__", lambda *given: made.append(1) or make(*given))
    monkeypatch.setattr(program, "DIRECT_RUNS", 2)
    monkeypatch.setattr(program, "RECENT_SIZES", 3)
    graph, inputs, outputs = Sweep(
        lambda x: tr.cumsum(tr.cumsum(x * 0)[::-1]) + x, lambda n: [small(n)]
    ).graph()
    session = tr.Session(graph, "gpu")

    def graphs_after(*sizes):
        for n in sizes:
            assert_array_equal(session.run(outputs[0], {inputs[0]: small(n)}), small(n))
        return len(made)

    assert graphs_after(*range(1023, 1016, -1)) == 0
    assert graphs_after(*[1001, 1002] * 5) == 2
    assert graphs_after(1003, 1001, 1004, 1001) == 2
    assert graphs_after(*[1002] * 5) == 3


def test_a_light_loop_that_needs_the_host_stays_there():
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [4, 50])
        sums = tr.map_fn(lambda row: tr.reduce_sum(tr.boolean_mask(row, row > 1)), tr.exp(x))
    plan = AbsentGpu().session(graph).explain(sums, {x: np.zeros((4, 50))})
    assert "loop, native" in plan and plan.count("from the gpu") == 1
