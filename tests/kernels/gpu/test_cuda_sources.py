"""Plans graphs for a GPU that is not there, and compiles their kernels with NVRTC."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import tailrace as tr
from tailrace.kernels import gpu
from tailrace.kernels.gpu.runtime.tasks import Conditional
from tailrace.registry.dtypes import bfloat16
from tests.support import cells, gpu_loops
from tests.support.gpu_formulas import whole_table
from tests.support.gpu_harness import AbsentGpu
from tests.support.gpu_sweeps import SWEEPS

pytest.importorskip("cuda.bindings.nvrtc")
compiler = importlib.import_module("tailrace.kernels.gpu.runtime.compiler")

OLDEST, HOPPER = 75, 90


def scheduled(build, *arrays, conditional_nodes=True):
    with tr.Graph() as graph:
        feeds = {tr.placeholder(x.dtype, x.shape): x for x in arrays}
        outputs = build(*feeds)
    (device := AbsentGpu(conditional_nodes)).session(graph).warm_up(outputs, feeds)
    (tasks,) = device.task_lists
    return tasks


def open_entries(name):
    graph, inputs, outputs = (sweep := SWEEPS[name]).graph()
    (device := AbsentGpu()).session(graph).warm_up(outputs, dict(zip(inputs, sweep.feeds(35))))
    return device.entries()


def of(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def convolution(x, filter):
    return tr.relu(tr.raw_ops.Conv2D(x, filter, strides=(1, 2, 2, 1), padding="SAME"))


def attention(q, k):
    return tr.matmul(tr.softmax(tr.matmul(q, k, transpose_b=True) / 3), k)


def pool(x):
    return tr.raw_ops.MaxPool(x, ksize=(1, 3, 3, 1), strides=(1, 2, 2, 1), padding="SAME")


def suppression(boxes, scores):
    return list(tr.raw_ops.NonMaxSuppressionV4(boxes, scores, 10, 0.5, 0.1, pad_to_max_output_size=True))


LIMIT = of(dtype="int64")
GRAPHS = {
    "every formula on halves": (whole_table, of(9, dtype=bfloat16), of(9, dtype=bfloat16)),
    "every formula on doubles": (whole_table, of(9, dtype="float64"), of(9, dtype="float64")),
    "every formula on integers": (whole_table, of(9, dtype="int8"), of(9, dtype="int8")),
    "a split row": (tr.softmax, of(2, 50257)),
    "columns": (lambda x: tr.reduce_max(x, 0), of(300, 70, dtype="uint16")),
    "a transpose": (tr.transpose, of(300, 200, dtype="complex128")),
    "a ragged slice": (lambda x: x[:, 1:], of(30, 2000, dtype="uint8")),
    "partial packs of halves": (
        lambda a, b: tr.gather(a, [0] * 32) - tr.gather(b, [1] * 32, axis=1),
        of(32, 1, dtype="float16"),
        of(1, 32, dtype="float16"),
    ),
    "a gather": (tr.gather, of(9, 400), of(7, dtype="int32")),
    "a sorted scatter": (tr.tensor_scatter_nd_add, of(9, 4), of(300, 1, dtype="int32"), of(300, 4)),
    "rows selected": (lambda *x: tr.raw_ops.Select(*x), of(9, dtype="bool"), of(9, 64), of(9, 64)),
    "a scan": (lambda x: tr.cumsum(x, 1), of(3, 100000)),
    "top k": (lambda x: list(tr.top_k(x, 50)), of(4, 50257)),
    "retrieval": (lambda a, b: list(tr.top_k(a @ b, 50)), of(300, 8), of(8, 100000)),
    "retrieval by cuBLAS": (lambda a, b: list(tr.top_k(a @ b, 5)), of(400, 8), of(8, 100001)),
    "a merge sort": (lambda x: list(tr.top_k(x, 9000)), of(2, 9000)),
    "a radix sort": (lambda x: list(tr.top_k(x, 9000)), of(2, 100000, dtype="float16")),
    "a thin product": (tr.matmul, of(8, 768), of(768, 768)),
    "a convolution of halves": (
        convolution,
        of(2, 40, 40, 3, dtype="float16"),
        of(3, 3, 3, 32, dtype="float16"),
    ),
    "a convolution": (convolution, of(2, 40, 40, 8), of(3, 3, 8, 32)),
    "a convolution of odd channels": (convolution, of(2, 9, 9, 3), of(3, 3, 3, 6)),
    "attention": (attention, of(9, 100, 40), of(9, 100, 40)),
    "attention to long rows of halves": (attention, of(1, 64, dtype="float16"), of(999, 64, dtype="float16")),
    "a pool": (pool, of(2, 40, 40, 8)),
    "suppression": (suppression, of(100, 4), of(100)),
    "a loop in a kernel": (gpu_loops.recurrent, of(5, 8, 64), of(64, 64)),
    "a cell in a block": (cells.gru, of(5, 3, 6)),
    "a cell in a cluster": (lambda x: cells.lstm(x, 128), of(5, 3, 6)),
    "a loop in a graph": (gpu_loops.stepping, of(100000, dtype="int64"), LIMIT),
}


@pytest.mark.parametrize("row", GRAPHS.values(), ids=GRAPHS)
def test_kernels_compile(row):
    for entry in {entry.text: entry for entry in scheduled(*row).entries()}.values():
        assert compiler.compile_text(entry.name, entry.text, HOPPER).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["positions and sizes", "a convolution", "a loop in a kernel"])
def test_kernels_for_open_sizes_compile(name):
    for entry in open_entries(name):
        assert compiler.compile_text(entry.name, entry.text, HOPPER).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("architecture", "kind"), [(OLDEST, "PlainTile"), (80, "MatrixTile"), (120, "MatrixTile")]
)
def test_other_cards_have_tiles_that_fit(architecture, kind):
    with tr.Graph() as graph:
        result = convolution(x := tr.placeholder("float32", [8, 40, 40, 64]), of(3, 3, 64, 128))
    (device := AbsentGpu(architecture=architecture)).session(graph, precision="float16").warm_up(
        result, {x: of(*x.shape)}
    )
    (entry,) = [entry for entry in device.entries() if f"convolve_tiles<{kind}" in entry.text]
    assert entry.shared <= 99 << 10 and compiler.compile_text(entry.name, entry.text, architecture)


@pytest.mark.parametrize(
    ("architecture", "engine", "limit"), [(OLDEST, "MultiplyAdds", 64), (86, "MatrixUnits", 99)]
)
def test_attention_fits_other_cards(architecture, engine, limit):
    with tr.Graph() as graph:
        feeds = {tr.placeholder("float16", [9, n, 256]): of(9, n, 256, dtype="float16") for n in (60, 300)}
        result = attention(*feeds)
    (device := AbsentGpu(architecture=architecture)).session(graph).warm_up(result, feeds)
    (entry,) = [entry for entry in device.entries() if f"attend<{engine}" in entry.text]
    assert entry.shared <= limit << 10
    assert compiler.compile_text(entry.name, entry.text, architecture).startswith(b"\x7fELF")


def test_an_old_card_and_driver_need_no_conditional_nodes():
    tasks = scheduled(*GRAPHS["a loop in a graph"], conditional_nodes=False)
    cubins = [compiler.compile_text(entry.name, entry.text, OLDEST) for entry in tasks.entries()]
    assert not tasks.graphed and not any(b"cudaGraphSetConditional" in cubin for cubin in cubins)


def test_the_graphs_reach_every_source():
    folder = Path(gpu.__file__).parent
    texts = [entry.text for row in GRAPHS.values() for entry in scheduled(*row).entries()]
    texts += [entry.text for entry in open_entries("positions and sizes")]
    reached = set()
    while texts:
        found = set(re.findall(r'#include "(.+)"', texts.pop())) - reached
        texts += [(folder / name).read_text() for name in found]
        reached |= found
    assert reached == {path.relative_to(folder).as_posix() for path in folder.rglob("*.cu*")}


def test_no_kernel_uses_loads_that_may_pass_the_wait_for_the_one_before():
    for path in Path(gpu.__file__).parent.rglob("*.cu*"):
        assert not re.search(r"__ldg|__restrict__", re.sub("//.*", "", path.read_text())), path.name


@pytest.mark.parametrize(
    ("row", "conditionals"),
    [
        ((gpu_loops.recurrent, of(1000, 8, 64), of(64, 64)), 0),
        ((gpu_loops.recurrent, of(10, 64, 512), of(512, 512)), 1),
        ((gpu_loops.nested, of(100, dtype="int64"), LIMIT), 0),
        ((gpu_loops.nested, of(100000, dtype="int64"), LIMIT), 1),
    ],
)
def test_the_size_of_its_body_decides_whether_a_loop_is_one_kernel(row, conditionals):
    assert sum(isinstance(task, Conditional) for task in scheduled(*row).tasks) == conditionals


def test_a_lone_op_is_launched_directly():
    tasks = scheduled(tr.matmul, of(512, 512), of(512, 512))
    assert (len(tasks.tasks), tasks.graphed, tasks.watched) == (1, False, False)


def test_users_text_stays_out_of_the_code():
    build = lambda x: tr.raw_ops.CheckNumerics(tr.exp(x, name="needle"), message="needle")
    assert not any("needle" in entry.text for entry in scheduled(build, of(4)).entries())
