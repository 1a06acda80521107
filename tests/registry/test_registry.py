"""What the registry promises those who add ops and kernels."""

import inspect

import numpy as np
import pytest

import tailrace as tr
from tailrace.registry.kernels import EXTRAS, KERNELS
from tailrace.registry.ops import OPS

pytestmark = pytest.mark.usefixtures("scratch_registry")


@pytest.fixture
def scale():
    @tr.op("Scale", types="T int32")
    def rule(x, factor, *, offset: float = 0.0):
        return tr.Spec(x.dtype, x.shape)

    return tr.raw_ops.Scale


MISTAKES = {
    "unknown op": (lambda: tr.kernel("TopKV3"), 'did you mean "TopKV2"'),
    "unknown const input": (lambda: tr.kernel("TopKV2", const_inputs=["n"]), "no input 'n'; its inputs are"),
    "unknown attribute": (
        lambda: tr.kernel("Relu", override=True)(lambda x, *, leak: x),
        "no attribute 'leak'",
    ),
    "unknown device": (lambda: tr.kernel("Relu", device="tpu"), "'tpu'"),
    "second kernel": (lambda: tr.kernel("Relu", device="cpu")(lambda x: x), "override=True"),
    "second declaration": (lambda: tr.op("Relu")(lambda x: x), "already declared"),
    "types miscounted": (lambda: tr.op("Pair", types="T")(lambda x, y: x), "has 2 inputs"),
    "no name": (lambda: tr.op(lambda x: x), "needs a name"),
    "outputs counted": (lambda: tr.op("Pair", outputs=2), "a different name for each output"),
    "outputs alike": (lambda: tr.op("Pair", outputs=["y", "y"]), "a different name for each output"),
    "any number of inputs": (lambda: tr.op("Many")(lambda *xs: xs[0]), r"has \*xs"),
    "C's name for a dtype": (lambda: tr.op("One", types="float")(lambda x: x), "float, which is not a dtype"),
}


@pytest.mark.parametrize(("register", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_fail_at_registration(register, message):
    with pytest.raises(tr.RegistrationError, match=message):
        register()


def test_the_built_in_ones_have_no_such_mistakes():
    for name, op in OPS.items():
        assert len(op.inputs) + len(op.defaults) == len(inspect.signature(op.rule).parameters)
        for kernel in KERNELS.get(name, ()):
            assert set(kernel.keywords) <= {*op.attr_types, *EXTRAS}


def test_kernel_is_chosen_by_dtype(run, scale):
    tr.kernel("Scale", dtypes=["float32"])(lambda x, factor: x + 1)
    tr.kernel("Scale", dtypes=["int32"])(lambda x, factor: x + 2)
    assert [run(scale, np.zeros(1, dtype), 1)[0] for dtype in ("float32", "int32")] == [1, 2]
    with pytest.raises(tr.UnsupportedOpError, match="float64"):
        run(scale, np.zeros(1), 1)


def test_const_inputs_are_python_values_and_attributes_have_defaults(run, scale):
    seen = []

    @tr.kernel("Scale", device="cpu", const_inputs=["factor"])
    def kernel(x, factor, *, offset):
        seen.append((type(factor), offset))
        return x * factor

    assert run(lambda x, n: scale(x, tr.reduce_sum(n)), np.ones(1), np.int32([1, 2])) == [3]
    assert seen == [(int, 0.0)]


def test_an_ops_dtypes_may_be_named():
    tr.op("Picky", types="T", dtypes=["float32", np.int32])(lambda x: x)
    with tr.Graph():
        assert [tr.raw_ops.Picky(x).dtype for x in (1.0, 1)] == [np.float32, np.int32]
        with pytest.raises(tr.ShapeError, match="does not take bool"):
            tr.raw_ops.Picky(True)


def test_one_thing_need_not_be_in_a_list(run):
    tr.op("Dim", types=["uint8"], outputs="image", dtypes="uint8")(lambda x: tr.Spec(x.dtype, x.shape))
    tr.op("Halves", outputs="low high", dtypes=np.uint8)(lambda x: (x, x))
    tr.kernel("Dim")(lambda x: x // 2)
    tr.kernel("Halves")(lambda x: (x % 16, x // 16))
    assert run(lambda x: tr.raw_ops.Halves(tr.raw_ops.Dim(x))[1], np.uint8([100])) == [3]


RESULTS = {
    "nothing": (lambda x: None, "returned None, and not a Spec"),
    "a pair": (lambda x: (x.dtype, x.shape), "and not a Spec"),
    "-1 for unknown": (lambda x: tr.Spec(x.dtype, [-1]), "an unknown one is None"),
}


@pytest.mark.parametrize(("rule", "message"), RESULTS.values(), ids=RESULTS)
def test_a_rule_that_returns_something_else_is_named(rule, message):
    tr.op("Odd")(rule)
    with tr.Graph(), pytest.raises(tr.Error, match=f"the rule of Odd .*{message}"):
        tr.raw_ops.Odd(1.0)


def test_an_attribute_may_be_a_list(run):
    @tr.op("Weighted")
    def weighted(x, *, weights=[1]):  # noqa: B006
        return tr.Spec(x.dtype, x.shape)

    tr.kernel("Weighted")(lambda x, *, weights: x * sum(weights))
    assert run(lambda x: tr.raw_ops.Weighted(x, weights=[1, 2]) + tr.raw_ops.Weighted(x), np.ones(())) == 4


def test_override_is_neither_fused_nor_folded(run):
    tr.kernel("Relu", override=True)(lambda x: x * 10)
    build = lambda x: tr.relu(x + 1) + tr.relu(tr.constant([-1.0]))
    assert run(build, np.float32([-3])) == [-30]


def test_result_is_checked_against_the_rule(run, scale):
    tr.kernel("Scale")(lambda x, factor: x[1:])
    with pytest.raises(tr.Error, match=r"returned float64\[1\], but the op's rule says float64\[2\]"):
        run(scale, np.ones(2), 1)


def test_exception_in_a_kernel_names_the_node(run, scale):
    tr.kernel("Scale")(lambda x, factor: 1 / 0)
    with pytest.raises(tr.Error, match="ZeroDivisionError") as caught:
        run(scale, np.ones(2), 1, name="mine")
    assert caught.value.node == "mine"


def test_op_survives_a_file(session, scale, tmp_path):
    tr.lowering("Scale", const_inputs=["factor"])(lambda x, factor, *, offset: x * factor + offset)
    with tr.Graph() as graph:
        scale(tr.placeholder("float32", name="x"), 3, offset=0.5, name="y")
    graph.save(tmp_path / "scale.pb")
    assert session(tr.load(tmp_path / "scale.pb")).run("y", {"x": 2}) == 6.5
