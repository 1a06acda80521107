"""Recurrent loops that run row by row, against the reference executor."""

import numpy as np
import pytest

import tailrace as tr
from tailrace.executor.profile import profile
from tests.support import cells
from tests.support.cells import blank, weights

ops = tr.raw_ops


def sequence(steps, rows, features=6):
    return np.random.default_rng([steps, rows]).standard_normal((steps, rows, features), np.float32)


def compared(build, device, *inputs, shape=(None, None, 6)):
    """Returns whether the last plan has a row loop."""
    with tr.Graph() as graph:
        outputs = build(x := tr.placeholder("float32", shape))
    outputs = outputs if isinstance(outputs, list) else [outputs]
    session, reference = tr.Session(graph, device, threads=2), tr.Session(graph, compile=False)
    for given in inputs:
        for got, want in zip(session.run(outputs, {x: given}), reference.run(outputs, {x: given})):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)
    return "RowLoop" in str(session.explain(outputs, {x: given}))


def scanning(cell, **options):
    return lambda x: tr.scan(cell, x, blank(x, 6), **options)


def mixed(h):
    return tr.tanh(h @ weights(6, 6))


def collecting(x, start=0, spare=0):
    """A list that the loop may fill only in part, and one of bools."""

    def body(t, h, states, signs):
        h = mixed(h) + x[t]
        return t + 1, h, ops.TensorListSetItem(states, t, h), ops.TensorListSetItem(signs, t, h > 0)

    steps, first = tr.shape(x)[0], blank(x, 6)
    lists = [
        ops.TensorListReserve(tr.shape(first), steps + spare, element_dtype=t) for t in ("float32", "bool")
    ]
    *_, states, signs = tr.while_loop(lambda t, *_: t < steps, body, (start, first, *lists))
    return [
        ops.TensorListStack(y, tr.shape(first), element_dtype=t)
        for y, t in ((states, "float32"), (signs, "bool"))
    ]


def two_steps_back(x):
    cell = lambda state, step: (mixed(state[0]) + state[1] / 2 + step, state[0])
    return list(tr.scan(cell, x, (x[0], x[-1])))


def of_counted_length(x):
    return cells.simple(tr.boolean_mask(x, x[:, 0, 0] > 0))


def up_to_a_limit(x):
    """As `dynamic_rnn` stops at the longest row."""
    steps, limit = tr.shape(x)[0], tr.cast(x[0, 0, 0] * 4, "int32")
    going = lambda t, h: tr.logical_and(t < steps, t < limit)
    return list(tr.while_loop(going, lambda t, h: (t + 1, mixed(h) + x[t]), (0, x[0])))


FIT = {
    "simple": cells.simple,
    "backwards": lambda x: cells.simple(x, reverse=True),
    "of one unit": lambda x: cells.simple(x, 1),
    "a masked LSTM": cells.lstm,
    "two layers in one cell": cells.stacked,
    "a GRU with lengths": cells.gru,
    "weights that are computed": lambda x: scanning(
        lambda h, s: tr.tanh(tr.matmul(h, x[0, 0] * weights(6, 6), transpose_b=True) + s)
    )(x),
    "wide weights that are computed": lambda x: tr.scan(
        lambda h, step: tr.tanh(h @ (x[0, 0, 0] * weights(37, 37)) + step @ weights(6, 37)), x, blank(x, 37)
    ),
    "part of a list": lambda x: collecting(x, 2, 3),
    "a state that is handed to another": two_steps_back,
    "a product of some columns": scanning(lambda h, step: tr.tanh(h[:, 1:4] @ weights(3, 6) + step)),
    "halves and integers within": scanning(
        lambda h, step: (
            tr.cast(tr.cast(mixed(h) > 9, "float16") + 1, "float32") * mixed(h)
            + tr.cast(tr.cast(step, "int8"), "float32")
        )
    ),
    "a length from the data": of_counted_length,
}
UNFIT = {
    "rows that are reversed": scanning(lambda h, step: mixed(h[::-1]) + step),
    "a row for all": scanning(lambda h, step: mixed(h) + h[:1] / 2 + step),
    "columns that are reversed": scanning(lambda h, step: mixed(h)[:, ::-1] + step),
    "a column for all": scanning(lambda h, step: mixed(h) + h[:, :1] / 2 + step),
    "a mean over the rows": scanning(lambda h, step: mixed(h - tr.reduce_mean(h, 0)) + step),
    "a transpose": scanning(lambda h, step: mixed(tr.reshape(tr.transpose(h), tr.shape(h))) + step),
    "weights that change": scanning(
        lambda h, step: tr.tanh(h @ tr.matmul(step, step, transpose_a=True) / 9 + step)
    ),
}


@pytest.mark.parametrize("build", FIT.values(), ids=FIT)
def test_a_cell_runs_row_by_row(build, device):
    assert compared(build, device, sequence(13, 7), sequence(9, 5))


@pytest.mark.parametrize("build", UNFIT.values(), ids=UNFIT)
def test_any_other_loop_stays_a_loop(build, device):
    assert not compared(build, device, sequence(9, 6))


@pytest.mark.parametrize("build", [cells.lstm, collecting], ids=["an LSTM", "lists"])
def test_any_number_of_steps_and_rows(build, device):
    assert compared(
        build, device, *[sequence(*sizes) for sizes in [(1, 3), (5, 1), (2, 2), (3, 0), (30, 43)]]
    )


def test_a_limit_from_the_data(device):
    inputs = [sequence(9, 3) for _ in range(4)]
    for x, first in zip(inputs, (-1, 0, 1, 50)):
        x[0, 0, 0] = first
    assert compared(up_to_a_limit, device, *inputs)


def test_a_length_from_the_data_may_be_zero(device):
    def build(x):
        kept = tr.boolean_mask(x, x[:, 0, 0] > 0)
        return tr.while_loop(
            lambda t, h: t < tr.shape(kept)[0], lambda t, h: (t + 1, mixed(h) + kept[t]), (0, x[0])
        )[1]

    assert compared(build, device, -abs(sequence(5, 3)), sequence(5, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "units"),
    [
        (cells.lstm, 100),
        (cells.lstm, 128),
        (cells.lstm, 250),
        (cells.lstm, 384),
        (cells.gru, 200),
        (cells.simple, 300),
    ],
)
def test_weights_beyond_the_registers_of_a_block(build, units):
    assert compared(lambda x: build(x, units), "gpu", sequence(11, 3))


def counting(x, steps):
    """The identity keeps the sums exact."""
    body = lambda t, h: (t + 1, h @ np.eye(6, dtype="float32") + tr.cast(t & 1, "float32"))
    return tr.while_loop(lambda t, h: t < steps, body, (0, x))[1]


def test_a_long_loop_goes_on_from_launch_to_launch(device):
    with tr.Graph() as graph:
        out = counting(x := tr.placeholder("float32", [3, 6]), 6_000_001 if device == "cpu" else 300_001)
    np.testing.assert_array_equal(
        tr.Session(graph, device).run(out, {x: np.ones((3, 6))}), 3_000_001 if device == "cpu" else 150_001
    )


def test_a_timeout_ends_a_long_loop(device):
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [3, 6])
        out = tr.while_loop(lambda t, h: t < 2**31 - 1, lambda t, h: (t + 1, mixed(h) + 1), (0, x))[1]
    session, feeds = tr.Session(graph, device), {x: np.ones((3, 6))}
    assert "RowLoop" in str(session.explain(out, feeds))
    session.warm_up(out, feeds)
    with pytest.raises(tr.Timeout):
        session.run(out, feeds, timeout=0.05)


def test_a_profile_has_a_loop_of_unknown_length(device):
    with tr.Graph() as graph:
        out = of_counted_length(x := tr.placeholder("float32", [9, 3, 6]))
    assert any(
        "row_loop" in event.work for event in profile(tr.Session(graph, device), out, {x: sequence(9, 3)})
    )


def test_a_step_beyond_the_input_is_an_error(device):
    with tr.Graph() as graph:
        x = tr.placeholder("float32", [None, 3, 6])
        out = tr.while_loop(lambda t, h: t < 7, lambda t, h: (t + 1, mixed(h) + x[t]), (0, x[0]))[1]
    session = tr.Session(graph, device)
    assert session.run(out, {x: sequence(7, 3)}).shape == (3, 6)
    with pytest.raises(tr.Error, match="6 is out of range"):
        session.run(out, {x: sequence(6, 3)})


def test_the_bits_do_not_depend_on_the_threads():
    with tr.Graph() as graph:
        out = cells.lstm(x := tr.placeholder("float32", [200, 7, 6]))[0]
    one, three = (tr.Session(graph, threads=n).run(out, {x: sequence(200, 7)}) for n in (1, 3))
    np.testing.assert_array_equal(one, three)
