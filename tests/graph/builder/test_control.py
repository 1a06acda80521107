"""Loops, branches and TensorArrays, as the builder makes them and as files hold them."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import tailrace as tr
from tailrace.kernels.arrays.lists import TensorList
from tests.support.model_files import in_tensorflow


def nested(x):
    def body(i, state):
        return i + 1, {"sum": state["sum"] + x[i], "pair": state["pair"][::-1]}

    _, state = tr.while_loop(lambda i, _: i < 3, body, (0, {"pair": (1, 2), "sum": 0}))
    return tr.stack([state["sum"], *state["pair"]])


def capturing(x):
    def row(i, total):
        _, inner = tr.while_loop(lambda j, _: j < i, lambda j, t: (j + 1, t + x), (0, total))
        return i + 1, tr.cond(i > 1, lambda: inner * 2, lambda: inner)

    return tr.while_loop(lambda i, _: i < 3, row, (0, x))[1]


def reordered(x):
    return tr.cond(x[0] < 0, lambda: {"kept": x, "gap": None}, lambda: {"gap": None, "kept": -x})["kept"]


def growing(x):
    return tr.while_loop(lambda y: tr.size(y) < 4, lambda y: tr.concat([y, y + 1], 0), [x[:1]], [[None]])[0]


def filtered(x):
    def body(i, kept):
        return i + 1, tr.cond(x[i] > 1, lambda: kept.write(kept.size(), x[i]), lambda: kept)

    empty = tr.TensorArray("int32", dynamic_size=True)
    return tr.while_loop(lambda i, _: i < tr.size(x), body, (0, empty))[1].stack()


def counted(x):
    total = tr.Variable(0)
    done = tr.map_fn(lambda n: (total.assign_add(n), n)[1], x)
    with tr.control_dependencies([done]):
        return total.read_value()


def awaited_inside(x):
    total = tr.Variable(0)
    update = total.assign_add(x[0])

    def body(i, _):
        with tr.control_dependencies([update]):
            return i + 1, total.read_value()

    return tr.while_loop(lambda i, _: i < 2, body, (0, 0))[1]


def two_versions(x):
    old = tr.TensorArray("int32", 3).unstack(x)
    return tr.stack([old.write(0, 9).stack(), old.stack()])


def switch(x):
    return tr.map_fn(lambda i: tr.switch_case(i - 1, {1: lambda: 20, 0: lambda: 10}, default=lambda: -i), x)


def pair_scan(x):
    return tr.stack(tr.scan(lambda s, e: (s[0] + e["a"], e["b"]), {"a": x, "b": -x}, (0, 0), reverse=True))


def array(size=3, **options):
    return tr.TensorArray("int32", size, **options)


# Each is given [3, 1, 2], of unknown length.
PROGRAMS = {
    "nested variables": (nested, [6, 2, 1]),
    "nested loops that capture": (capturing, [24, 8, 16]),
    "a shape that changes": (growing, [3, 4, 4, 5]),
    "maximum_iterations": (
        lambda x: tr.while_loop(lambda n: True, lambda n: 2 * n, [1], maximum_iterations=x[0])[0],
        8,
    ),
    "no iterations": (lambda x: tr.while_loop(lambda n: n < 0, lambda n: x[0], [x[1]])[0], 1),
    "an array that grows in a branch": (filtered, [3, 2]),
    "effects in a loop always run": (counted, 6),
    "a loop's body waits for a node outside": (awaited_inside, 3),
    "the other branch does not run": (lambda x: tr.cond(x[0] > 0, lambda: x[1], lambda: x[x[0] + 9]), 1),
    "a second output in a branch": (lambda x: tr.cond(x[0] > 0, lambda: tr.unstack(x, 3)[1], lambda: 0), 1),
    "branches whose keys are in another order": (reordered, [-3, -1, -2]),
    "switch_case": (switch, [-3, 10, 20]),
    "scan without an initializer": (lambda x: tr.scan(lambda a, b: 10 * a + b, x), [3, 31, 312]),
    "reversed scan without one": (lambda x: tr.scan(lambda a, b: 10 * a + b, x, reverse=True), [213, 21, 2]),
    "nested scan": (pair_scan, [[6, 3, 2], [-3, -1, -2]]),
    "map to another dtype": (
        lambda x: tr.map_fn(lambda n: n > 1, x, fn_output_signature="bool"),
        [True, False, True],
    ),
    "map in a map": (
        lambda x: tr.map_fn(lambda n: tr.map_fn(lambda m: n * m, x[:2]), x),
        [[9, 3], [3, 1], [6, 2]],
    ),
    "map of nothing": (lambda x: tr.shape(tr.map_fn(lambda n: tr.stack([n, n]), x[:0])), [0, 2]),
    "map of a constant nothing": (lambda x: tr.map_fn(lambda n: n, tr.zeros([0], "int32")), []),
    "a write leaves the old array": (two_versions, [[9, 1, 2], [3, 1, 2]]),
    "scatter and gather": (lambda x: array(4).scatter(x, 10 * x).gather([0, 3]), [0, 30]),
    "split and concat": (lambda x: array(2).split(x, [1, 2]).write(0, [7, 7]).concat(), [7, 7, 1, 2]),
    # A file holds these in another form, for TensorFlow's sake.
    "variables": (lambda x: tr.Variable([10, 20, 30]).assign_add(x * tr.Variable(2)), [16, 22, 34]),
    "the first TopK op": (lambda x: tr.raw_ops.TopK(x, k=1)[0], [3]),
    "quantised numbers": (lambda x: tr.raw_ops.Dequantize(tr.cast(x, "uint8"), 0.0, 510.0), [6, 2, 4]),
}


def built(program):
    with tr.Graph() as graph:
        tr.identity(program(tr.placeholder("int32", [None], name="x")), name="y")
    return graph


programs = pytest.mark.parametrize(("program", "want"), PROGRAMS.values(), ids=PROGRAMS)


@programs
def test_program(session, program, want):
    assert session(built(program)).run("y", {"x": [3, 1, 2]}).tolist() == want


@programs
@pytest.mark.parametrize("name", ["program.pb", "program.pbtxt"])
def test_program_survives_a_file(tmp_path, program, want, name):
    built(program).save(path := tmp_path / name)
    assert tr.Session(tr.load(path), compile=False).run("y", {"x": [3, 1, 2]}).tolist() == want


@programs
def test_program_survives_pickling(program, want):
    graph, y = pickle.loads(pickle.dumps((graph := built(program), graph.tensor("y"))))
    assert tr.Session(graph, compile=False).run(y, {"x": [3, 1, 2]}).tolist() == want


@pytest.mark.tensorflow
@programs
def test_tensorflow_runs_the_file(tmp_path, program, want):
    built(program).save(path := tmp_path / "program.pb")
    assert in_tensorflow(path, "y:0", {"x:0": [3, 1, 2]}).tolist() == want


def loop(body, *variables):
    return tr.while_loop(lambda *_: True, body, variables)


def leaked(x):
    inner = []
    loop(lambda i: inner.append(i + 1) or i, 0)
    return tr.cond(True, lambda: inner[0], lambda: 0)


def awaits_a_stranger(x):
    with tr.Graph():
        stranger = tr.constant(0)
    with tr.control_dependencies([stranger]):
        return -x


MISTAKES = {
    "shape changes": (
        lambda x: loop(lambda y: y[1:], tr.zeros([3])),
        r"\[3\], but is given \[2\].*shape_invariants",
    ),
    "dtype changes": (lambda x: loop(lambda y: y / 2, x), "variable 0 is int32, but is given float64"),
    "a variable is dropped": (lambda x: loop(lambda a, b: [a], x, x), "sequence of 2"),
    "array changes size": (lambda x: loop(lambda a: array(4), array(3)), "dynamic_size=True"),
    "condition is no bool": (lambda x: tr.while_loop(lambda y: y, lambda y: y, [x]), "bool scalar"),
    "branches differ in form": (lambda x: tr.cond(True, lambda: x, lambda: (x, x)), "branch else"),
    "branches differ in gaps": (lambda x: tr.cond(True, lambda: (x, None), lambda: (None, x)), "branch else"),
    "waiting for another graph": (awaits_a_stranger, "belongs to another graph"),
    "branches differ in dtype": (lambda x: tr.cond(True, lambda: 1, lambda: 1.0), "int32"),
    "a tensor leaves its loop": (leaked, "has ended"),
    "a gap among cases": (lambda x: tr.switch_case(0, {1: lambda: x}), "without gaps"),
    "map changes dtype": (lambda x: tr.map_fn(lambda n: n > 0, x), "fn_output_signature"),
    "nothing to map": (lambda x: tr.map_fn(tr.identity, ()), "no tensor"),
    "lengths differ": (lambda x: tr.map_fn(sum, (tr.zeros([2]), tr.zeros([3]))), "lengths of elems"),
    "elements differ": (lambda x: array().write(0, [1]).write(1, [1, 2]), "shapes of the elements"),
}


@pytest.mark.parametrize(("program", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistake(program, message):
    with pytest.raises(tr.Error, match=message):
        built(program)


def test_a_loops_nodes_are_named_after_it():
    graph = built(lambda x: loop(tr.negative, *loop(tr.negative, x))[0])
    assert {"while", "while/body/Neg", "while_1", "while_1/cond/Const", "while_1/body/Neg"} <= {*graph.nodes}


def test_a_graph_that_is_entered_again_goes_on_where_it_is():
    with tr.Graph() as graph, tr.name_scope("outer"):
        with graph:
            inside = tr.constant(0)
        after = tr.constant(0)
    assert (inside.name, after.name) == ("outer/Const:0", "outer/Const_1:0")


def test_invariant_that_only_a_run_can_check(session):
    graph = built(lambda x: tr.while_loop(lambda y: y[0] < 1, lambda y: x, [tr.zeros([2], "int32")])[0])
    assert session(graph).run("y", {"x": [5, 6]}).tolist() == [5, 6]
    with pytest.raises(tr.Error, match="EnsureShape"):
        session(graph).run("y", {"x": [5, 6, 7]})


def test_write_past_the_end_fails(session):
    with pytest.raises(tr.Error, match="index 3 is out of range"):
        session(built(lambda x: array().write(x[0], 1).stack())).run("y", {"x": [3]})


def test_a_write_does_not_copy_the_list():
    """So a loop of n writes is linear in n. Counted in bytes, since a clock would be noisy."""
    element = np.zeros(())

    def bytes_for_a_write(length):
        items = TensorList.of(element.dtype, (), [element] * length)
        gc.collect()  # which empties the free lists, whose objects would go uncounted
        tracemalloc.start()
        written = items.set(length // 2, element + 1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (items.get(length // 2), written.get(length // 2), written.get(length - 1)) == (0, 1, 0)
        return peak

    assert bytes_for_a_write(100_000) < 4 * bytes_for_a_write(100)
