"""The CPU's copy between views, and Select, against NumPy and between guard pages."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tailrace.kernels.cpu import copy, select
from tailrace.kernels.cpu.copy.shuffles import LEAST_RUNS
from tailrace.kernels.cpu.moves import STREAM_BYTES
from tailrace.registry.layout import Layout
from tests.support.native_harness import GUARDS, JUNK, Harness

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 11, 12, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130, 513]
MOST_ELEMENTS = 20_000


def noise(shape, dtype):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(0, 100, count, np.uint8).view(dtype).reshape(shape)


@pytest.fixture(autouse=True, scope="module")
def small_tasks():
    """Lets small arrays be cut into many tasks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tailrace.kernels.cpu.llvm.launch.CYCLES_PER_TASK", 20)
        yield


def check_copy(source, target, threads, guard):
    """`target` is a view whose gaps must survive."""
    step = Harness(threads, guard)
    into = step.input(target)
    into.storage.array[:] = JUNK
    copy.copy(step, step.input(source), into)
    step.run()
    assert_array_equal(step.array(into), source, strict=True)
    assert (into.storage.array != JUNK).sum() == source.nbytes


COPIES = {
    "a scalar": lambda x: x((1,))[0, ...],
    "one block": lambda x: x((9, 700)),
    "long runs": lambda x: x((3, 5, 2100))[:, 1:4, 7:],
    "channels": lambda x: x((50, 64))[:, 16:49],
    "no alpha": lambda x: x((500, 4))[:, :3],
    "swapped colours": lambda x: x((500, 3))[:, ::-1],
    "reversed": lambda x: x((1001,))[::-1],
    "every other": lambda x: x((7, 301))[:, ::2],
    "a fill": lambda x: np.broadcast_to(x((1,)), (5, 77)),
    "a repeated column": lambda x: np.broadcast_to(x((77, 1)), (77, 3)),
    "a transpose": lambda x: x((2, 67, 131)).transpose(0, 2, 1),
    "a thin transpose": lambda x: x((17, 131)).T,
    "a staged transpose": lambda x: x((70, copy.CONFLICTING_STRIDE))[:, :67].T,
    "colours to planes": lambda x: x((2100, 3)).T,
    "planes to colours": lambda x: x((3, 700)).T,
    "rank 9": lambda x: x((3,) * 9)[(slice(1, None),) * 9],
}


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
def test_copy(make, dtype):
    source = make(lambda shape: noise(shape, dtype))
    for threads, guard in zip((1, 3), GUARDS):
        check_copy(source, np.empty(source.shape, dtype), threads, guard)


@st.composite
def views(draw, shape, dtype, steps):
    order = draw(st.permutations(range(len(shape))))
    cuts = [(shape[axis], draw(st.sampled_from(steps)), draw(st.integers(0, 1))) for axis in order]
    whole = noise([n * abs(step) + gap or 1 for n, step, gap in cuts], dtype)
    view = whole[tuple(slice(None, None, step or 1) for _, step, _ in cuts)]
    view = view[tuple(slice(n if step else 1) for n, step, _ in cuts)]
    return np.broadcast_to(view.transpose(np.argsort(order)), shape)


@SEEDED
@given(st.data(), st.sampled_from(["uint8", "uint16", "uint32", "uint64", "complex128"]), st.integers(1, 3))
def test_copy_between_any_views(data, dtype, threads):
    shapes = st.lists(st.sampled_from(SIZES), min_size=1, max_size=3)
    shape = data.draw(shapes.filter(lambda shape: np.prod(shape) <= MOST_ELEMENTS))
    source = data.draw(views(shape, dtype, [1, 1, 1, -1, 0, 2, 3, 4, -2]))
    target = data.draw(views(shape, dtype, [1, 1, 1, 1, -1, 2]))
    check_copy(source, target, threads, data.draw(st.sampled_from(GUARDS)))


@SEEDED
@given(
    st.sampled_from(["uint8", "uint16", "uint32", "uint64"]),
    st.sampled_from([1, 2, 3, 4, 5, copy.SHORT_AXIS - 1]),
    st.sampled_from([1, -1, 0, 2]),
    st.sampled_from([1, 1, -1, 0, 3]),
    st.integers(0, 2),
    st.sampled_from(GUARDS),
)
def test_small_items_are_shuffled(dtype, size, within, between, gap, guard):
    lines, count = 3, LEAST_RUNS // 3 + 1 + gap
    whole = noise((lines, (count + 1) * abs(between) or 1, size * abs(within) + gap or 1), dtype)
    view = whole[:, :: between or 1, :: within or 1][:, :count, : size if within else 1]
    source = np.broadcast_to(view, (lines, count, size))
    check_copy(source, np.empty((lines, count + gap, size), dtype)[:, gap:], 3, guard)


@pytest.mark.parametrize("run", [48, 128, STREAM_BYTES // 3 + 1, STREAM_BYTES // 3 + 77])
def test_large_outputs_are_streamed(run):
    source = noise((STREAM_BYTES // run + 1, run + 5), "uint8")[:, :run]
    check_copy(source, np.empty_like(source), 3, "after")


@pytest.mark.parametrize("layout", [Layout((), ()), Layout((5,), (1,)), Layout((4, 3), (10, -2), 4)])
def test_offsets_are_read_during_the_run(layout):
    x, step = np.arange(100, dtype=np.int16), Harness(guard="after")
    source, target = step.input(x), step.output(x.dtype, x.shape, initial=-1)
    take, put = step.input(np.int64(50)), step.input(np.int64(7))
    copy.copy(step, source.at(layout), target.at(layout), take, put)
    places, want = step.array(source.at(layout)), np.full_like(x, -1)
    want[places + 7] = places + 50
    assert_array_equal(step.run()[0], want)


@pytest.mark.parametrize("run", [63, 64, 65, 1000, copy.ROW_BYTES, copy.ROW_BYTES + 1])
def test_a_loop_moves_its_last_row(run):
    x, step = noise((3, run), "uint8"), Harness(guard="after")
    source, target = step.input(x), step.output(x.dtype, x.shape, initial=0)
    row, last = Layout.dense((run,)), step.input(np.int64(2 * run))
    copy.copy(step, source.at(row), target.at(row), last, last)
    assert_array_equal(step.run()[0], x * np.uint8([[0], [0], [1]]))


@SEEDED
@given(
    st.sampled_from([1, 2, 7, 16, 300]), st.sampled_from([*SIZES, 2047, 2048, 2049]), st.sampled_from(GUARDS)
)
@example(STREAM_BYTES // 96 + 1, 96, "after")
@example(STREAM_BYTES // 12 + 1, 12, "after")
@example(300, 32, "after")
def test_select_rows(rows, width, guard):
    t, step = noise((rows, width), "uint8"), Harness(3, guard)
    condition = noise((rows,), "uint8") < 50
    inputs = [step.input(x) for x in (condition, t, ~t)]
    step.output(t.dtype, t.shape)
    select.select(step, *inputs)
    assert_array_equal(step.run()[0], np.where(condition[:, None], t, ~t))
